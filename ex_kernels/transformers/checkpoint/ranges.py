"""Whether float16 holds the values of a checkpoint that was made in a wider dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from ex_kernels.quant import QuantizedWeight
from ex_kernels.quant.float_codes import E2M1_MAX, E4M3_MAX, from_e4m3, power_of_two
from ex_kernels.transformers.checkpoint.errors import CheckpointError

_FLOAT16 = torch.finfo(torch.float16)
_LEAST_SCALE = 2.0**-17  # float16 still has bfloat16's 8 bits here
_NEGLIGIBLE = 2.0**-11  # of a sum in float16


class Range(NamedTuple):
    """A matrix's greatest possible magnitude, and whether all of it is so small that float16 loses its digits."""

    key: str
    peak: float
    is_faint: bool


def _refuse(key: str, problem: str) -> NoReturn:
    raise CheckpointError(f"{key} has {problem} float16; load it in bfloat16, on a device that takes that")


def narrow_tensor(key: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    result = tensor.to(dtype)
    if dtype == torch.float16 != tensor.dtype and (result.isinf() & tensor.isfinite()).any():
        _refuse(key, "values beyond the range of")
    return result


def _peaks_and_faintness(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    scales = weight.scales.flatten(1)
    if weight.takes_zeros:
        largest, steps = scales.abs().amax(1), 2**weight.bits // (2 if weight.zeros is None else 1)
        return largest * steps, (largest < _LEAST_SCALE) & (scales.half() != scales).any(1)
    if weight.global_scales is not None:
        peaks = from_e4m3(scales.amax(1)) * weight.global_scales.abs().amax(1) * E2M1_MAX
    else:
        peaks = scales.abs().amax(1) * E4M3_MAX if weight.bits == 8 else power_of_two(scales.amax(1)) * E2M1_MAX
    has_values = weight.codes.flatten(1).any(1)
    return peaks, (peaks > 0) & (peaks < _FLOAT16.tiny) & has_values


def narrow_weight(
    keys: Sequence[str], weight: QuantizedWeight, dtype: torch.dtype
) -> tuple[QuantizedWeight, list[Range]]:
    """From float32. `keys` names each matrix's scales. The caller passes the ranges to `check_underflow`."""
    ranges = []
    if dtype == torch.float16:
        peaks, faint = torch.stack([column.float() for column in _peaks_and_faintness(weight)]).tolist()
        ranges = list(map(Range, keys, peaks, map(bool, faint)))
    for matrix in ranges:
        if matrix.peak > _FLOAT16.max:
            _refuse(matrix.key, "values beyond the range of")
    format, codes, scales, zeros, global_scales = weight.operands
    scales = scales if weight.scale_dtype else scales.to(dtype)
    return QuantizedWeight.from_operands(format, codes, scales, zeros, global_scales, dtype), ranges


def check_underflow(*factors: list[Range]) -> None:
    """For a linear layer, or for the gate, up and down of experts.

    Training leaves some experts with weights near 0. They lose nothing, since their outputs are near 0 as well.
    """
    experts = list(zip(*factors, strict=True))
    sizes = [math.prod(matrix.peak for matrix in expert) for expert in experts]
    least = _NEGLIGIBLE * max(sizes, default=0)
    for expert, size in zip(experts, sizes, strict=True):
        for matrix in expert:
            if matrix.is_faint and size >= least:
                _refuse(matrix.key, "values too small for")
