"""Checks that the fused expert ops share, whatever the form of their weights."""

from __future__ import annotations

from torch import Tensor

from ex_kernels._checks import ANY_FLOATS, FLOATS, INDICES, Call
from ex_kernels.routing import MAX_TOPK, check_slots, check_topk


def check_choices(call: Call, tokens: int, topk_weights: Tensor, topk_ids: Tensor) -> None:
    call.dtype("topk_ids", topk_ids, *INDICES)
    _, topk = call.shape("topk_ids", topk_ids, tokens, "k")
    call.between("topk_ids", topk, 1, MAX_TOPK, "top-k")
    check_slots(call, "topk_ids", tokens * topk)
    call.dtype("topk_weights", topk_weights, *ANY_FLOATS)
    call.shape("topk_weights", topk_weights, tokens, topk)


def check_logits(call: Call, tokens: int, experts: int, router_logits: Tensor, topk: int) -> None:
    call.dtype("router_logits", router_logits, *FLOATS)
    call.shape("router_logits", router_logits, tokens, experts)
    check_topk(call, "topk", topk, experts)
    check_slots(call, "router_logits", tokens * topk)


def check_gating(call: Call, activation: str, alpha: float, limit: float, up_offset: float) -> None:
    if activation not in ("silu", "gelu", "gelu_tanh"):
        call.refuse("activation", f'value "{activation}"', '"silu", "gelu" or "gelu_tanh"')
    call.float32("alpha", alpha)
    if alpha != 1 and activation != "silu":
        call.refuse("alpha", f"value {alpha:g}", '1 unless activation is "silu"')
    if not limit >= 0:
        call.refuse("limit", f"value {limit:g}", "a positive number, or 0 for none")
    call.float32("up_offset", up_offset)


def check_biases(
    call: Call, hidden: Tensor, experts: int, gate_and_up: int, w13_bias: Tensor | None, w2_bias: Tensor | None
) -> None:
    for name, bias, length in (("w13_bias", w13_bias, gate_and_up), ("w2_bias", w2_bias, hidden.shape[-1])):
        if bias is not None:
            call.dtype(name, bias, hidden.dtype)
            call.shape(name, bias, experts, length)
