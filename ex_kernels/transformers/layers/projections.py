"""Our ops on a model's linear layers, plain or packed. Each call reads the layer's current tensors.

No kernel of a layer writes weights, so they are always ready.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_LINEAR = torch.ops.ex.linear.default
_LINEAR_QUANTIZED = torch.ops.ex.linear_quantized.default
_GATED_LINEAR = torch.ops.ex.fused_gated_linear.default
_ACTIVATIONS: dict[str, Any] = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda gate: torch.nn.functional.gelu(gate, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def format_of(linear: Any) -> str | None:
    formats = linear.__dict__.get("formats")
    return None if formats is None else formats[""]


def is_reordered(linear: Any) -> bool:
    """Whether its inputs must first be gathered (act-order), which no fused op does."""
    return linear._buffers.get("order") is not None


def operands(linear: Any) -> tuple[Tensor | None, ...]:
    """The weight's four tensors and the bias. A module's attribute lookups would cost as much as the launch."""
    parameters, own = linear._parameters, linear._buffers
    if "codes" in own:
        return own["codes"], own["scales"], own["zeros"], own["global_scales"], parameters["bias"]
    return parameters["weight"], None, None, None, parameters.get("bias")


def project(linear: Any, x: Tensor) -> Tensor:
    """`linear(x)`. A router with a `weight`, and perhaps a `bias`, counts as a linear layer."""
    format = format_of(linear)
    if format is None:
        return _LINEAR(x, linear._parameters["weight"], linear._parameters.get("bias"), weights_ready=True)
    order = linear._buffers["order"]
    x = x if order is None else x.index_select(-1, order[0])
    return _LINEAR_QUANTIZED(x, format, *operands(linear), weights_ready=True)


def _gated(
    x: Tensor,
    gate: Tensor,
    activation: str = "silu",
    row_gate: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    wide = x.float()
    if norm_weight is not None:
        wide = torch.nn.functional.rms_norm(wide, norm_weight.shape, norm_weight.float(), eps)
    wide = (wide * _ACTIVATIONS[activation](gate.float())).flatten(1)
    return (wide if row_gate is None else wide * row_gate.float().sigmoid()[:, None]).to(x.dtype)


def gated_project(linear: Any, x: Tensor, gate: Tensor, **options: Any) -> Tensor:
    """`gated_linear` with the layer's weight and bias."""
    if is_reordered(linear):
        return project(linear, _gated(x, gate, **options))
    return _GATED_LINEAR(x, gate, format_of(linear), *operands(linear), **options, weights_ready=True)
