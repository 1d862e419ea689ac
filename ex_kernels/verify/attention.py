"""Decode and prefill over one ragged batch, whose longest sequence spans many tiles."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

import ex_kernels
from ex_kernels.verify.common import Inputs, exact

HEADS, KV_HEADS, BLOCK_SIZE, PAGES = 8, 2, 16, 70
KEY_COUNTS = (1100, 37, 150)
# The sizes of keys and values, and whether the cache has 8 bits.
KINDS = ((64, 64, False), (128, 128, False), (192, 128, False), (256, 256, False), (512, 512, False), (128, 128, True))
CACHE_SCALE = 0.013


def _causal(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """One sequence's answer. Each argument is [tokens, heads, D]."""
    key, value = (exact(t).repeat_interleave(HEADS // KV_HEADS, dim=1) for t in (key, value))
    scores = torch.einsum("qhd,khd->hqk", exact(query), key) * query.shape[2] ** -0.5
    future = torch.ones(len(query), len(key), dtype=torch.bool).triu(len(key) - len(query) + 1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), value)


def _check(inputs: Inputs, query_counts: tuple[int, ...]) -> Iterator[tuple[Tensor, Tensor]]:
    blocks = len(KEY_COUNTS) * PAGES
    tables = inputs.ints(torch.randperm(blocks, generator=inputs.generator).view(-1, PAGES))
    cu_q, cu_k = (inputs.ints([0, *accumulate(counts)]) for counts in (query_counts, KEY_COUNTS))
    for head_size, value_size, is_8_bit in KINDS:
        scale = head_size**-0.5
        query = inputs.normal(sum(query_counts), HEADS, head_size)
        caches = [inputs.normal(blocks, KV_HEADS, BLOCK_SIZE, size) for size in (head_size, value_size)]
        unit, stored = (CACHE_SCALE, torch.float8_e4m3fn) if is_8_bit else (1.0, inputs.dtype)
        caches = [(cache / unit).clamp(-448, 448).to(stored).to(inputs.dtype) for cache in caches]
        keys, values = (
            [
                cache[table].transpose(1, 2).flatten(0, 1)[:count]
                for table, count in zip(tables, KEY_COUNTS, strict=True)
            ]
            for cache in caches
        )
        answer = torch.cat(list(map(_causal, (exact(query) * unit).split(query_counts), keys, values))) * unit
        caches = [cache.to(stored) for cache in caches]
        out = query.new_full(answer.shape, torch.nan)
        if max(query_counts) == 1:
            ex_kernels.paged_attention(
                out, query, caches[0], caches[1], KV_HEADS, scale, tables, cu_k.diff(), BLOCK_SIZE, max(KEY_COUNTS),
                k_scale=unit, v_scale=unit,
            )  # fmt: skip
            yield out, answer
            continue
        for key, value, pages in ((torch.cat(keys), torch.cat(values), None), (caches[0], caches[1], tables)):
            out = query.new_full(answer.shape, torch.nan)
            ex_kernels.flash_attn_prefill(
                query, key.to(stored), value.to(stored), out, pages, cu_q, cu_k, max(query_counts), max(KEY_COUNTS),
                scale, True, k_scale=unit, v_scale=unit,
            )  # fmt: skip
            yield out, answer


def _merge(inputs: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
    """One query over two runs of keys, each with the log-sum-exp that its attention gave."""
    query, keys, values = inputs.normal(1, HEADS, 128), *inputs.normal(2, 100, KV_HEADS, 128)
    outs, sums = inputs.normal(3, 1, HEADS, 128), inputs.normal(2, 1, HEADS, dtype=torch.float32)
    for part, span in enumerate(((0, 30), (30, 100))):
        offsets = inputs.ints([0, 1]), inputs.ints(span)
        ex_kernels.flash_attn_prefill(
            query, keys, values, outs[part], None, *offsets, 1, 100, 128**-0.5, True, lse=sums[part]
        )
    ex_kernels.merge_attention(outs[2], outs[0], sums[0], outs[1], sums[1])
    yield outs[2], _causal(query, keys, values)


CHECKS = {
    "merge_attention": _merge,
    "paged_attention": partial(_check, query_counts=(1, 1, 1)),
    "flash_attn_prefill": partial(_check, query_counts=(20, 37, 150)),
}
