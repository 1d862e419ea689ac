"""The inputs of the fused linear ops: contiguous `[T, K]`, with K padded by zeros to a multiple of 8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ex_kernels.portable import serves
from ex_kernels.portable.layouts import whole_chunks
from ex_kernels.portable.library import GATINGS, PortableCall


def normed_rows(
    call: PortableCall,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    extra: Tensor | None,
    scale: float,
    weight_offset: float,
) -> tuple[Tensor, Tensor]:
    """The results of `residual_norm`."""
    rows, width = x.shape
    normed = x.new_empty(rows, width + -width % 8)
    total = x.new_empty(normed.shape, dtype=torch.float32)
    if x.numel() > 0:
        inputs = [None if tensor is None else whole_chunks(tensor) for tensor in (x, residual, extra, weight)]
        call.launch("normed_rows", normed, total, *inputs, width, eps, scale, weight_offset)
    return normed, total


def gated_rows(
    call: PortableCall,
    x: Tensor,
    gate: Tensor,
    activation: str,
    row_gate: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
) -> Tensor:
    """What `fused_gated_linear` multiplies by its weight."""
    width = x.shape[1:].numel()
    out = x.new_empty(len(x), width + -width % 8)
    if x.numel() > 0:
        has_heads = x.dim() == 3 and x.shape[2] % 8 == 0  # heads that are not whole chunks become one
        heads = [whole_chunks(tensor if has_heads else tensor.flatten(1)[:, None]) for tensor in (x, gate)]
        weight = None if norm_weight is None else whole_chunks(norm_weight)
        call.launch("gated_rows", out, *heads, GATINGS[activation], row_gate, weight, eps)
    return out


@serves("residual_norm", "norm")
def residual_norm(call: PortableCall, x: Tensor, *options: Any) -> tuple[Tensor, ...]:
    results = normed_rows(call, x, *options)
    if x.shape[1] % 8 == 0:
        return results
    return tuple(out.copy_(result[:, : x.shape[1]]) for out, result in zip(call.outputs, results, strict=True))
