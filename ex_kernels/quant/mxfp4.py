"""MXFP4: 4-bit floats whose scales are powers of two."""

from __future__ import annotations

import torch
from torch import Tensor

from ex_kernels._checks import Call, dtype_name
from ex_kernels.quant.float_codes import EXPONENT_BIAS, exponent_byte, from_e2m1, power_of_two, to_e2m1
from ex_kernels.quant.weight import QuantizedWeight

_GROUP = 32
_E2M1_EXPONENT = 2  # of its largest values, 4 and 6


def _byte_range(dtype: torch.dtype) -> tuple[int, int]:
    """The bytes of the least and the greatest power of two that `dtype` holds, float32's subnormals aside."""
    return (EXPONENT_BIAS - 24, EXPONENT_BIAS + 15) if dtype == torch.float16 else (1, 2 * EXPONENT_BIAS)


class Mxfp4Weight(QuantizedWeight):
    """E2M1 codes, and a byte for each 32. A value is `code * 2 ** (byte - 127)`, worked out in the weight's dtype."""

    format = "mxfp4"
    bits = 4
    group_sizes = (_GROUP,)
    scale_dtype = torch.uint8

    @classmethod
    def scales_shape(cls, experts: int, rows: int, k: int) -> tuple[int, ...]:
        return experts, k // _GROUP, rows

    @classmethod
    def encode(cls, groups: Tensor, symmetric: bool, global_scales: Tensor | None) -> tuple[Tensor, Tensor, None]:
        """Of two exponents, the finer may clip the largest value. The one with less squared error wins."""
        least, greatest = _byte_range(groups.dtype)
        finer = (exponent_byte(groups.abs().amax(3).float()) - _E2M1_EXPONENT).clamp(min=least)
        coarser = (finer + 1).clamp(max=greatest - _E2M1_EXPONENT)
        steps = groups / power_of_two(finer)[..., None]
        ratio = (coarser - finer + 1)[..., None]
        fine_codes, coarse_codes = to_e2m1(steps), to_e2m1(steps / ratio)
        fine_loss = from_e2m1(fine_codes).sub_(steps).square_().sum(3)
        coarse_loss = from_e2m1(coarse_codes).mul_(ratio).sub_(steps).square_().sum(3)
        use_coarser = coarse_loss < fine_loss
        codes = torch.where(use_coarser[..., None], coarse_codes, fine_codes)
        return codes, torch.where(use_coarser, coarser, finer), None

    def _decode(self, codes: Tensor, experts: slice, rows: slice) -> Tensor:
        return from_e2m1(codes).mul_(power_of_two(self.scales[experts, :, rows]).to(self.dtype).mT[..., None])

    def _check_values(self, call: Call, prefix: str) -> None:
        _, greatest = _byte_range(self.dtype)
        if (byte := int(self.scales.max())) > greatest:
            call.refuse(f"{prefix}scales", f"value {byte}", f"at most {greatest} in {dtype_name(self.dtype)}")
