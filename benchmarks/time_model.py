"""Times one of random_checkpoints.py's models in one engine. Runs on one store load together, and are timed in turn."""

from __future__ import annotations

import argparse
import fcntl
import json
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch
import transformers
from model_engines import ENGINES
from model_measures import MEASURES, Result, first_tokens
from random_checkpoints import MODELS, is_written

# Loading never takes the second, so whoever holds it delays only the timing.
LOADING_LOCK, TIMING_LOCK = "loading.lock", "timing.lock"


@contextmanager
def _locked(path: Path, kind: int) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, kind)
        yield


def _setup() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return f"{device}, torch {torch.__version__}, transformers {transformers.__version__}"


def add_measures(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--measures", nargs="+", choices=list(MEASURES), default=list(MEASURES), help="default: all")


def run(store: Path, model: str, engine_name: str, measures: Sequence[str], output: Path) -> Result:
    def say(text: str) -> None:
        print(f"{model} in {engine_name}: {text}", file=sys.stderr, flush=True)

    with _locked(store / LOADING_LOCK, fcntl.LOCK_SH):
        start = time.perf_counter()
        engine = ENGINES[engine_name](store / model)
        result = Result(model, engine_name, engine.version, _setup(), engine.weights_gib, time.perf_counter() - start)
    say(f"loaded in {result.load_seconds:.0f} s")
    with _locked(store / TIMING_LOCK, fcntl.LOCK_EX), _locked(store / LOADING_LOCK, fcntl.LOCK_EX):
        result.first_tokens = first_tokens(engine)
        for name in measures:
            try:
                result.ms[name] = MEASURES[name].take(engine)
                say(f"{name} {result.ms[name]:.2f} ms")
            except Exception as error:  # loading took minutes, so the other measures still get their chance
                result.failed[name] = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
                say(f"{name} FAILED\n{traceback.format_exc()}")
            output.write_text(json.dumps(asdict(result), indent=1))  # each time, in case the run is cut short
    return result


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path, help="the folder that random_checkpoints.py wrote to")
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("engine", choices=list(ENGINES))
    parser.add_argument("--json", type=Path, required=True, metavar="FILE", help="gets the results")
    add_measures(parser)
    options = parser.parse_args(argv)
    if not is_written(options.store / options.model):
        parser.error(f"{options.store} has no {options.model}; random_checkpoints.py writes it")
    if options.json.is_dir() or not options.json.parent.is_dir():
        parser.error(f"--json has value {options.json}, but needs a file in a folder that exists")
    return 1 if run(options.store, options.model, options.engine, options.measures, options.json).failed else 0


if __name__ == "__main__":
    sys.exit(main())
