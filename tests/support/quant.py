"""Random weights of every format, built from their tensors and not by the quantiser."""

from typing import NamedTuple

import pytest
import torch

from ex_kernels import QuantizedWeight
from ex_kernels.quant import FORMATS
from support.judge import assert_same_bits

E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]
E4M3 = [
    sign * (code % 8 / 8 * 2.0**-6 if code < 8 else (1 + code % 8 / 8) * 2.0 ** (code // 8 - 7))
    for sign in (1, -1)
    for code in range(128)
]  # 127 and 255 are NaN, and not the 480 that stands here


class Scheme(NamedTuple):
    format: str
    group_size: int | None = None
    zeros: bool = False

    def __str__(self):
        return f"{self.format}{f'g{self.group_size}' if self.group_size else ''}{'z' if self.zeros else ''}"


# One for each format, and for each with zero points.
SCHEMES = [
    Scheme("int4", 128),
    Scheme("int4", 32, True),
    Scheme("int8", 64),
    Scheme("int8", 128, True),
    Scheme("fp8", 128),
    Scheme("mxfp4"),
    Scheme("nvfp4"),
]
OTHER_GROUPS = [
    Scheme("int4", 64),
    Scheme("int4", 128, True),
    Scheme("int8", 32),
    Scheme("int8", 32, True),
    Scheme("int8", 64, True),
    Scheme("int8", 128),
    Scheme("fp8", 32),
    Scheme("fp8", 64),
]


def each_scheme(schemes=SCHEMES):
    return pytest.mark.parametrize("scheme", schemes, ids=str)


def assert_at_each(counts, check):
    """Runs `check(count)` to the end of the list, so that a failure tells which kernels are wrong."""
    failures = {}
    for count in counts:
        try:
            check(count)
        except AssertionError as failure:
            failures[count] = failure
    assert not failures, f"wrong at {list(failures)} of {list(counts)}; the first: {next(iter(failures.values()))}"


def random_weight(make, scheme, experts, rows, k, global_entries=1):
    """Values near `k ** -0.5`. Every code occurs, and scales have many sizes and all the signs that they may."""
    format, group_size, zeros = scheme
    kind, size = FORMATS[format], max(k, 1) ** -0.5
    codes = make.integers(0, 256, experts, rows, k * kind.bits // 8, dtype=torch.uint8)
    groups, global_scales = (experts, -(-k // (group_size or 32)), rows), None
    if format == "fp8":
        codes -= (codes & 127 == 127).to(torch.uint8)
        scales = make.normal(*groups, scale=size / 100, dtype=torch.float32)
    elif format == "mxfp4":
        scales = make.integers(0, 4, *groups, dtype=torch.uint8) + (124 - k.bit_length() // 2)
    elif format == "nvfp4":
        scales = make.integers(80, 112, *groups, 2, dtype=torch.uint8)
        global_scales = make.integers(30, 100, experts, global_entries, dtype=torch.float32) * (size / 9973)
    else:
        scales = make.normal(*groups, scale=size * 2.7 / 2**kind.bits)
    zero_points = make.integers(0, kind.max_zero + 1, *groups, dtype=torch.uint8) if zeros else None
    words = codes.flatten().view(torch.int32).view(experts, rows, k * kind.bits // 32)
    return QuantizedWeight.from_operands(format, words, scales, zero_points, global_scales, make.dtype)


def as_arguments(weight, prefix=""):
    """The weight's operands, by their names in the ops."""
    names = ("format", "codes", "scales", "zeros", "global_scales")
    return {prefix + name: operand for name, operand in zip(names, weight.operands, strict=True)}


def random_experts(make, schemes, experts, width, inner):
    """w13, whose gate and up have global scales of their own, and w2."""
    w13 = random_weight(make, schemes[0], experts, 2 * inner, width, global_entries=2)
    return w13, random_weight(make, schemes[1], experts, width, inner)


def assert_same_weight(weight, expected):
    assert (type(weight), weight.shape, weight.dtype) == (type(expected), expected.shape, expected.dtype)
    assert list(weight.state_dict()) == list(expected.state_dict())
    assert_same_bits(weight.state_dict().values(), expected.state_dict().values())
