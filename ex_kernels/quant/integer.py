"""What the integer formats share. A value is `(code - zero) * scale`, rounded once to the dtype of the scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ex_kernels._checks import Call
from ex_kernels.quant.checks import check_finite
from ex_kernels.quant.weight import QuantizedWeight


class IntegerWeight(QuantizedWeight):
    """Unsigned codes. Without `zeros`, every zero point is the middle code."""

    takes_zeros = True
    middle_code: ClassVar[int]
    max_zero: ClassVar[int]

    @classmethod
    def _round_scales(cls, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return scales.to(dtype)

    @classmethod
    def encode(
        cls, groups: Tensor, symmetric: bool, global_scales: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        info, middle, top = torch.finfo(groups.dtype), cls.middle_code, 2**cls.bits - 1
        low, high = groups.amin(3).float().clamp(max=0), groups.amax(3).float().clamp(min=0)
        if symmetric:
            # One more step lies below zero than above. The scale's sign turns that side toward the largest value.
            far, near = torch.maximum(high, -low), torch.minimum(high, -low)
            size = torch.maximum(far / middle, near / (middle - 0.5)).clamp(max=info.max / middle)
            size, zeros = torch.where(high > -low, -size, size), torch.full_like(low, middle)
        else:
            size = high / top - low / top
            zeros = (-low / size).nan_to_num().round().clamp(0, top)
            largest = info.max * (1 - info.eps)  # no step may round to infinity
            size = torch.minimum(size, largest / torch.maximum(zeros, top - zeros))
        scales = cls._round_scales(size, groups.dtype)
        steps = groups / scales.float().masked_fill(scales == 0, 1)[..., None]
        return steps.round_().add_(zeros[..., None]).clamp_(0, top), scales, None if symmetric else zeros

    def _decode(self, codes: Tensor, experts: slice, rows: slice) -> Tensor:
        steps = codes.to(self.dtype)
        steps -= self.middle_code if self.zeros is None else self.zeros[experts, :, rows].mT[..., None]
        return steps.mul_(self.scales[experts, :, rows].mT[..., None])

    def _check_values(self, call: Call, prefix: str) -> None:
        check_finite(call, f"{prefix}scales", self.scales)
        if self.zeros is not None:
            call.between(f"{prefix}zeros", int(self.zeros.max()), 0, self.max_zero)

    def _zero_points(self) -> Tensor:
        return torch.full_like(self.scales, self.middle_code, dtype=torch.uint8) if self.zeros is None else self.zeros

    @classmethod
    def _joined_extras(cls, weights: Sequence[IntegerWeight], dim: int) -> tuple[Tensor | None, None]:
        if all(weight.zeros is None for weight in weights):
            return None, None
        return torch.cat([weight._zero_points() for weight in weights], 2 * dim), None
