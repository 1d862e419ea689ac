"""NVFP4: 4-bit floats with two levels of scales."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ex_kernels._checks import Call
from ex_kernels.quant import float_codes
from ex_kernels.quant.checks import check_finite
from ex_kernels.quant.float_codes import E2M1_MAX, E4M3_MAX, E4M3_MIN, E4M3_NAN, from_e2m1, from_e4m3
from ex_kernels.quant.layout import K_MULTIPLE
from ex_kernels.quant.weight import QuantizedWeight

_GROUP = 16
_LEAST_GLOBAL_SCALE = 2.0**-126 / E4M3_MIN  # keeps scale * global a normal float32
_LARGEST_SHARE = 15 / 16  # of a dtype's range: the last multiple of 6 by an E4M3 scale that lies within it


class Nvfp4Weight(QuantizedWeight):
    """E2M1 codes. A value is `code * scale * global`, rounded to the weight's dtype.

    `scales` is `[E, K/32, N, 2]`: the E4M3 bits for each 16 values. Row n of an expert has entry `n // (N / M)` of
    `global_scales [E, M]`, so gate and up keep their own.
    """

    format = "nvfp4"
    bits = 4
    group_sizes = (_GROUP,)
    scale_dtype = torch.uint8
    takes_global_scales = True
    global_scales: Tensor

    @classmethod
    def scales_shape(cls, experts: int, rows: int, k: int) -> tuple[int, ...]:
        return experts, k // K_MULTIPLE, rows, K_MULTIPLE // _GROUP

    @classmethod
    def choose_global_scales(cls, peaks: Tensor) -> Tensor:
        """Powers of two, with which it makes no difference that the kernels apply them after the sum."""
        needed = (peaks / (E2M1_MAX * E4M3_MAX)).clamp(min=_LEAST_GLOBAL_SCALE)
        below = float_codes.power_of_two(float_codes.exponent_byte(needed))
        return torch.where(below < needed, 2 * below, below)[:, None]

    @classmethod
    def encode(cls, groups: Tensor, symmetric: bool, global_scales: Tensor | None) -> tuple[Tensor, Tensor, None]:
        assert global_scales is not None
        outer = global_scales[..., None]
        peaks = groups.abs().amax(3).float().clamp(max=torch.finfo(groups.dtype).max * _LARGEST_SHARE)
        scales = float_codes.to_e4m3((peaks / E2M1_MAX / outer).clamp(min=E4M3_MIN))
        codes = float_codes.to_e2m1(groups / (from_e4m3(scales) * outer)[..., None])
        return codes, scales.unflatten(2, (-1, 2)), None

    @property
    def _rows_per_entry(self) -> int:
        return self.codes.shape[1] // self.global_scales.shape[1]

    def _decode(self, codes: Tensor, experts: slice, rows: slice) -> Tensor:
        scales = from_e4m3(self.scales[experts, :, rows]).transpose(1, 2)
        values = from_e2m1(codes).unflatten(3, (2, _GROUP)).mul_(scales[..., None]).flatten(3)
        entries = torch.arange(*rows.indices(self.codes.shape[1]), device=self.device) // self._rows_per_entry
        return values.mul_(self.global_scales[experts].index_select(1, entries)[..., None, None])

    def _check_values(self, call: Call, prefix: str) -> None:
        if int(self.scales.max()) >= E4M3_NAN:
            call.refuse(f"{prefix}scales", "a NaN or a negative value", "finite E4M3 values whose sign is clear")
        check_finite(call, f"{prefix}global_scales", self.global_scales)

    @classmethod
    def _joined_extras(cls, weights: Sequence[Nvfp4Weight], dim: int) -> tuple[None, Tensor]:
        rows = math.gcd(*(weight._rows_per_entry for weight in weights))
        if rows == 0:
            return None, torch.cat([weight.global_scales[:, :1] for weight in weights], dim)
        repeated = [weight.global_scales.repeat_interleave(weight._rows_per_entry // rows, 1) for weight in weights]
        return None, torch.cat(repeated, dim)

    def _global_scales_of_rows(self, rows: Tensor) -> Tensor:
        if len(rows) == 0:
            return self.global_scales[:, :1].clone()
        entries = rows // self._rows_per_entry
        stretches = entries.unique_consecutive(return_counts=True)[1].tolist()
        return self.global_scales.index_select(1, entries[:: math.gcd(*stretches)].to(self.device))
