"""The expert layer in PyTorch's own ops, written to be as fast as they allow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ex_kernels.bench.case import Peers, over
from ex_kernels.bench.inputs import capability


class Batch(NamedTuple):
    hidden: Tensor
    logits: Tensor
    w13: Tensor
    w2: Tensor
    topk: int
    counts: list[int]  # each expert's tokens, read ahead of time so that a loop can be captured in a graph


class Token(NamedTuple):
    """The arguments of `moe_decode`."""

    hidden: Tensor
    w13: Tensor
    w2: Tensor
    ids: Tensor
    weights: Tensor


Experts = Callable[[Batch], Tensor]


def route(logits: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    best, ids = logits.topk(topk)
    return best.softmax(-1), ids


def _gated(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return functional.silu(gate) * up


def _expert(rows: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
    return functional.linear(_gated(functional.linear(rows, w13)), w2)


def _layer(batch: Batch, experts: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Route, sort, run `experts(sorted rows, sorted ids)`, and combine."""
    weights, ids = route(batch.logits, batch.topk)
    sorted_ids, slots = ids.flatten().sort()
    outputs = experts(batch.hidden[slots // batch.topk], sorted_ids)
    by_slot = torch.empty_like(outputs).index_copy_(0, slots, outputs)
    return (weights.to(outputs.dtype).unsqueeze(1) @ by_slot.view(*ids.shape, -1)).squeeze(1)


def expert_loop(batch: Batch) -> Tensor:
    def experts(rows: Tensor, _: Tensor) -> Tensor:
        groups = enumerate(rows.split(batch.counts))
        return torch.cat([_expert(group, batch.w13[e], batch.w2[e]) for e, group in groups if len(group)])

    return _layer(batch, experts)


def _grouped(batch: Batch) -> Tensor:
    def experts(rows: Tensor, sorted_ids: Tensor) -> Tensor:
        all_ids = torch.arange(len(batch.w2), device=rows.device)
        ends = torch.searchsorted(sorted_ids, all_ids, right=True, out_int32=True)
        return torch._grouped_mm(_gated(torch._grouped_mm(rows, batch.w13.mT, ends)), batch.w2.mT, ends)

    return _layer(batch, experts)


def _grouped_form(w2: Tensor) -> dict[str, Experts]:
    """PyTorch's grouped GEMM, where it is one kernel; elsewhere it is a loop that waits for the GPU."""
    experts, hidden, intermediate = w2.shape
    suits = w2.dtype == torch.bfloat16 and experts < 1024 and hidden % 8 == intermediate % 8 == 0
    return {"grouped_mm": _grouped} if suits and capability(w2)[0] in (9, 10) else {}


def layer_forms(w2: Tensor) -> dict[str, Experts]:
    return {"torch loop": expert_loop, **_grouped_form(w2)}


def grouped_peer(batches: Sequence[Batch]) -> Peers:
    return {name: over(batches, form) for name, form in _grouped_form(batches[0].w2).items()}


def layer_peers(batches: Sequence[Batch]) -> Peers:
    return {name: over(batches, form) for name, form in layer_forms(batches[0].w2).items()}


def route_peers(sets: Sequence[Tensor], topk: int) -> Peers:
    return {"torch": over(sets, lambda logits: route(logits, topk))}


def token_loop(token: Token, known_ids: list[int] | None) -> Tensor:
    outputs = [_expert(token.hidden, token.w13[e], token.w2[e]) for e in known_ids or token.ids.tolist()]
    return token.weights.to(token.hidden.dtype) @ torch.stack(outputs)


def token_gather(token: Token) -> Tensor:
    inner = _gated(token.w13[token.ids] @ token.hidden)
    return token.weights.to(inner.dtype) @ (token.w2[token.ids] @ inner.unsqueeze(2)).squeeze(2)
