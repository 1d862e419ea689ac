"""Time hgemm and linear against cuBLAS over many row counts and real models' widths. See docs/benchmarks.md."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from results import check_json_path

from ex_kernels._checks import dtype_name
from ex_kernels.bench import dense
from ex_kernels.bench.case import Plan
from ex_kernels.bench.command import Refusal, matrix_dtype, start
from ex_kernels.bench.options import add_only, counts
from ex_kernels.bench.report import Report, group_table, setup_block, summary

ROWS = (1, 4, 8, 9, 17, 33, 64, 65, 128, 129, 257, 512, 700, 1025, 2048, 4096)  # many lie just past a tile's edge
WIDTHS = {  # K, N
    "qwen3-30b qkv": (2048, 5120),
    "qwen3-30b out": (4096, 2048),
    "qwen3-30b gate-up": (2048, 1536),
    "qwen3-30b down": (768, 2048),
    "qwen3-30b head": (2048, 151936),
    "qwen3-0.6b down": (3072, 1024),
    "qwen3-14b gate": (5120, 17408),
    "llama3-8b out": (4096, 4096),
    "llama3-8b gate-up": (4096, 28672),
    "llama3-8b down": (14336, 4096),
    "gpt-oss qkv": (2880, 5120),
    "gpt-oss out": (4096, 2880),
}
GROUPS = {
    "hgemm": partial(dense.gemm_case, as_linear=False),
    "hgemm-linear": partial(dense.gemm_case, as_linear=True),
    "linear": partial(dense.linear_case, bias=True),
}
CLIFF = 0.9


def plans(group: str, row_counts: Sequence[int], dtype: torch.dtype) -> list[Plan]:
    return [
        Plan(f"{m}x{k}x{n} {name}", partial(GROUPS[group], m=m, k=k, n=n, dtype=dtype))
        for name, (k, n) in WIDTHS.items()
        for m in row_counts
    ]


def findings(report: Report) -> str:
    """Each group's cliffs and failures, then the figures of each group and of the whole."""
    parts = [setup_block(report)]
    for group, rows in report.groups.items():
        if poor := [row for row in rows if not row.measured or row.speed_up < CLIFF]:
            parts.append(f"**{group}**, under {CLIFF} or not measured, in microseconds:\n\n{group_table(poor)}")
    lines = [f"== {group}: {summary(rows)}" for group, rows in {**report.groups, "all": report.rows}.items()]
    if measured := [row for row in report.rows if row.measured]:
        worst, cliffs = min(measured, key=lambda row: row.speed_up), sum(row.speed_up < CLIFF for row in measured)
        lines.append(f"== {cliffs} of {len(measured)} points under {CLIFF}; the worst is {worst.group} {worst.case}")
    return "\n\n".join([*parts, "\n".join(lines)])


def _sweep(options: argparse.Namespace) -> Report:
    check_json_path(options.json)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    dtype = matrix_dtype(device, options.dtype)
    chosen = {
        group: [plan for plan in plans(group, options.rows, dtype) if options.match in plan.name]
        for group in options.only
    }
    if not any(chosen.values()):
        raise Refusal(f"--match has value {options.match!r}, but needs part of a point's name, such as 'gpt-oss'")
    runner = start(device, {"dtype": dtype_name(dtype)})
    for line in runner.run(chosen):
        if options.verbose:
            print(line, file=sys.stderr, flush=True)
    return runner.report


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_only(parser, GROUPS)
    parser.add_argument("--rows", type=counts, default=list(ROWS), metavar="M,...", help="default: 1 to 4096")
    parser.add_argument("--match", default="", metavar="TEXT", help="only the points with this text in their name")
    parser.add_argument("--dtype", choices=("float16", "bfloat16"), default="float16", help="default: float16")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to save every point")
    parser.add_argument("--verbose", action="store_true", help="print each point to stderr as it is measured")
    options = parser.parse_args(arguments)
    try:
        report = _sweep(options)
    except Refusal as refusal:
        print(f"sweep: {refusal}", file=sys.stderr)
        return 2
    print(findings(report))
    if options.json:
        options.json.write_text(report.to_json() + "\n")
    return 0 if report.succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
