"""8-bit floats."""

from __future__ import annotations

import torch
from torch import Tensor

from ex_kernels._checks import Call
from ex_kernels.quant import layout
from ex_kernels.quant.checks import check_finite
from ex_kernels.quant.float_codes import E4M3_MAX, E4M3_NAN, from_e4m3, to_e4m3
from ex_kernels.quant.weight import QuantizedWeight

_FLOAT16_FACTOR = 256  # in float16 the kernels multiply code / 256 by scale * 256
FLOAT16_SCALE_LIMIT = 255


class Fp8Weight(QuantizedWeight):
    """E4M3 codes, and a float32 scale for each group. A value is `code * scale`, rounded to the weight's dtype."""

    format = "fp8"
    bits = 8
    scale_dtype = torch.float32

    @classmethod
    def encode(cls, groups: Tensor, symmetric: bool, global_scales: Tensor | None) -> tuple[Tensor, Tensor, None]:
        # The kernels' product is exact to the last bit with a scale that the activations' dtype holds.
        info, factor = torch.finfo(groups.dtype), _FLOAT16_FACTOR if groups.dtype == torch.float16 else 1
        peaks = groups.abs().amax(3).float().clamp(max=info.max * (1 - info.eps))
        scales = (peaks / (E4M3_MAX / factor)).clamp(min=info.tiny).to(groups.dtype).float() / factor
        return to_e4m3(groups / scales[..., None]), scales, None

    def _decode(self, codes: Tensor, experts: slice, rows: slice) -> Tensor:
        return from_e4m3(codes).mul_(self.scales[experts, :, rows].mT[..., None])

    def _check_values(self, call: Call, prefix: str) -> None:
        check_finite(call, f"{prefix}scales", self.scales)
        if self.dtype == torch.float16 and (largest := float(self.scales.abs().max())) >= FLOAT16_SCALE_LIMIT:
            call.refuse(f"{prefix}scales", f"value {largest:g}", f"less than {FLOAT16_SCALE_LIMIT} in float16")
        pieces = (self.codes[piece].contiguous() for piece in layout.pieces(*self._sizes, self.device))
        if torch.stack([(piece.view(torch.uint8) & E4M3_NAN).max() for piece in pieces]).max() == E4M3_NAN:
            call.refuse(f"{prefix}codes", "a NaN", "finite E4M3 values")
