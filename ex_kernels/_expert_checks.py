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


def w13_rows(activation: str) -> tuple[str, int]:
    """What errors call the rows of w13, and how many of them make one of the I inner values."""
    return ("I", 1) if activation == "relu2" else ("2I", 2)


def check_gating(
    call: Call, activation: str, alpha: float, limit: float, up_offset: float, interleaved: bool = False
) -> None:
    if activation not in ("silu", "gelu", "gelu_tanh", "relu2"):
        call.refuse("activation", f'value "{activation}"', '"silu", "gelu", "gelu_tanh" or "relu2"')
    call.float32("alpha", alpha)
    if alpha != 1 and activation != "silu":
        call.refuse("alpha", f"value {alpha:g}", '1 unless activation is "silu"')
    if not limit >= 0:
        call.refuse("limit", f"value {limit:g}", "a positive number, or 0 for none")
    call.float32("up_offset", up_offset)
    if activation == "relu2" and (interleaved or limit != 0 or up_offset != 0):
        call.refuse("activation", 'value "relu2", which has no gate', "no interleaved, limit or up_offset")


def check_biases(
    call: Call, hidden: Tensor, experts: int, rows: int, w13_bias: Tensor | None, w2_bias: Tensor | None
) -> None:
    for name, bias, length in (("w13_bias", w13_bias, rows), ("w2_bias", w2_bias, hidden.shape[-1])):
        if bias is not None:
            call.dtype(name, bias, hidden.dtype)
            call.shape(name, bias, experts, length)
