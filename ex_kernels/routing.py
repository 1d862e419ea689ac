"""Routing: choose each token's experts, and sort the choices by expert.

T tokens, E experts, k choices a token. Slot `s = t*k + j` is token t's j-th choice, and S = T*k.
"""

from __future__ import annotations

from typing import Any, overload

import torch
from torch import Tensor

from ex_kernels._checks import ANY_FLOATS, FLOATS, INDICES, MAX_SIZE, Call, refuse_grad
from ex_kernels._registry import define
from ex_kernels.torch_tier import routing as torch_tier

MAX_EXPERTS = 4096
MAX_TOPK = 64


def check_expert_count(call: Call, name: str, experts: int) -> None:
    call.between(name, experts, 1, MAX_EXPERTS, "expert count")


def check_topk(call: Call, name: str, topk: int, experts: int, what: str = "value") -> None:
    call.between(name, topk, 1, min(MAX_TOPK, experts) if isinstance(experts, int) else MAX_TOPK, what)


def check_slots(call: Call, name: str, slots: int) -> None:
    call.limit(name, slots, "slots")


def _check_gating(call: Call, gating: Tensor) -> tuple[int, int]:
    call.dtype("gating", gating, *FLOATS)
    tokens, experts = call.shape("gating", gating, "T", "E")
    check_expert_count(call, "gating", experts)
    return tokens, experts


def _check_ids(call: Call, name: str, ids: Tensor, num_experts: int) -> int:
    call.dtype(name, ids, *INDICES)
    if ids.dim() not in (1, 2):
        call.refuse_shape(name, ids, "shape [S] or [T, k]")
    check_slots(call, name, ids.numel())
    call.between("num_experts", num_experts, 1, MAX_EXPERTS)
    return ids.numel()


def _check_topk_softmax(call: Call, gating: Tensor, topk: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    tokens, experts = _check_gating(call, gating)
    check_topk(call, "topk", topk, experts)
    check_slots(call, "gating", tokens * topk)
    return gating.new_empty(tokens, topk, dtype=torch.float32), gating.new_empty(tokens, topk, dtype=torch.int32)


def _check_topk_softmax_out(
    call: Call, topk_weights: Tensor, topk_ids: Tensor, token_expert_indices: Tensor, gating: Tensor, renormalize: bool
) -> None:
    tokens, experts = _check_gating(call, gating)
    call.dtype("topk_weights", topk_weights, *ANY_FLOATS)
    _, topk = call.shape("topk_weights", topk_weights, tokens, "k")
    check_topk(call, "topk_weights", topk, experts, "top-k")
    check_slots(call, "gating", tokens * topk)
    for name, tensor in (("topk_ids", topk_ids), ("token_expert_indices", token_expert_indices)):
        call.dtype(name, tensor, *INDICES)
        call.shape(name, tensor, tokens, topk)


def _check_align(
    call: Call,
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    slots = _check_ids(call, "topk_ids", topk_ids, num_experts)
    call.between("block_size", block_size, 1, MAX_SIZE)
    # The most blocks that any routing can fill: every expert in use is one slot into its last block.
    blocks = (slots + min(slots, num_experts) * (block_size - 1)) // block_size if isinstance(slots, int) else 0
    for name, buffer, least in (("sorted_ids", sorted_ids, blocks * block_size), ("expert_ids", expert_ids, blocks)):
        call.dtype(name, buffer, *INDICES)
        (length,) = call.shape(name, buffer, "length")
        call.between(name, length, least, MAX_SIZE, "length")
    call.dtype("num_tokens_post_pad", num_tokens_post_pad, *INDICES)
    if num_tokens_post_pad.numel() != 1:
        call.refuse_shape("num_tokens_post_pad", num_tokens_post_pad, "one element")


def _check_gen_idx(call: Call, expert_ids: Tensor, num_experts: int) -> tuple[Tensor, ...]:
    slots = _check_ids(call, "expert_ids", expert_ids, num_experts)
    maps_and_sizes = (expert_ids.new_empty(size, dtype=torch.int32) for size in (slots, slots, num_experts))
    return *maps_and_sizes, expert_ids.new_empty(num_experts, dtype=torch.int64)


_TOPK_SOFTMAX = define(
    "topk_softmax(Tensor gating, int topk, bool renormalize=True) -> (Tensor, Tensor)",
    _check_topk_softmax,
    torch_tier.topk_softmax,
)
_TOPK_SOFTMAX_OUT = define(
    "topk_softmax.out(Tensor(a!) topk_weights, Tensor(b!) topk_ids, Tensor(c!) token_expert_indices, Tensor gating, "
    "bool renormalize=False) -> ()",
    _check_topk_softmax_out,
    torch_tier.topk_softmax_out,
)
_ALIGN = define(
    "moe_align_block_size(Tensor topk_ids, int num_experts, int block_size, Tensor(a!) sorted_ids, "
    "Tensor(b!) expert_ids, Tensor(c!) num_tokens_post_pad) -> ()",
    _check_align,
    torch_tier.moe_align_block_size,
)
_GEN_IDX = define(
    "moe_gen_idx(Tensor expert_ids, int num_experts) -> (Tensor, Tensor, Tensor, Tensor)",
    _check_gen_idx,
    torch_tier.moe_gen_idx,
)


def _route(gating: Tensor, topk: int, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    return _TOPK_SOFTMAX(gating, topk, renormalize)


def _route_into(
    topk_weights: Tensor, topk_ids: Tensor, token_expert_indices: Tensor, gating: Tensor, renormalize: bool = False
) -> None:
    _TOPK_SOFTMAX_OUT(topk_weights, topk_ids, token_expert_indices, gating, renormalize)


@overload
def topk_softmax(gating: Tensor, topk: int, renormalize: bool = True) -> tuple[Tensor, Tensor]: ...


@overload
def topk_softmax(
    topk_weights: Tensor, topk_ids: Tensor, token_expert_indices: Tensor, gating: Tensor, renormalize: bool = False
) -> None: ...


def topk_softmax(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor] | None:
    """Softmax over `gating [T, E]`, and each token's best k experts in descending order.

    `topk_softmax(gating, topk, renormalize=True)` returns float32 weights and int32 ids, both `[T, k]`.
    `topk_softmax(topk_weights, topk_ids, token_expert_indices, gating, renormalize=False)` is vLLM's form: see
    `moe_topk_softmax`. With `renormalize`, a token's weights sum to 1.

    The lowest index wins a tie, NaN counts as -inf, and +inf logits share the whole weight. A row with nothing above
    -inf gets ids 0 to k-1 and zero weights.
    """
    if len(args) > 3 or "token_expert_indices" in kwargs or (len(args) == 3 and isinstance(args[2], Tensor)):
        _route_into(*args, **kwargs)
        return None
    return _route(*args, **kwargs)


def moe_topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
) -> None:
    """`topk_softmax` of `gating_output [T, E]` into three `[T, k]` buffers; `token_expert_indices[t, j] = j*T + t`."""
    Call("moe_topk_softmax").tensors(gating_output=gating_output)  # the op knows it by another name
    refuse_grad("moe_topk_softmax", topk_weights=topk_weights, gating_output=gating_output)
    _TOPK_SOFTMAX_OUT(topk_weights, topk_ids, token_expert_indices, gating_output, renormalize)


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    """List the slots of `topk_ids` by expert, each expert padded to whole blocks with the value S.

    Writes the list to `sorted_ids`, each block's expert to `expert_ids` and the padded length to
    `num_tokens_post_pad`. The buffers' tails get S and -1. Slots ascend within an expert, an empty expert gets no
    block, and an id outside [0, E) is skipped. `S + min(S, E) * (block_size - 1)` elements always suffice for
    `sorted_ids`, and that divided by `block_size` for `expert_ids`.
    """
    _ALIGN(topk_ids, num_experts, block_size, sorted_ids, expert_ids, num_tokens_post_pad)


def moe_gen_idx(expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Stable sort of the slots by expert. `expert_ids` is `[S]` or `[T, k]`; an id outside [0, E) is skipped.

    Returns:
        src_dst: int32 `[S]`, each slot's sorted row, or -1 for a skipped slot.
        dst_src: int32 `[S]`, the slot at each sorted row, or -1 for an unused row.
        expert_sizes: int32 `[E]`, the rows of each expert.
        cumsum: int64 `[E]`, the inclusive sum of `expert_sizes`.
    """
    return _GEN_IDX(expert_ids, num_experts)
