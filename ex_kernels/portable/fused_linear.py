"""The fused linear layers: one launch makes their input, and each weight then takes a product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ex_kernels.portable import serves
from ex_kernels.portable.fused_inputs import gated_rows, normed_rows
from ex_kernels.portable.library import PortableCall
from ex_kernels.portable.products import LIMITS, multiply
from ex_kernels.portable.weights import Weight

_OPERANDS = 5  # of a projection: its weight, scales, zeros, global scales and bias


def _project(
    call: PortableCall, out: Tensor, x: Tensor, prefix: str, format: str | None, operands: Sequence[Any]
) -> Tensor:
    codes, *tables, bias = operands
    if format is None:
        return multiply(call, out, x, f"{prefix}weight", Weight(x.dtype, None, codes[None]), bias)
    return multiply(call, out, x, prefix, Weight(x.dtype, format, codes, *tables), bias)


@serves("fused_norm_linear", "linear", LIMITS)
def fused_norm_linear(
    call: PortableCall,
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    format: str | None,
    *rest: Any,
) -> Any:
    if x.dtype == torch.float32:
        return NotImplemented
    padded = normed_rows(call, x, residual, norm_weight, eps, *rest[-4:-1])
    normed, total = (rows[:, : x.shape[1]].contiguous() for rows in padded)
    outputs = call.outputs[2:]
    for i, out in enumerate(outputs):
        if rest[_OPERANDS * i] is not None:
            _project(call, out, normed, f"w{i}_", format, rest[_OPERANDS * i : _OPERANDS * (i + 1)])
    return normed, total, *outputs


@serves("fused_gated_linear", "linear", LIMITS)
def fused_gated_linear(call: PortableCall, x: Tensor, gate: Tensor, format: str | None, *rest: Any) -> Any:
    if x.dtype == torch.float32:
        return NotImplemented
    inner = gated_rows(call, x, gate, *rest[_OPERANDS:-1])[:, : x.shape[1:].numel()]
    return _project(call, call.outputs, inner, "", format, rest[:_OPERANDS])
