"""Sigmoid routing, with a selection bias and groups of experts, as in DeepSeek-V3."""

from __future__ import annotations

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, Call
from ex_kernels._registry import define
from ex_kernels.routing import check_expert_count, check_slots, check_topk
from ex_kernels.torch_tier import grouped_routing as torch_tier


def _check(
    call: Call,
    gating: Tensor,
    topk: int,
    num_groups: int,
    topk_groups: int,
    renormalize: bool,
    bias: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    call.dtype("gating", gating, *FLOATS)
    tokens, experts = call.shape("gating", gating, "T", "E")
    check_expert_count(call, "gating", experts)
    if num_groups < 1 or experts % num_groups:
        call.refuse("num_groups", f"value {num_groups}", f"a divisor of the {experts} experts")
    check_topk(call, "topk_groups", topk_groups, num_groups)
    check_topk(call, "topk", topk, experts // num_groups * topk_groups)
    check_slots(call, "gating", tokens * topk)
    if bias is not None:
        call.dtype("bias", bias, *FLOATS)
        call.shape("bias", bias, experts)
    call.float32("scale", scale)
    return gating.new_empty(tokens, topk, dtype=torch.float32), gating.new_empty(tokens, topk, dtype=torch.int32)


_GROUPED_TOPK = define(
    "grouped_topk(Tensor gating, int topk, int num_groups=1, int topk_groups=1, bool renormalize=True, *, "
    "Tensor? bias=None, float scale=1.0) -> (Tensor, Tensor)",
    _check,
    torch_tier.grouped_topk,
)


def grouped_topk(
    gating: Tensor,
    topk: int,
    num_groups: int = 1,
    topk_groups: int = 1,
    renormalize: bool = True,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's best k experts by `sigmoid(gating) + bias`, best first: float32 weights and int32 ids, `[T, k]`.

    The lowest index wins a tie, among groups too, and NaN counts as -inf.

    Args:
        gating: `[T, E]`, the router's logits.
        topk: k, at most 64 and at most the experts of `topk_groups` groups.
        num_groups: The experts form this many equal runs. A group's score is the sum of its two best scores.
        topk_groups: Only the experts of this many best groups can be chosen. At most 64.
        renormalize: Divides a token's weights by their sum plus 1e-20.
        bias: `[E]`. It changes the choice alone: a weight is the plain sigmoid.
        scale: The last factor of every weight.
    """
    return _GROUPED_TOPK(gating, topk, num_groups, topk_groups, renormalize, bias=bias, scale=scale)
