"""Rounds weights to 4 bits, each to the nearest step of its group."""

from __future__ import annotations

from typing import cast

from torch import Tensor

from ex_kernels._checks import FLOATS, Call
from ex_kernels.quant.int4 import Int4Weight
from ex_kernels.quant.quantizer import check_group_size, round_experts


def quantize_int4(weight: Tensor, group_size: int = 128, *, symmetric: bool = True) -> Int4Weight:
    """`quantize(weight, "int4")` for `weight [E, N, K]` in whole groups.

    Args:
        weight: finite values in the dtype that the activations will have. Any strides.
        group_size: 32, 64 or 128 values along K share a scale. K is a multiple of it.
        symmetric: False gives each group a zero point too, which suits weights that are not centred on 0.
    """
    call = Call("quantize_int4")
    call.tensors(weight=weight)
    call.dtype("weight", weight, *FLOATS)
    _, _, k = call.shape("weight", weight, "E", "N", "K")
    check_group_size(call, Int4Weight, group_size)
    if k % group_size != 0:
        call.refuse_shape("weight", weight, f"a K that is a multiple of the group size, {group_size}")
    return cast(Int4Weight, round_experts(call, weight, Int4Weight, group_size, symmetric))
