"""Reads the float layouts: fp8, MXFP4 and NVFP4. The weights are in float32, which holds every valid scale."""

from __future__ import annotations

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, Call
from ex_kernels.quant import Fp8Weight, Mxfp4Weight, Nvfp4Weight, QuantizedWeight
from ex_kernels.quant.convert.fields import check_codes, check_k, split_fields, stack_sizes, stacked
from ex_kernels.quant.float_codes import power_of_two
from ex_kernels.quant.layout import GROUP_SIZES, K_MULTIPLE, count_groups, pack

_NAN_EXPONENT = 255


def _checked(call: Call, weight: QuantizedWeight) -> QuantizedWeight:
    weight.check_values(call)
    return weight


def read_fp8(call: Call, codes: Tensor, scales: Tensor, block: tuple[int, int]) -> QuantizedWeight:
    """E4M3 `codes [N, K]`, and a factor for each block of so many rows and columns. Edge blocks may be short.

    A scale in uint8 is an exponent, as in MXFP4.
    """
    stack = stack_sizes(codes)
    rows, k = check_codes(call, "codes", codes, torch.float8_e4m3fn, *stack, "N", "K")
    check_k(call, k)
    height, width = block
    if width < k and width % K_MULTIPLE != 0:
        call.refuse("scales", f"blocks of {width} inputs", "a multiple of 32")
    call.dtype("scales", scales, *FLOATS, torch.uint8)
    call.shape("scales", scales, *stack, count_groups(rows, height), count_groups(k, width))
    if scales.dtype == torch.uint8:
        scales = power_of_two(scales).masked_fill(scales == _NAN_EXPONENT, torch.nan)
    size = max(size for size in GROUP_SIZES if width >= k or width % size == 0)
    by_group = stacked(scales).float().mT.index_select(1, torch.arange(0, k, size, device=codes.device) // width)
    by_row = by_group.index_select(2, torch.arange(rows, device=codes.device) // height)
    return _checked(call, Fp8Weight(pack(stacked(codes).view(torch.uint8), 8), by_row, dtype=torch.float32))


def _read_fp4(call: Call, codes: Tensor, scales: Tensor, dtype: torch.dtype, group_size: int) -> tuple[Tensor, Tensor]:
    stack = stack_sizes(codes)
    rows, pairs = check_codes(call, "codes", codes, torch.uint8, *stack, "N", "K/2")
    check_k(call, 2 * pairs)
    check_codes(call, "scales", scales, dtype, *stack, rows, 2 * pairs // group_size)
    return pack(split_fields(stacked(codes), 4), 4), stacked(scales).view(torch.uint8)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def read_mxfp4(call: Call, codes: Tensor, scales: Tensor) -> QuantizedWeight:
    """uint8 `codes [N, K/2]` and `scales [N, K/32]`."""
    codes, scales = _read_fp4(call, codes, scales, torch.uint8, 32)
    return _checked(call, Mxfp4Weight(codes, _copy(scales.mT), dtype=torch.float32))


def read_nvfp4(call: Call, codes: Tensor, scales: Tensor, global_scales: Tensor) -> QuantizedWeight:
    """uint8 `codes [N, K/2]`, E4M3 `scales [N, K/16]`, and the factors `[E, M]` of each matrix's M equal parts."""
    codes, scales = _read_fp4(call, codes, scales, torch.float8_e4m3fn, 16)
    _, parts = call.shape("global_scales", global_scales, len(codes), "M")
    if parts == 0 or codes.shape[1] % parts != 0:
        call.refuse("global_scales", f"{parts} values a matrix", f"a divisor of its {codes.shape[1]} rows")
    scales = _copy(scales.unflatten(2, (-1, 2)).transpose(1, 2))
    return _checked(call, Nvfp4Weight(codes, scales, None, _copy(global_scales.float()), torch.float32))
