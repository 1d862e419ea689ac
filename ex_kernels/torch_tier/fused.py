"""Linear layers behind a norm or a gate, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from ex_kernels._checks import Call
from ex_kernels.torch_tier import gemm, quantized
from ex_kernels.torch_tier.norm import normalized


def _linear(call: Call, x: Tensor, format: str | None, operands: Sequence[Any]) -> Tensor:
    if operands[0] is None:
        return x[:, :0]
    if format is None:
        return gemm.linear(call, x, operands[0], operands[-1])
    return quantized.linear(call, x, format, *operands, False)


def residual_norm(
    call: Call,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    extra: Tensor | None,
    scale: float,
    weight_offset: float,
) -> tuple[Tensor, Tensor]:
    total = scale * (x.float() if extra is None else x.float() + extra)
    if residual is not None:
        total += residual
    return normalized(total, weight.float() + weight_offset, eps).to(x.dtype), total


def norm_linear(
    call: Call, x: Tensor, residual: Tensor | None, norm_weight: Tensor, eps: float, format: str | None, *rest: Any
) -> tuple[Tensor, ...]:
    normed, total = residual_norm(call, x, residual, norm_weight, eps, *rest[-4:-1])
    return normed, total, *(_linear(call, normed, format, rest[i : i + 5]) for i in range(0, len(rest) - 4, 5))


def gated_linear(call: Call, x: Tensor, gate: Tensor, format: str | None, *rest: Any) -> Tensor:
    *operands, activation, row_gate, norm_weight, eps, _ = rest
    gate = gate.float()
    if activation.startswith("gelu"):
        gate = functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")
    else:
        gate = functional.silu(gate) if activation == "silu" else gate.sigmoid()
    inner = (gate * (x if norm_weight is None else normalized(x, norm_weight, eps))).flatten(1)
    if row_gate is not None:
        inner *= row_gate.float().sigmoid()[:, None]
    return _linear(call, inner.to(x.dtype), format, operands)
