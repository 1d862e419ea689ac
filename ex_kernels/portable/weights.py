"""Weights of any format, as the entry points take them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ex_kernels._checks import Call
from ex_kernels.portable.layouts import dense_copy, has_aligned_rows, warn_of_copy, whole_chunks
from ex_kernels.portable.library import Argument

_FORMATS = (None, "int4", "int8", "fp8", "mxfp4", "nvfp4")  # as Format, in csrc/formats/format.h
_CODES_REMEDY = "Rows that are dense and 16-byte aligned need no copy."
_TABLE_REMEDY = "A contiguous tensor needs no copy."


def _dense_table(call: Call, name: str, table: Tensor) -> Tensor:
    """Scales or zero points `[E, G, N]`, dense along N. The kernels read nvfp4's `[E, G, N, 2]` as 16-bit words."""
    whole_words = table.dim() == 3 or not any(step % 2 for step in (table.data_ptr(), *table.stride()[:2]))
    if table.numel() == 0 or (whole_words and (table.is_contiguous() or table[0, 0].is_contiguous())):
        return table
    warn_of_copy(call, name, table, _TABLE_REMEDY)
    return dense_copy(table)


class Weight(NamedTuple):
    """`[E, N, K]`: the dtype of its values, and then a packed weight's operands, or None and a tensor of values."""

    dtype: torch.dtype
    format: str | None
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    global_scales: Tensor | None = None

    def for_kernels(self, call: Call, name: str) -> Weight:
        """In a layout that the kernels read. `name` is the values' argument, or the prefix of the packed ones."""
        if self.scales is None:
            if (values := whole_chunks(self.codes)) is not self.codes and values.numel() > 0:
                warn_of_copy(call, name, self.codes)
            return Weight(self.dtype, None, values)
        codes = self.codes
        if not has_aligned_rows(codes):
            warn_of_copy(call, f"{name}codes", codes, _CODES_REMEDY)
            codes = dense_copy(codes)
        scales = _dense_table(call, f"{name}scales", self.scales)
        zeros = None if self.zeros is None else _dense_table(call, f"{name}zeros", self.zeros)
        global_scales = None if self.global_scales is None else self.global_scales.contiguous()
        return Weight(self.dtype, self.format, codes, scales, zeros, global_scales)

    def for_blas(self, call: Call, name: str) -> Weight:
        """The same for a large product, which reads values of any layout, but unpacks codes with a kernel."""
        return self if self.format is None else self.for_kernels(call, name)

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.dtype == torch.bfloat16, _FORMATS.index(self.format), *self[2:]
