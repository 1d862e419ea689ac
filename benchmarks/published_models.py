"""Times full-size models with random weights, packed as their published checkpoints are, in our code and in vLLM."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import model_table
import torch
from model_engines import ENGINES, OURS, VLLM
from random_checkpoints import add_only
from time_model import add_measures


def _run_together(script: str, calls: Sequence[Sequence[object]], packages: Path | None = None) -> bool:
    """A process for each call's arguments. Returns whether all succeeded."""
    environment = dict(os.environ)
    if packages:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(packages.resolve()), os.getenv("PYTHONPATH")]))
    command = [sys.executable, str(Path(__file__).with_name(script))]
    # vLLM logs to stdout, which is kept for the table.
    processes = [subprocess.Popen([*command, *map(str, call)], env=environment, stdout=2) for call in calls]
    return [process.wait() for process in processes] == [0] * len(processes)


def _result_file(folder: Path, model: str, engine: str) -> Path:
    return folder / f"{model}-{engine}.json"


def _time_together(models: Sequence[str], store: Path, results: Path, options: argparse.Namespace) -> bool:
    succeeded = _run_together("random_checkpoints.py", [[store, "--only", model] for model in models])
    for engine in options.engines:
        calls = [
            [store, model, engine, "--json", _result_file(results, model, engine), "--measures", *options.measures]
            for model in models
        ]
        succeeded &= _run_together("time_model.py", calls, options.vllm if engine == VLLM else None)
    return succeeded


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_only(parser)
    add_measures(parser)
    add = parser.add_argument
    add("--vllm", type=Path, metavar="FOLDER", help="holds vLLM and the packages that it imports")
    add("--engines", nargs="+", choices=list(ENGINES), help="default: ours, and with --vllm both")
    add("--store", type=Path, metavar="FOLDER", help="keeps the checkpoints (default: a temporary folder)")
    add("--results", type=Path, metavar="FOLDER", help="keeps a JSON file for each model and engine")
    add("--side-by-side", action="store_true", help="an engine loads all models at once")
    options = parser.parse_args(argv)
    if options.vllm and not (options.vllm / "vllm").is_dir():
        parser.error(f"--vllm has value {options.vllm}, but needs a folder that holds the package vllm")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    options.only = list(dict.fromkeys(options.only))
    options.engines = options.engines or ([OURS, VLLM] if options.vllm else [OURS])
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options, succeeded = _parse(argv), True
    with TemporaryDirectory() as scratch:
        results = options.results or Path(scratch)
        results.mkdir(parents=True, exist_ok=True)
        files = [_result_file(results, model, engine) for model in options.only for engine in options.engines]
        for file in files:
            file.unlink(missing_ok=True)  # an earlier run's must not stand in for one that fails
        for models in [options.only] if options.side_by_side else [[model] for model in options.only]:
            with TemporaryDirectory() as store:
                succeeded &= _time_together(models, options.store or Path(store), results, options)
        if merged := model_table.read([file for file in files if file.exists()]):
            print(model_table.markdown(merged))
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
