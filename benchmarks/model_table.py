"""Prints the whole models' table of docs/performance.md from time_model.py's results. Needs no GPU."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from model_engines import OURS, VLLM
from model_measures import MEASURES, Result
from random_checkpoints import MODELS

from ex_kernels.bench.report import table

TITLES = {OURS: "ex_kernels", VLLM: "vLLM"}
Merged = dict[tuple[str, str], Result]  # by model and engine


def read(paths: Sequence[Path]) -> Merged:
    """A measure that is taken again has its later result."""
    merged: Merged = {}
    for path in paths:
        try:
            result = Result(**json.loads(path.read_text()))
        except (OSError, ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a result of time_model.py ({error})") from None
        if result.model not in MODELS or result.engine not in TITLES:
            raise ValueError(f"{path} is of {result.model} in {result.engine}, which time_model.py does not time")
        for other in merged.values():
            if other.setup != result.setup or (other.engine == result.engine and other.version != result.version):
                raise ValueError(f"{path} and {other.model} in {other.engine} come from different setups")
        if earlier := merged.get((result.model, result.engine)):
            result.ms = {name: ms for name, ms in earlier.ms.items() if name not in result.failed} | result.ms
            result.failed = {name: why for name, why in earlier.failed.items() if name not in result.ms} | result.failed
        merged[result.model, result.engine] = result
    return merged


def _time(result: Result, name: str) -> str:
    if name in result.ms:
        return f"{result.ms[name]:.{MEASURES[name].decimals}f}"
    return "FAILED" if name in result.failed else ""


def _lines(ours: Result | None, theirs: Result | None) -> Iterator[list[str]]:
    for result in filter(None, (ours, theirs)):
        size = "" if result.weights_gib is None else f"{result.weights_gib:.1f}"
        yield [result.model, TITLES[result.engine], size, *(_time(result, name) for name in MEASURES)]
    if ours and theirs:
        ratios = {name: f"{theirs.ms[name] / ms:.2f}" for name, ms in ours.ms.items() if name in theirs.ms}
        yield [ours.model, "Speed-up", "", *(ratios.get(name, "") for name in MEASURES)]


def _notes(ours: Result | None, theirs: Result | None) -> Iterator[str]:
    if ours and theirs:
        same = [mine == other for mine, other in zip(ours.first_tokens, theirs.first_tokens, strict=False)]
        yield f"- {ours.model}: the engines agree on the first {[*same, False].index(False)} of {len(same)} tokens."
    for result in filter(None, (ours, theirs)):
        for name, why in result.failed.items():
            yield f"- {result.model} in {TITLES[result.engine]}, {name}: FAILED: {why}"


def markdown(results: Merged) -> str:
    versions = sorted({f"{TITLES[result.engine]} {result.version}" for result in results.values()})
    setup = ", ".join([next(iter(results.values())).setup, *versions])
    pairs = [(results.get((model, OURS)), results.get((model, VLLM))) for model in MODELS]
    header = ["Model", "Engine", "Weights, GiB", *(measure.title for measure in MEASURES.values())]
    times = table(header, [line for pair in pairs for line in _lines(*pair)], text_columns=2)
    notes = "\n".join(note for pair in pairs for note in _notes(*pair))
    return "\n\n".join(filter(None, [f"{setup}. Times are milliseconds.", times, notes]))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON", help="all from one setup")
    try:
        print(markdown(read(parser.parse_args(argv).files)))
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
