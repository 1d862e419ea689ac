"""4-bit integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch

from ex_kernels._checks import Call
from ex_kernels.quant import layout
from ex_kernels.quant.int8 import Int8Weight
from ex_kernels.quant.integer import IntegerWeight
from ex_kernels.quant.weight import QuantizedWeight


class Int4Weight(IntegerWeight):
    """Codes from 0 to 15, and a scale in the weight's dtype for each group. Zero points are 8 unless given."""

    __module__ = "ex_kernels.int4.weight"  # the name in users' pickles

    format = "int4"
    bits = 4
    version = 1
    middle_code = 8
    max_zero = 16

    def _widened(self, kinds: set[type[QuantizedWeight]]) -> QuantizedWeight:
        if Int8Weight not in kinds:
            return self
        shift = Int8Weight.middle_code - self.middle_code
        experts, rows, words = self.codes.shape
        codes = torch.empty(experts, rows, 2 * words, dtype=torch.int32, device=self.device)
        for piece in layout.pieces(*self._sizes, self.device):
            codes[piece] = layout.pack(layout.unpack(self.codes[piece], self.bits) + shift, Int8Weight.bits)
        return Int8Weight(codes, self.scales, None if self.zeros is None else self.zeros + shift)

    @staticmethod
    def cat(weights: Sequence[Int4Weight], dim: int = 0) -> Int4Weight:  # type: ignore[override]
        """`QuantizedWeight.cat` for 4-bit weights that share a group size."""
        return cast(Int4Weight, QuantizedWeight._join(Call("Int4Weight.cat"), weights, dim, regroup=False))
