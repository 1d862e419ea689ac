"""What the converters share: fields of 4 or 8 bits in the order of checkpoints, lowest first, and their checks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from ex_kernels._checks import Call
from ex_kernels.quant import QuantizedWeight
from ex_kernels.quant.layout import K_MULTIPLE, codes_per_word


class Converted(NamedTuple):
    """With `order [E, K]`, column k of expert e's weight multiplies input `order[e, k]`."""

    weight: QuantizedWeight
    order: Tensor | None = None


class NamedCall(Call):
    """Converters speak of codes, scales, zeros, group_index and global_scales. `names` has the caller's words."""

    def __init__(self, op: str, names: Mapping[str, str]) -> None:
        super().__init__(op)
        self.names = names

    def refuse(self, name: str, got: str, needs: str) -> NoReturn:
        super().refuse(self.names.get(name, name), got, needs)


def stack_sizes(codes: Tensor) -> tuple[int, ...]:
    """`(E,)` for stacked matrices, and `()` for one."""
    return tuple(codes.shape[:1]) if codes.dim() == 3 else ()


def check_codes(call: Call, name: str, codes: Tensor, dtype: torch.dtype, *sizes: int | str) -> tuple[int, int]:
    """Returns the last two sizes."""
    call.dtype(name, codes, dtype)
    if 0 in call.shape(name, codes, *sizes):
        call.refuse_shape(name, codes, "some values")
    return codes.shape[-2], codes.shape[-1]


def check_k(call: Call, k: int) -> None:
    if k % K_MULTIPLE != 0:
        call.refuse("codes", f"K = {k}", f"a multiple of {K_MULTIPLE}")


def stacked(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 3 else tensor[None]


def split_fields(packed: Tensor, bits: int) -> Tensor:
    """Words or bytes `[..., A]` as uint8 fields."""
    octets = packed.reshape(-1).contiguous().unsqueeze(1).view(torch.uint8).view(*packed.shape[:-1], -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def join_fields(fields: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """The inverse of `split_fields`. Zeros fill the last word."""
    octets = functional.pad(fields, (0, -fields.shape[-1] % codes_per_word(bits)))
    if bits == 4:
        octets = octets[..., ::2] | octets[..., 1::2] << 4
    return octets.reshape(-1).view(dtype).view(*fields.shape[:-1], -1)
