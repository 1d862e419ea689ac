"""The ops on packed weights. A weight goes in as its five `operands`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, Call
from ex_kernels._expert_checks import check_biases, check_choices, check_gating, check_logits, w13_rows
from ex_kernels._registry import define
from ex_kernels.gemm import check_index_list, check_linear_bias, check_linear_input, check_matrix
from ex_kernels.quant.checks import check_format, check_tensors
from ex_kernels.quant.layout import K_MULTIPLE, codes_per_word
from ex_kernels.quant.weight import FORMATS
from ex_kernels.routing import check_expert_count
from ex_kernels.torch_tier import quantized as torch_tier


def _check_weight(
    call: Call,
    prefix: str,
    operands: Sequence[Any],
    x: Tensor,
    experts: int | str,
    rows: int | str,
    k: int,
    n_multiple: int = 1,
) -> tuple[int, int]:
    """Check a weight's operands against the sizes that are known, and return its E and N."""
    format, codes, scales, zeros, global_scales = operands
    kind, name = check_format(call, f"{prefix}format", format, FORMATS), f"{prefix}codes"
    call.dtype(name, codes, torch.int32)
    experts, n, _ = check_matrix(call, name, codes, experts, rows, k // codes_per_word(kind.bits))
    check_expert_count(call, name, experts)
    if n % n_multiple != 0:
        call.refuse_shape(name, codes, "I to be a multiple of 32")
    check_tensors(call, prefix, kind, codes, scales, zeros, global_scales, x.dtype)
    return experts, n


def _check_whole_runs(call: Call, name: str, x: Tensor, letter: str) -> None:
    if x.shape[-1] % K_MULTIPLE != 0:
        call.refuse_shape(name, x, f"{letter} to be a multiple of 32")


def _check_linear(call: Call, x: Tensor, *rest: Any) -> Tensor:
    *operands, bias, _ = rest
    k = check_linear_input(call, x)
    _check_whole_runs(call, "x", x, "K")
    _, n = _check_weight(call, "", operands, x, 1, "N", k)
    return check_linear_bias(call, x, n, bias)


def _check_group_gemm(call: Call, x: Tensor, *rest: Any) -> Tensor:
    *operands, counts, dst_src = rest
    call.dtype("x", x, *FLOATS)
    rows, k = check_matrix(call, "x", x, "rows", "K")
    _check_whole_runs(call, "x", x, "K")
    experts, n = _check_weight(call, "", operands, x, "E", "N", k)
    check_index_list(call, "counts", counts, experts)
    if dst_src is not None:
        check_index_list(call, "dst_src", dst_src, rows)
    return x.new_empty(rows, n)


def _check_experts(
    call: Call, hidden: Tensor, w13: Sequence[Any], w2: Sequence[Any], activation: str = "silu"
) -> tuple[int, int]:
    """Check `hidden` and the two weights, and return E and the rows of w13."""
    _, width = check_matrix(call, "hidden", hidden, "T", "H")
    call.dtype("hidden", hidden, *FLOATS)
    _check_whole_runs(call, "hidden", hidden, "H")
    letter, per_inner = w13_rows(activation)
    experts, rows = _check_weight(call, "w13_", w13, hidden, "E", letter, width, per_inner * K_MULTIPLE)
    _check_weight(call, "w2_", w2, hidden, experts, width, rows // per_inner)
    return experts, rows


def check_fused_experts(call: Call, hidden: Tensor, topk_weights: Tensor, topk_ids: Tensor, *rest: Any) -> Tensor:
    activation, w13_bias, w2_bias, alpha, limit, up_offset = rest[10:]
    experts, rows = _check_experts(call, hidden, rest[:5], rest[5:10], activation)
    check_choices(call, hidden.shape[0], topk_weights, topk_ids)
    check_biases(call, hidden, experts, rows, w13_bias, w2_bias)
    check_gating(call, activation, alpha, limit, up_offset)
    return hidden.new_empty(hidden.shape)


def check_fused_moe_forward(call: Call, hidden: Tensor, router_logits: Tensor, *rest: Any) -> Tensor:
    topk, _, activation, w13_bias, w2_bias, alpha, limit, up_offset = rest[10:]
    experts, rows = _check_experts(call, hidden, rest[:5], rest[5:10], activation)
    check_logits(call, hidden.shape[0], experts, router_logits, topk)
    check_biases(call, hidden, experts, rows, w13_bias, w2_bias)
    check_gating(call, activation, alpha, limit, up_offset)
    return hidden.new_empty(hidden.shape)


def _weight(p: str = "") -> str:
    return f"str {p}format, Tensor {p}codes, Tensor {p}scales, Tensor? {p}zeros, Tensor? {p}global_scales"


_OPTIONS = (
    '*, str activation="silu", Tensor? w13_bias=None, Tensor? w2_bias=None, float alpha=1.0, float limit=0.0, '
    "float up_offset=0.0"
)
LINEAR_QUANTIZED = define(
    f"linear_quantized(Tensor x, {_weight()}, Tensor? bias=None, *, bool weights_ready=False) -> Tensor",
    _check_linear,
    torch_tier.linear,
)
GROUP_GEMM_QUANTIZED = define(
    f"group_gemm_quantized(Tensor x, {_weight()}, Tensor counts, Tensor? dst_src=None) -> Tensor",
    _check_group_gemm,
    torch_tier.group_gemm,
)
FUSED_EXPERTS_QUANTIZED = define(
    f"fused_experts_quantized(Tensor hidden, Tensor topk_weights, Tensor topk_ids, {_weight('w13_')}, "
    f"{_weight('w2_')}, {_OPTIONS}) -> Tensor",
    check_fused_experts,
    torch_tier.fused_experts,
)
FUSED_MOE_FORWARD_QUANTIZED = define(
    f"fused_moe_forward_quantized(Tensor hidden, Tensor router_logits, {_weight('w13_')}, {_weight('w2_')}, int topk, "
    f"bool renormalize=True, {_OPTIONS}) -> Tensor",
    check_fused_moe_forward,
    torch_tier.fused_moe_forward,
)


def linear_quantized(
    x: Tensor,
    format: str,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    global_scales: Tensor | None,
    bias: Tensor | None = None,
    *,
    weights_ready: bool = False,
) -> Tensor:
    """`linear` on `*weight.operands`, whose tensors have E = 1. The values take the dtype of `x`."""
    return LINEAR_QUANTIZED(x, format, codes, scales, zeros, global_scales, bias, weights_ready=weights_ready)


def group_gemm_quantized(
    x: Tensor,
    format: str,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    global_scales: Tensor | None,
    counts: Tensor,
    dst_src: Tensor | None = None,
) -> Tensor:
    """`group_gemm` on `*weights.operands`. The values take the dtype of `x`."""
    return GROUP_GEMM_QUANTIZED(x, format, codes, scales, zeros, global_scales, counts, dst_src)


def fused_experts_quantized(
    hidden: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13_format: str,
    w13_codes: Tensor,
    w13_scales: Tensor,
    w13_zeros: Tensor | None,
    w13_global_scales: Tensor | None,
    w2_format: str,
    w2_codes: Tensor,
    w2_scales: Tensor,
    w2_zeros: Tensor | None,
    w2_global_scales: Tensor | None,
    *,
    activation: str = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    alpha: float = 1.0,
    limit: float = 0.0,
    up_offset: float = 0.0,
) -> Tensor:
    """`fused_experts` on `*w13.operands, *w2.operands`, which may differ in format. Gate rows come first.

    The values and the biases have the dtype of `hidden`. H and I are multiples of 32.
    """
    return FUSED_EXPERTS_QUANTIZED(
        hidden, topk_weights, topk_ids, w13_format, w13_codes, w13_scales, w13_zeros, w13_global_scales,
        w2_format, w2_codes, w2_scales, w2_zeros, w2_global_scales,
        activation=activation, w13_bias=w13_bias, w2_bias=w2_bias, alpha=alpha, limit=limit, up_offset=up_offset,
    )  # fmt: skip


def fused_moe_forward_quantized(
    hidden: Tensor,
    router_logits: Tensor,
    w13_format: str,
    w13_codes: Tensor,
    w13_scales: Tensor,
    w13_zeros: Tensor | None,
    w13_global_scales: Tensor | None,
    w2_format: str,
    w2_codes: Tensor,
    w2_scales: Tensor,
    w2_zeros: Tensor | None,
    w2_global_scales: Tensor | None,
    topk: int,
    renormalize: bool = True,
    *,
    activation: str = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    alpha: float = 1.0,
    limit: float = 0.0,
    up_offset: float = 0.0,
) -> Tensor:
    """`topk_softmax` of `router_logits [T, E]` and `fused_experts_quantized` in one call."""
    return FUSED_MOE_FORWARD_QUANTIZED(
        hidden, router_logits, w13_format, w13_codes, w13_scales, w13_zeros, w13_global_scales,
        w2_format, w2_codes, w2_scales, w2_zeros, w2_global_scales, topk, renormalize,
        activation=activation, w13_bias=w13_bias, w2_bias=w2_bias, alpha=alpha, limit=limit, up_offset=up_offset,
    )  # fmt: skip
