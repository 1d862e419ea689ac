"""The fused mixture-of-experts layer: `sum_j weight_j * w2[e_j] @ (silu(gate) * up)`, with `gate, up = w13[e_j] @ x`.

T tokens, E experts, k choices a token, H hidden size, I intermediate size.
"""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from ex_kernels._checks import ANY_FLOATS, FLOATS, INDICES, Call, bracketed, refuse_grad
from ex_kernels._expert_checks import check_biases, check_choices, check_gating, check_logits, w13_rows
from ex_kernels._registry import define
from ex_kernels.gemm import check_matrix
from ex_kernels.quant.checks import check_activations
from ex_kernels.quant.ops import FUSED_MOE_FORWARD_QUANTIZED
from ex_kernels.quant.weight import QuantizedWeight
from ex_kernels.routing import MAX_TOPK, check_expert_count
from ex_kernels.torch_tier import moe as torch_tier


def _check_experts(call: Call, hidden: Tensor, w13: Tensor, w2: Tensor, activation: str = "silu") -> int:
    """Check the weights against `hidden`, and return the number of experts."""
    call.dtype("hidden", hidden, *FLOATS)
    width = hidden.shape[-1]
    call.dtype("w13", w13, hidden.dtype)
    letter, per_inner = w13_rows(activation)
    experts, rows, _ = check_matrix(call, "w13", w13, "E", letter, width)
    check_expert_count(call, "w13", experts)
    if rows % per_inner != 0:
        call.refuse_shape("w13", w13, "as many up rows as gate rows")
    call.dtype("w2", w2, hidden.dtype)
    call.shape("w2", w2, experts, width, rows // per_inner)
    return experts


def _check_fused_experts(
    call: Call, hidden: Tensor, topk_weights: Tensor, topk_ids: Tensor, w13: Tensor, w2: Tensor, *options: Any
) -> Tensor:
    activation, w13_bias, w2_bias, interleaved, alpha, limit, up_offset = options
    tokens, _ = check_matrix(call, "hidden", hidden, "T", "H")
    experts = _check_experts(call, hidden, w13, w2, activation)
    check_choices(call, tokens, topk_weights, topk_ids)
    check_biases(call, hidden, experts, w13.shape[1], w13_bias, w2_bias)
    check_gating(call, activation, alpha, limit, up_offset, interleaved)
    return hidden.new_empty(hidden.shape)


def _check_fused_moe_forward(
    call: Call,
    hidden: Tensor,
    router_logits: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk: int,
    num_experts: int,
    renormalize: bool,
    *options: Any,
) -> Tensor:
    activation, w13_bias, w2_bias, interleaved, alpha, limit, up_offset = options
    tokens, _ = check_matrix(call, "hidden", hidden, "T", "H")
    experts = _check_experts(call, hidden, w13, w2, activation)
    if num_experts != experts:
        call.refuse("num_experts", f"value {num_experts}", f"{experts}, the E of w13")
    check_logits(call, tokens, experts, router_logits, topk)
    check_biases(call, hidden, experts, w13.shape[1], w13_bias, w2_bias)
    check_gating(call, activation, alpha, limit, up_offset, interleaved)
    return hidden.new_empty(hidden.shape)


def _check_moe_decode(
    call: Call, hidden: Tensor, w13: Tensor, w2: Tensor, expert_ids: Tensor, expert_weights: Tensor
) -> Tensor:
    if hidden.dim() != 1 and (hidden.dim() != 2 or hidden.shape[0] != 1):
        call.refuse_shape("hidden", hidden, "shape [H] or [1, H]")
    _check_experts(call, hidden, w13, w2)
    call.dtype("expert_ids", expert_ids, *INDICES)
    (topk,) = call.shape("expert_ids", expert_ids, "k")
    call.between("expert_ids", topk, 1, MAX_TOPK, "top-k")
    call.dtype("expert_weights", expert_weights, *ANY_FLOATS)
    call.shape("expert_weights", expert_weights, topk)
    return hidden.new_empty(hidden.shape)


_OPTIONS = (
    '*, str activation="silu", Tensor? w13_bias=None, Tensor? w2_bias=None, bool interleaved=False, float alpha=1.0, '
    "float limit=0.0, float up_offset=0.0"
)
_FUSED_EXPERTS = define(
    f"fused_experts(Tensor hidden, Tensor topk_weights, Tensor topk_ids, Tensor w13, Tensor w2, {_OPTIONS}) -> Tensor",
    _check_fused_experts,
    torch_tier.fused_experts,
)
_FUSED_MOE_FORWARD = define(
    "fused_moe_forward(Tensor hidden, Tensor router_logits, Tensor w13, Tensor w2, int topk, int num_experts, "
    f"bool renormalize=True, {_OPTIONS}) -> Tensor",
    _check_fused_moe_forward,
    torch_tier.fused_moe_forward,
)
_MOE_DECODE = define(
    "moe_decode(Tensor hidden, Tensor w13, Tensor w2, Tensor expert_ids, Tensor expert_weights) -> Tensor",
    _check_moe_decode,
    torch_tier.moe_decode,
)


def fused_experts(
    hidden: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13: Tensor,
    w2: Tensor,
    *,
    activation: str = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float = 0.0,
    up_offset: float = 0.0,
) -> Tensor:
    """The expert layer after routing. Returns `[T, H]`.

    Between an expert's two products stands `activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.

    Args:
        hidden: `[T, H]`.
        topk_weights: `[T, k]`, applied in fp32 before an expert's output is narrowed.
        topk_ids: `[T, k]`. An id outside [0, E) contributes nothing, and a token may name one expert twice.
        w13: `[E, 2I, H]`, gate rows first.
        w2: `[E, H, I]`.
        activation: "silu", "gelu" or "gelu_tanh"; or "relu2" for experts without a gate, which compute
            `relu(up) ** 2`. Their `w13` is `[E, I, H]`, and its bias `[E, I]`.
        w13_bias: `[E, 2I]`, in the dtype of `hidden`.
        w2_bias: `[E, H]`, the same. It is added before the routing weight is applied.
        interleaved: Rows 2i and 2i + 1 of `w13` and `w13_bias` are gate i and up i.
        alpha: SiLU becomes `gate * sigmoid(alpha * gate)`. Only 1 goes with the other activations.
        limit: 0 means none.
        up_offset: Added to the clamped up values.
    """
    return _FUSED_EXPERTS(
        hidden, topk_weights, topk_ids, w13, w2, activation=activation, w13_bias=w13_bias, w2_bias=w2_bias,
        interleaved=interleaved, alpha=alpha, limit=limit, up_offset=up_offset,
    )  # fmt: skip


def fused_moe_forward(
    hidden: Tensor,
    router_logits: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk: int,
    num_experts: int,
    renormalize: bool = True,
    *,
    activation: str = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float = 0.0,
    up_offset: float = 0.0,
) -> Tensor:
    """`topk_softmax` of `router_logits [T, E]` and `fused_experts` in one call. `num_experts` must equal E."""
    return _FUSED_MOE_FORWARD(
        hidden, router_logits, w13, w2, topk, num_experts, renormalize, activation=activation, w13_bias=w13_bias,
        w2_bias=w2_bias, interleaved=interleaved, alpha=alpha, limit=limit, up_offset=up_offset,
    )  # fmt: skip


def moe_decode(hidden: Tensor, w13: Tensor, w2: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    """`fused_experts` for one token: ids and weights are `[k]`; `hidden`, like the result, is `[H]` or `[1, H]`."""
    return _MOE_DECODE(hidden, w13, w2, expert_ids, expert_weights)


_MOE_FORWARD = Call("moe_forward")


def _forward_rows(
    hidden: Tensor,
    gate: Tensor,
    w13: Tensor | QuantizedWeight,
    w2: Tensor | QuantizedWeight,
    topk: int,
    renormalize: bool,
    num_experts: int | None,
) -> Tensor:
    if isinstance(w13, QuantizedWeight) and isinstance(w2, QuantizedWeight):
        refuse_grad("moe_forward", hidden=hidden, gate=gate, w13=w13.scales, w2=w2.scales)
        check_activations(_MOE_FORWARD, "w13", w13, hidden)
        check_activations(_MOE_FORWARD, "w2", w2, hidden)
        if num_experts is not None and num_experts != len(w13.codes):
            _MOE_FORWARD.refuse("num_experts", f"value {num_experts}", f"{len(w13.codes)}, the E of w13")
        return FUSED_MOE_FORWARD_QUANTIZED.overload(hidden, gate, *w13.operands, *w2.operands, topk, renormalize)
    if not isinstance(w13, Tensor) or not isinstance(w2, Tensor):
        if not isinstance(w13, Tensor | QuantizedWeight):
            _MOE_FORWARD.refuse_type("w13", w13, "a tensor or a QuantizedWeight")
        _MOE_FORWARD.refuse_type("w2", w2, f"{type(w13).__name__}, like w13")
    refuse_grad("moe_forward", hidden=hidden, gate=gate, w13=w13, w2=w2)
    if num_experts is None:
        num_experts = w13.shape[0] if w13.dim() > 0 else 0
    return _FUSED_MOE_FORWARD.overload(hidden, gate, w13, w2, topk, num_experts, renormalize)


def moe_forward(
    hidden: Tensor,
    gate: Tensor,
    w13: Tensor | QuantizedWeight,
    w2: Tensor | QuantizedWeight,
    topk: int = 8,
    renormalize: bool = True,
    num_experts: int | None = None,
) -> Tensor:
    """`fused_moe_forward` for `hidden [..., H]` and router logits `gate [..., E]`. Returns the shape of `hidden`.

    `w13` and `w2` are both tensors, or both packed, in one format or in two.
    """
    _MOE_FORWARD.tensors(hidden=hidden, gate=gate)
    if hidden.dim() == 0:
        _MOE_FORWARD.refuse_shape("hidden", hidden, "shape [..., H]")
    batch = hidden.shape[:-1]
    if gate.dim() != hidden.dim() or gate.shape[:-1] != batch:
        _MOE_FORWARD.refuse_shape("gate", gate, f"shape {bracketed([*batch, 'E'])}")
    if hidden.dim() == 2:  # spares a one-token call three reshapes
        return _forward_rows(hidden, gate, w13, w2, topk, renormalize, num_experts)
    rows, logits = (tensor.reshape(math.prod(batch), tensor.shape[-1]) for tensor in (hidden, gate))
    return _forward_rows(rows, logits, w13, w2, topk, renormalize, num_experts).view(hidden.shape)
