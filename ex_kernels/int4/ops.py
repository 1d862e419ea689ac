"""The fused expert layer on 4-bit weights, each given as the three tensors of an `Int4Weight`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, Call
from ex_kernels._expert_checks import check_biases, check_choices, check_gating, check_logits
from ex_kernels._registry import define
from ex_kernels.gemm import check_matrix
from ex_kernels.int4.layout import CODES_PER_WORD, RUN, check_groups
from ex_kernels.routing import check_expert_count
from ex_kernels.torch_tier import int4 as torch_tier


def _check_scales(call: Call, prefix: str, hidden: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> None:
    call.dtype(f"{prefix}scales", scales, hidden.dtype)
    check_groups(call, prefix, codes, scales, zeros)


def _check_experts(call: Call, hidden: Tensor, weights: tuple[Any, ...]) -> tuple[int, int]:
    """Check `hidden` and the six tensors of the weights, and return E and 2I."""
    w13_codes, w2_codes = weights[0], weights[3]
    _, width = check_matrix(call, "hidden", hidden, "T", "H")
    call.dtype("hidden", hidden, *FLOATS)
    if width % RUN != 0:
        call.refuse_shape("hidden", hidden, "H to be a multiple of 32")
    call.dtype("w13_codes", w13_codes, torch.int32)
    experts, gate_and_up, _ = check_matrix(call, "w13_codes", w13_codes, "E", "2I", width // CODES_PER_WORD)
    check_expert_count(call, "w13_codes", experts)
    if gate_and_up % (2 * RUN) != 0:
        call.refuse_shape("w13_codes", w13_codes, "I to be a multiple of 32")
    _check_scales(call, "w13_", hidden, *weights[:3])
    call.dtype("w2_codes", w2_codes, torch.int32)
    call.shape("w2_codes", w2_codes, experts, width, gate_and_up // (2 * CODES_PER_WORD))
    _check_scales(call, "w2_", hidden, *weights[3:])
    return experts, gate_and_up


def _check_fused_experts(call: Call, hidden: Tensor, topk_weights: Tensor, topk_ids: Tensor, *rest: Any) -> Tensor:
    activation, w13_bias, w2_bias, alpha, limit, up_offset = rest[6:]
    experts, gate_and_up = _check_experts(call, hidden, rest[:6])
    check_choices(call, hidden.shape[0], topk_weights, topk_ids)
    check_biases(call, hidden, experts, gate_and_up, w13_bias, w2_bias)
    check_gating(call, activation, alpha, limit, up_offset)
    return hidden.new_empty(hidden.shape)


def _check_fused_moe_forward(call: Call, hidden: Tensor, router_logits: Tensor, *rest: Any) -> Tensor:
    experts, _ = _check_experts(call, hidden, rest[:6])
    check_logits(call, hidden.shape[0], experts, router_logits, topk=rest[6])
    return hidden.new_empty(hidden.shape)


_WEIGHTS = "Tensor w13_codes, Tensor w13_scales, Tensor? w13_zeros, Tensor w2_codes, Tensor w2_scales, Tensor? w2_zeros"
FUSED_EXPERTS_INT4 = define(
    f"fused_experts_int4(Tensor hidden, Tensor topk_weights, Tensor topk_ids, {_WEIGHTS}, *, "
    'str activation="silu", Tensor? w13_bias=None, Tensor? w2_bias=None, float alpha=1.0, float limit=0.0, '
    "float up_offset=0.0) -> Tensor",
    _check_fused_experts,
    torch_tier.fused_experts_int4,
)
FUSED_MOE_FORWARD_INT4 = define(
    f"fused_moe_forward_int4(Tensor hidden, Tensor router_logits, {_WEIGHTS}, int topk, bool renormalize=True) "
    "-> Tensor",
    _check_fused_moe_forward,
    torch_tier.fused_moe_forward_int4,
)


def fused_experts_int4(
    hidden: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13_codes: Tensor,
    w13_scales: Tensor,
    w13_zeros: Tensor | None,
    w2_codes: Tensor,
    w2_scales: Tensor,
    w2_zeros: Tensor | None,
    *,
    activation: str = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    alpha: float = 1.0,
    limit: float = 0.0,
    up_offset: float = 0.0,
) -> Tensor:
    """`fused_experts` on the tensors of two 4-bit weights, `w13 [E, 2I, H]` with gate rows first and `w2 [E, H, I]`.

    Scales and biases have the dtype of `hidden`. The two weights may differ in group size and in having zero points.
    """
    return FUSED_EXPERTS_INT4(
        hidden, topk_weights, topk_ids, w13_codes, w13_scales, w13_zeros, w2_codes, w2_scales, w2_zeros,
        activation=activation, w13_bias=w13_bias, w2_bias=w2_bias, alpha=alpha, limit=limit, up_offset=up_offset,
    )  # fmt: skip


def fused_moe_forward_int4(
    hidden: Tensor,
    router_logits: Tensor,
    w13_codes: Tensor,
    w13_scales: Tensor,
    w13_zeros: Tensor | None,
    w2_codes: Tensor,
    w2_scales: Tensor,
    w2_zeros: Tensor | None,
    topk: int,
    renormalize: bool = True,
) -> Tensor:
    """`topk_softmax` of `router_logits [T, E]` and `fused_experts_int4` in one call."""
    return FUSED_MOE_FORWARD_INT4(
        hidden, router_logits, w13_codes, w13_scales, w13_zeros, w2_codes, w2_scales, w2_zeros, topk, renormalize
    )
