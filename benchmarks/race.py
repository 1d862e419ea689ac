"""Race ex_kernels against vLLM's kernels, cuBLAS, cuDNN and PyTorch on a Hopper GPU. See docs/benchmarks.md."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import race_rows
import torch
from results import TITLES, check_json_path
from vllm_kernels import VERSION, Vllm

from ex_kernels._checks import dtype_name
from ex_kernels.bench.command import Refusal, matrix_dtype, start
from ex_kernels.bench.options import add_only
from ex_kernels.bench.report import setup_block, summary


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path, help=f"the folder that the wheel of vLLM {VERSION} was unpacked into")
    add_only(parser, TITLES)
    parser.add_argument("--match", default="", metavar="TEXT", help="only the rows with this text in their name")
    parser.add_argument("--dtype", choices=("float16", "bfloat16"), help="of the expert layer (default: as in bench)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to save the results, after each row")
    return parser


def _load(vllm: Vllm) -> None:
    try:
        vllm.load()
    except OSError as error:
        raise Refusal(
            f"vLLM {VERSION} needs torch 2.11 built for CUDA 13, and does not load beside torch {torch.__version__}: "
            f"{error.__cause__ or error}"
        ) from None


def _race(options: argparse.Namespace) -> bool:
    vllm = Vllm(options.vllm)
    if missing := vllm.missing_files():
        raise Refusal(f"{options.vllm} has no {missing[0]}, but needs the unpacked wheel of vLLM {VERSION}")
    check_json_path(options.json)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    dtype = matrix_dtype(device, options.dtype)
    plans = race_rows.plans(vllm, dtype)
    chosen = {group: [plan for plan in plans[group] if options.match in plan.name] for group in options.only}
    if not any(chosen.values()):
        raise Refusal(f"--match has value {options.match!r}, but needs part of a row's name, such as 'T=64'")
    _load(vllm)
    runner = start(device, {"MoE dtype": dtype_name(dtype), "vLLM": VERSION})
    print(setup_block(runner.report))
    for line in runner.run(chosen):
        print(line, flush=True)
        if options.json:
            options.json.write_text(runner.report.to_json() + "\n")
    for group, rows in runner.report.groups.items():
        print(f"== {group}: {summary(rows)}")
    return runner.report.succeeded


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return 0 if _race(_parser().parse_args(arguments)) else 1
    except Refusal as refusal:
        print(f"race: {refusal}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
