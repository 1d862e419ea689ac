"""The packed weights that the cases time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ex_kernels.bench.case import Unsuitable
from ex_kernels.quant import FORMATS, QuantizedWeight, quantize
from ex_kernels.quant.layout import K_MULTIPLE

Packer = Callable[[Tensor], QuantizedWeight]


def packer(format: str, *widths: int) -> Packer:
    """Quantises in the largest groups that divide each of these sizes of K."""
    if any(width % K_MULTIPLE for width in widths):
        raise Unsuitable(f"{format} weights need hidden and intermediate sizes that are multiples of {K_MULTIPLE}")
    group_size = max(size for size in FORMATS[format].group_sizes if all(width % size == 0 for width in widths))
    return partial(quantize, format=format, group_size=group_size)


def packed_bytes(pack: Packer, *shape: int) -> int:
    return pack(torch.empty(shape, dtype=torch.float16, device="meta")).nbytes
