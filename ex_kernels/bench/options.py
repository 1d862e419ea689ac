"""The flags of `bench`. Every command's parser needs them, so this imports none of the benchmarks."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection
from typing import TypeVar

from ex_kernels.attention import MAX_HEAD_SIZE
from ex_kernels.routing import MAX_EXPERTS, MAX_TOPK

GROUPS = (
    "moe",
    "int4",
    "formats",
    "moe_decode",
    "route",
    "hgemm",
    "linear",
    "decode",
    "cache8",
    "prefill",
    "latent",
    "delta",
    "step",
    "norm",
)
MAX_COUNT = 2**20
Item = TypeVar("Item")

# Flag, Qwen3-30B-A3B's value, least, most, meaning.
_SHAPE = (
    ("experts", 128, 1, MAX_EXPERTS, "experts in a layer"),
    ("topk", 8, 1, MAX_TOPK, "experts for each token"),
    ("hidden", 2048, 32, MAX_COUNT, "hidden size"),
    ("intermediate", 768, 32, MAX_COUNT, "an expert's intermediate size"),
    ("heads", 32, 1, 1024, "query heads"),
    ("kv-heads", 4, 1, 1024, "key and value heads"),
    ("head-size", 128, 8, MAX_HEAD_SIZE, "elements in a head"),
)


def _whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"got {text!r}, but needs a whole number from {low} to {high}")
        return int(text)

    return parse


def _listed(parse: Callable[[str], Item]) -> Callable[[str], list[Item]]:
    return lambda text: list(dict.fromkeys(parse(part.strip()) for part in text.split(",")))


counts = _listed(_whole(1, MAX_COUNT))


def add_only(parser: argparse.ArgumentParser, groups: Collection[str]) -> None:
    def group(text: str) -> str:
        if text not in groups:
            raise argparse.ArgumentTypeError(f"got {text!r}, but needs some of {','.join(groups)}")
        return text

    meaning = f"groups to run, from {', '.join(groups)} (default: all)"
    parser.add_argument("--only", type=_listed(group), default=list(groups), metavar="GROUP,...", help=meaning)


def add_options(parser: argparse.ArgumentParser) -> None:
    count, default = _whole(1, MAX_COUNT), " (default: %(default)s)"
    add_only(parser, GROUPS)
    parser.add_argument("--json", action="store_true", help="print JSON instead of Markdown tables")
    parser.add_argument(
        "--dtype", choices=("float16", "bfloat16"), help="default: bfloat16 if the tensor cores take it"
    )
    parser.add_argument(
        "--tokens", type=counts, default="1,8,64,512,4096", metavar="N,...", help="batch sizes" + default
    )
    parser.add_argument("--context", type=count, default=4096, metavar="N", help="attention's length" + default)
    shape = parser.add_argument_group("the model's shape (default: Qwen3-30B-A3B)")
    for flag, value, low, high, meaning in _SHAPE:
        shape.add_argument(f"--{flag}", type=_whole(low, high), default=value, metavar="N", help=meaning + default)


def shape_problem(options: argparse.Namespace) -> str:
    """What is wrong between the flags; empty if nothing is."""
    if options.topk > options.experts:
        return f"--topk has value {options.topk}, but needs at most the {options.experts} of --experts"
    if options.heads % options.kv_heads:
        return f"--kv-heads has value {options.kv_heads}, but needs a divisor of the {options.heads} of --heads"
    if options.head_size % 8:
        return f"--head-size has value {options.head_size}, but needs a multiple of 8"
    return ""


def shape_flags(options: argparse.Namespace) -> str:
    return " ".join(f"--{flag} {getattr(options, flag.replace('-', '_'))}" for flag, *_ in _SHAPE)
