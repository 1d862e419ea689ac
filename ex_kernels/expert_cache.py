"""A cache on the GPU for experts that lie in host memory."""

from __future__ import annotations

import torch
from torch import Tensor

from ex_kernels._checks import INDICES, Call
from ex_kernels._registry import define
from ex_kernels.routing import MAX_EXPERTS, check_expert_count, check_slots
from ex_kernels.torch_tier import expert_cache as torch_tier

MAX_PARTS = 32


def _check(
    call: Call,
    out: Tensor,
    cache: Tensor,
    table: Tensor,
    counts: Tensor,
    store: Tensor,
    part_sizes: Tensor,
    ids: Tensor,
) -> None:
    call.dtype("store", store, torch.uint8)
    experts, size = call.shape("store", store, "E", "B")
    check_expert_count(call, "store", experts)
    call.limit("store", size, "bytes an expert")
    if size % torch_tier.PART_MULTIPLE != 0:
        call.refuse_shape("store", store, "B to be a multiple of 16")
    call.dtype("out", out, torch.uint8)
    call.shape("out", out, experts * size)
    call.dtype("cache", cache, torch.uint8)
    lines, _ = call.shape("cache", cache, "C", size)
    call.limit("cache", lines, "lines", MAX_EXPERTS)
    call.dtype("table", table, *INDICES)
    call.shape("table", table, 2, lines)
    call.dtype("counts", counts, *INDICES)
    call.shape("counts", counts, 2)
    call.dtype("part_sizes", part_sizes, *INDICES)
    (parts,) = call.shape("part_sizes", part_sizes, "P")
    call.between("part_sizes", parts, 1, MAX_PARTS, "length")
    call.dtype("ids", ids, *INDICES)
    tokens, topk = call.shape("ids", ids, "T", "k")
    check_slots(call, "ids", tokens * topk)


_FETCH_EXPERTS = define(
    "fetch_experts(Tensor(a!) out, Tensor(b!) cache, Tensor(c!) table, Tensor(d!) counts, Tensor store, "
    "Tensor part_sizes, Tensor ids) -> ()",
    _check,
    torch_tier.fetch_experts,
)


def fetch_experts(
    out: Tensor, cache: Tensor, table: Tensor, counts: Tensor, store: Tensor, part_sizes: Tensor, ids: Tensor
) -> None:
    """Copy the experts that `ids` names to their places in `out`: from `cache` if it has them, and else from `store`.

    The misses, lowest id first, then replace the cache's least recently used experts, but none that this call names.

    Args:
        out: uint8 `[E * B]`. It has all experts' first parts, `[E, part_sizes[0]]`, then their second parts, and so on.
            The places of the experts that are not named stay as they are.
        cache: uint8 `[C, B]`. Each of its up to 4096 lines holds a row of `store`.
        table: `[2, C]`: each line's expert, or -1 for none, and the calls since its last use.
        counts: `[2]`. The hits and the misses are added to it. An expert counts once in a call.
        store: uint8 `[E, B]`, as from `map_host_memory`. A row has one expert's parts, end to end.
        part_sizes: `[P]`, up to 32 multiples of 16 whose sum is B.
        ids: `[T, k]`. One outside 0 to E - 1 names no expert.
    """
    _FETCH_EXPERTS(out, cache, table, counts, store, part_sizes, ids)
