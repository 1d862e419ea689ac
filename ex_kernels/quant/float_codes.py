"""The small floats E2M1 and E4M3, and powers of two, between float32 values and uint8 codes."""

from __future__ import annotations

import torch
from torch import Tensor

E2M1_MAX = 6.0
E4M3_MAX = 448.0
E4M3_MIN = 2.0**-9
E4M3_NAN = 0x7F  # with either sign
EXPONENT_BIAS = 127
_MANTISSA_BITS = 23


def to_e2m1(values: Tensor) -> Tensor:
    """The nearest code, or the even one of two. Values past 6 saturate."""
    size = values.abs()
    # Codes rise by 2 a unit up to 2, by 1 up to 4, and by a half from there: the least of three lines.
    codes = torch.minimum((size * 2).round_(), size.round().add_(2))
    codes = torch.minimum(codes, size.mul_(0.5).round_().add_(4)).clamp_(max=7)
    return codes.to(torch.uint8) | values.signbit().to(torch.uint8) << 3


def from_e2m1(codes: Tensor) -> Tensor:
    wide = codes.to(torch.int16)
    return ((wide & 7) << 9 | (wide & 8) << 12).view(torch.float16).float().mul_(2.0**14)  # float16's bias is 14 more


def to_e4m3(values: Tensor) -> Tensor:
    """The nearest code, or the even one of two. Values past 448 saturate."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def from_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def exponent_byte(values: Tensor) -> Tensor:
    """`floor(log2(value)) + 127` of float32 values that are not negative, as int32. 0 below 2^-126."""
    return values.view(torch.int32) >> _MANTISSA_BITS & 0xFF


def power_of_two(byte: Tensor) -> Tensor:
    """`2 ** (byte - 127)` in float32. It is built from bits, since `exp2` need not be exact."""
    return (byte.int() << _MANTISSA_BITS).clamp_(min=1 << (_MANTISSA_BITS - 1)).view(torch.float32)
