"""The linear layers of a decoder step, together with the norm or the gate that makes their input.

An op takes a weight as four operands: a matrix `[N, K]` and three times None, or a packed weight's tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, Call
from ex_kernels._registry import define
from ex_kernels.gemm import check_matrix
from ex_kernels.norm import check_norm_weight
from ex_kernels.quant.checks import check_activations, check_format, check_tensors
from ex_kernels.quant.layout import K_MULTIPLE, codes_per_word
from ex_kernels.quant.weight import FORMATS, QuantizedWeight
from ex_kernels.torch_tier import fused as torch_tier

MAX_PROJECTIONS = 4
MAX_NORMED_HEAD = 512
_PARTS = ("weight", "scales", "zeros", "global_scales", "bias")


def _check_projection(call: Call, prefix: str, format: str | None, operands: Sequence[Any], x: Tensor, k: int) -> int:
    """Check one weight's operands and its bias, and return N."""
    weight, scales, zeros, global_scales, bias = operands
    name = f"{prefix}weight"
    if format is None:
        call.dtype(name, weight, x.dtype)
        n, _ = check_matrix(call, name, weight, "N", k)
        for part, tensor in zip(_PARTS[1:4], operands[1:4], strict=True):
            if tensor is not None:
                call.refuse(prefix + part, "a tensor", "None without a format")
    else:
        kind = check_format(call, "format", format, FORMATS)
        if k % K_MULTIPLE != 0:
            call.refuse_shape("x", x, "K to be a multiple of 32")
        call.dtype(name, weight, torch.int32)
        _, n, _ = check_matrix(call, name, weight, 1, "N", k // codes_per_word(kind.bits))
        check_tensors(call, prefix, kind, weight, scales, zeros, global_scales, x.dtype)
    if bias is not None:
        call.dtype(f"{prefix}bias", bias, x.dtype)
        call.shape(f"{prefix}bias", bias, n)
    return n


def _check_stream(
    call: Call, name: str, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *options: Any
) -> tuple[Tensor, Tensor]:
    extra, scale, weight_offset = options
    call.dtype("x", x, *FLOATS)
    check_matrix(call, "x", x, "T", "H")
    for other, tensor, dtype in (("residual", residual, torch.float32), ("extra", extra, x.dtype)):
        if tensor is not None:
            call.dtype(other, tensor, dtype)
            call.shape(other, tensor, *x.shape)
    check_norm_weight(call, name, weight, x.shape[1], eps)
    call.float32("scale", scale)
    call.float32("weight_offset", weight_offset)
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.float32)


def _check_residual_norm(call: Call, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _check_stream(call, "weight", *arguments)


def _check_norm_linear(
    call: Call, x: Tensor, residual: Tensor | None, norm_weight: Tensor, eps: float, format: str | None, *rest: Any
) -> tuple[Tensor, ...]:
    outputs = list(_check_stream(call, "norm_weight", x, residual, norm_weight, eps, *rest[-4:-1]))
    tokens, width = x.shape
    for i in range(MAX_PROJECTIONS):
        operands = rest[len(_PARTS) * i : len(_PARTS) * (i + 1)]
        if operands[0] is not None:
            n = _check_projection(call, f"w{i}_", format, operands, x, width)
            outputs.append(x.new_empty_strided((tokens, n), ((n + 7) // 8 * 8, 1)))
        elif any(tensor is not None for tensor in operands):
            call.refuse(f"w{i}_weight", "value None", "a tensor, since its scales or its bias are given")
        else:
            outputs.append(x.new_empty(tokens, 0))
    return tuple(outputs)


def _check_gated_linear(call: Call, x: Tensor, gate: Tensor, format: str | None, *rest: Any) -> Tensor:
    *operands, activation, row_gate, norm_weight, eps, _ = rest
    call.dtype("x", x, *FLOATS)
    if x.dim() not in (2, 3):
        call.refuse_shape("x", x, "shape [T, K] or [T, heads, D]")
    k = x.shape[1] if x.dim() == 2 else x.shape[1] * x.shape[2]
    call.limit("x", x.shape[0], "rows")
    call.limit("x", k, "columns")
    call.dtype("gate", gate, x.dtype)
    call.shape("gate", gate, *x.shape)
    n = _check_projection(call, "", format, operands, x, k)
    if activation not in ("silu", "gelu", "gelu_tanh", "sigmoid"):
        call.refuse("activation", f'value "{activation}"', '"silu", "gelu", "gelu_tanh" or "sigmoid"')
    if row_gate is not None:
        call.dtype("row_gate", row_gate, *FLOATS)
        call.shape("row_gate", row_gate, x.shape[0])
    check_norm_weight(call, "norm_weight", norm_weight, x.shape[-1], eps)
    if norm_weight is not None and (x.shape[-1] % 8 != 0 or x.shape[-1] > MAX_NORMED_HEAD):
        call.refuse_shape("x", x, f"a last size that is a multiple of 8 up to {MAX_NORMED_HEAD}, for its norm")
    return x.new_empty(x.shape[0], n)


def _weight(prefix: str, required: bool) -> str:
    first = f"Tensor {prefix}weight" if required else f"Tensor? {prefix}weight=None"
    return ", ".join([first, *(f"Tensor? {prefix}{part}=None" for part in _PARTS[1:])])


_STREAM_OPTIONS = "*, Tensor? extra=None, float scale=1.0, float weight_offset=0.0"
RESIDUAL_NORM = define(
    f"residual_norm(Tensor x, Tensor? residual, Tensor weight, float eps, {_STREAM_OPTIONS}) -> (Tensor, Tensor)",
    _check_residual_norm,
    torch_tier.residual_norm,
)
FUSED_NORM_LINEAR = define(
    "fused_norm_linear(Tensor x, Tensor? residual, Tensor norm_weight, float eps, str? format, "
    f"{', '.join(_weight(f'w{i}_', i == 0) for i in range(MAX_PROJECTIONS))}, {_STREAM_OPTIONS}, "
    "bool weights_ready=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _check_norm_linear,
    torch_tier.norm_linear,
)
FUSED_GATED_LINEAR = define(
    f'fused_gated_linear(Tensor x, Tensor gate, str? format, {_weight("", True)}, *, str activation="silu", '
    "Tensor? row_gate=None, Tensor? norm_weight=None, float eps=0.0, bool weights_ready=False) -> Tensor",
    _check_gated_linear,
    torch_tier.gated_linear,
)


def residual_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    extra: Tensor | None = None,
    scale: float = 1.0,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Adds a block's output to a float32 residual stream, and normalises the sum. Returns `(normed, total)`.

    `total = residual + scale * (x + extra)` is float32. `normed = rms_norm(total) * (weight + weight_offset)` has the
    dtype of `x`.

    Args:
        x: `[T, H]`, in float16, bfloat16 or float32.
        residual: `[T, H]` in float32, or None for zeros.
        weight: `[H]`, in any of the three dtypes.
        eps: Added to the mean square.
        extra: Like `x`, such as a shared expert's output.
        scale: Granite's residual multiplier.
        weight_offset: 1 for Gemma's and Qwen3.5's norms.
    """
    return RESIDUAL_NORM(x, residual, weight, eps, extra=extra, scale=scale, weight_offset=weight_offset)


def fused_norm_linear(
    x: Tensor, residual: Tensor | None, norm_weight: Tensor, eps: float, format: str | None,
    w0_weight: Tensor, w0_scales: Tensor | None = None, w0_zeros: Tensor | None = None,
    w0_global_scales: Tensor | None = None, w0_bias: Tensor | None = None,
    w1_weight: Tensor | None = None, w1_scales: Tensor | None = None, w1_zeros: Tensor | None = None,
    w1_global_scales: Tensor | None = None, w1_bias: Tensor | None = None,
    w2_weight: Tensor | None = None, w2_scales: Tensor | None = None, w2_zeros: Tensor | None = None,
    w2_global_scales: Tensor | None = None, w2_bias: Tensor | None = None,
    w3_weight: Tensor | None = None, w3_scales: Tensor | None = None, w3_zeros: Tensor | None = None,
    w3_global_scales: Tensor | None = None, w3_bias: Tensor | None = None,
    *, extra: Tensor | None = None, scale: float = 1.0, weight_offset: float = 0.0, weights_ready: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`norm_linear` on operands. Returns `normed`, `total` and four outputs, which are `[T, 0]` without a weight.

    With a `format`, each weight is the codes of a packed one, with E = 1.
    """
    return FUSED_NORM_LINEAR(
        x, residual, norm_weight, eps, format, w0_weight, w0_scales, w0_zeros, w0_global_scales, w0_bias,
        w1_weight, w1_scales, w1_zeros, w1_global_scales, w1_bias,
        w2_weight, w2_scales, w2_zeros, w2_global_scales, w2_bias,
        w3_weight, w3_scales, w3_zeros, w3_global_scales, w3_bias,
        extra=extra, scale=scale, weight_offset=weight_offset, weights_ready=weights_ready,
    )  # fmt: skip


def fused_gated_linear(
    x: Tensor,
    gate: Tensor,
    format: str | None,
    weight: Tensor,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    global_scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: str = "silu",
    row_gate: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    weights_ready: bool = False,
) -> Tensor:
    """`gated_linear` on operands. With a `format`, `weight` is the codes of a packed weight, with E = 1."""
    return FUSED_GATED_LINEAR(
        x, gate, format, weight, scales, zeros, global_scales, bias,
        activation=activation, row_gate=row_gate, norm_weight=norm_weight, eps=eps, weights_ready=weights_ready,
    )  # fmt: skip


def _operands(call: Call, name: str, weight: Tensor | QuantizedWeight, x: Tensor) -> tuple[Any, ...]:
    """The format first."""
    if isinstance(weight, Tensor):
        return None, weight, None, None, None
    if not isinstance(weight, QuantizedWeight):
        call.refuse_type(name, weight, "a tensor or a QuantizedWeight")
    call.tensors(x=x)
    check_activations(call, name, weight, x)
    return tuple(weight.operands)


_NORM_LINEAR, _GATED_LINEAR = Call("norm_linear"), Call("gated_linear")


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weights: Sequence[Tensor | QuantizedWeight],
    biases: Sequence[Tensor | None] | None = None,
    *,
    extra: Tensor | None = None,
    scale: float = 1.0,
    weight_offset: float = 0.0,
    weights_ready: bool = False,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """`residual_norm`, then `linear(normed, weight, bias)` for each weight. Returns `(normed, total, outputs)`.

    There are one to four weights `[N, H]` of one format, such as q, k and v. An output's rows are padded to a multiple
    of 8, so it is contiguous only if its N is one. `weights_ready` is as in `linear`.
    """
    _NORM_LINEAR.between("weights", len(weights), 1, MAX_PROJECTIONS, "length")
    biases = [None] * len(weights) if biases is None else biases
    if len(biases) != len(weights):
        _NORM_LINEAR.refuse("biases", f"length {len(biases)}", f"{len(weights)}, that of weights")
    parts = [_operands(_NORM_LINEAR, f"weights[{i}]", weight, x) for i, weight in enumerate(weights)]
    if any(part[0] != parts[0][0] for part in parts):
        _NORM_LINEAR.refuse("weights", f"formats {', '.join(part[0] or 'unpacked' for part in parts)}", "one format")
    flat = [tensor for part, bias in zip(parts, biases, strict=True) for tensor in (*part[1:], bias)]
    normed, total, *outputs = FUSED_NORM_LINEAR(
        x, residual, norm_weight, eps, parts[0][0], *flat,
        extra=extra, scale=scale, weight_offset=weight_offset, weights_ready=weights_ready,
    )  # fmt: skip
    return normed, total, outputs[: len(weights)]


def gated_linear(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    *,
    activation: str = "silu",
    row_gate: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    weights_ready: bool = False,
) -> Tensor:
    """`linear(x * activation(gate) * sigmoid(row_gate), weight, bias)`. The product is rounded once. Returns `[T, N]`.

    Args:
        x: `[T, K]`, or `[T, heads, D]` with K = heads * D.
        gate: Like `x`.
        weight: `[N, K]`, a tensor or packed.
        bias: `[N]`.
        activation: "silu", "gelu", "gelu_tanh" or "sigmoid".
        row_gate: `[T]`, in any float: a shared expert's gate.
        norm_weight: `[D]`, up to 512 long. Each head of `x` then first goes through `rms_norm` with it.
        eps: Of that norm.
        weights_ready: As in `linear`.
    """
    return FUSED_GATED_LINEAR(
        x, gate, *_operands(_GATED_LINEAR, "weight", weight, x), bias,
        activation=activation, row_gate=row_gate, norm_weight=norm_weight, eps=eps, weights_ready=weights_ready,
    )  # fmt: skip
