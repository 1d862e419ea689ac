"""RMS norm, alone, after adding to a residual, or before a gate."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, Call
from ex_kernels._registry import define
from ex_kernels.torch_tier import norm as torch_tier


def check_norm_weight(call: Call, name: str, weight: Tensor | None, width: int, eps: float) -> None:
    if weight is not None:
        call.dtype(name, weight, *FLOATS)
        call.shape(name, weight, width)
    if not 0 <= eps < math.inf:
        call.refuse("eps", f"value {eps:g}", "a finite value, 0 or more")
    call.float32("eps", eps)


def _check_inputs(call: Call, x: Tensor, weight: Tensor, eps: float) -> None:
    call.dtype("x", x, *FLOATS)
    if x.dim() == 0:
        call.refuse_shape("x", x, "shape [..., H]")
    call.limit("x", x.shape[-1], "columns")
    call.limit("x", math.prod(x.shape[:-1]), "rows")
    check_norm_weight(call, "weight", weight, x.shape[-1], eps)


def _check_rms_norm(call: Call, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    _check_inputs(call, x, weight, eps)
    call.dtype("out", out, x.dtype)
    call.shape("out", out, *x.shape)


def _check_gated(call: Call, out: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
    _check_rms_norm(call, out, x, weight, eps)
    call.dtype("gate", gate, x.dtype)
    call.shape("gate", gate, *x.shape)


def _check_fused_add(call: Call, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    _check_inputs(call, x, weight, eps)
    call.dtype("residual", residual, *dict.fromkeys([x.dtype, torch.float32]))
    call.shape("residual", residual, *x.shape)


def _fused_add_in_steps(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    _rms_norm.overload(x, residual.add_(x), weight, eps)


_rms_norm = define(
    "rms_norm(Tensor(a!) out, Tensor x, Tensor weight, float eps) -> ()", _check_rms_norm, torch_tier.rms_norm
)
_gated_rms_norm = define(
    "gated_rms_norm(Tensor(a!) out, Tensor x, Tensor gate, Tensor weight, float eps) -> ()",
    _check_gated,
    torch_tier.gated_rms_norm,
)
_fused_add_rms_norm = define(
    "fused_add_rms_norm(Tensor(a!) x, Tensor(b!) residual, Tensor weight, float eps) -> ()",
    _check_fused_add,
    torch_tier.fused_add_rms_norm,
    in_steps=_fused_add_in_steps,
)


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    """`out = x / sqrt(mean(x ** 2) + eps) * weight` over the last dimension, in float32 and rounded once.

    Args:
        out: With the shape and dtype of `x`, written. It may be `x` itself.
        x: `[..., H]`, in float16, bfloat16 or float32.
        weight: `[H]`, in any of those dtypes.
        eps: Added to the mean square.
    """
    _rms_norm(out, x, weight, eps)


def gated_rms_norm(out: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
    """`out = rms_norm(x) * silu(gate)`, in float32 and rounded once.

    Args:
        out: With the shape and dtype of `x`, written. It may be `x` or `gate` itself.
        x: `[..., H]`, in float16, bfloat16 or float32.
        gate: With the shape and dtype of `x`.
        weight: `[H]`, in any of those dtypes.
        eps: Added to the mean square.
    """
    _gated_rms_norm(out, x, gate, weight, eps)


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    """`residual += x`, then `x = rms_norm(residual)`, in one pass over memory.

    Args:
        x: `[..., H]`, in float16, bfloat16 or float32; read, then written.
        residual: The same shape, in the dtype of `x` or in float32. The norm sees the sum as it is stored here.
        weight: `[H]`, in any of the three dtypes.
        eps: Added to the mean square.
    """
    _fused_add_rms_norm(x, residual, weight, eps)
