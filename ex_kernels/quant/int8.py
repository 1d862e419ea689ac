"""8-bit integers."""

from __future__ import annotations

import torch
from torch import Tensor

from ex_kernels.quant.integer import IntegerWeight


class Int8Weight(IntegerWeight):
    """Codes from 0 to 255, and a scale in the weight's dtype for each group. Zero points are 128 unless given."""

    format = "int8"
    bits = 8
    middle_code = 128
    max_zero = 255

    @classmethod
    def _round_scales(cls, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Away from zero: over 255 steps, a scale that was rounded down would cut off a group's largest values."""
        nearest = scales.to(dtype)
        if dtype == torch.float32:
            return nearest
        return (nearest.view(torch.int16) + (nearest.float().abs() < scales.abs())).view(dtype)
