"""Routing, and the sorts of slots by expert."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ex_kernels.portable import serves
from ex_kernels.portable.layouts import written_through
from ex_kernels.portable.library import PortableCall

MAX_TABLED_EXPERTS = 2048  # kMaxTabledExperts
_SORT_LIMIT = f"sorts among more than {MAX_TABLED_EXPERTS} experts"


@serves("topk_softmax", "routing")
def topk_softmax(call: PortableCall, gating: Tensor, topk: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    call.launch("route_by_softmax", *call.outputs, None, gating, renormalize)
    return call.outputs


@serves("topk_softmax.out", "routing")
def topk_softmax_out(
    call: PortableCall,
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating: Tensor,
    renormalize: bool,
) -> None:
    with (
        written_through(topk_weights, topk_weights.float().contiguous()) as weights,
        written_through(topk_ids, topk_ids.contiguous()) as ids,
        written_through(token_expert_indices, token_expert_indices.contiguous()) as indices,
    ):
        call.launch("route_by_softmax", weights, ids, indices, gating, renormalize)


@serves("grouped_topk", "routing")
def grouped_topk(
    call: PortableCall,
    gating: Tensor,
    topk: int,
    num_groups: int,
    topk_groups: int,
    renormalize: bool,
    bias: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    call.launch("route_in_groups", *call.outputs, gating, num_groups, topk_groups, renormalize, bias, scale)
    return call.outputs


@serves("moe_gen_idx", "routing", _SORT_LIMIT)
def moe_gen_idx(call: PortableCall, expert_ids: Tensor, num_experts: int) -> Any:
    if num_experts > MAX_TABLED_EXPERTS:
        return NotImplemented
    call.launch("sort_into_groups", expert_ids.flatten(), *call.outputs)
    return call.outputs


@serves("moe_align_block_size", "routing", _SORT_LIMIT)
def moe_align_block_size(
    call: PortableCall, topk_ids: Tensor, num_experts: int, block_size: int, *outputs: Tensor
) -> Any:
    if num_experts > MAX_TABLED_EXPERTS:
        return NotImplemented
    return call.launch("sort_into_blocks", topk_ids.flatten(), num_experts, block_size, *outputs)
