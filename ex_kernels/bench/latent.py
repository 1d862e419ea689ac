"""Cases for latent attention, at DeepSeek-V3's widths."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import ex_kernels
from ex_kernels.bench.case import Case, Peers, over
from ex_kernels.bench.inputs import Source, cold_sets

RANK, WIDTH, SCALE, BLOCK_SIZE = 512, 576, 192**-0.5, 64


class Latent(NamedTuple):
    out: Tensor
    query: Tensor
    cache: Tensor
    tables: Tensor
    lengths: Tensor
    max_length: int


def _ours(batch: Latent) -> Tensor:
    ex_kernels.latent_attention(*batch, SCALE)
    return batch.out


def latent_case(
    source: Source,
    heads: int,
    lengths: Sequence[int],
    dtype: torch.dtype,
    peers: Callable[[Sequence[Latent]], Peers],
    max_length: int = 0,
) -> Case:
    """`max_length` is the bound that the kernels are told."""
    max_length = max_length or max(lengths)
    size = 2 * (sum(lengths) * WIDTH + len(lengths) * heads * (WIDTH + RANK))
    blocks = [-(-length // BLOCK_SIZE) for length in lengths]
    owned = torch.randperm(sum(blocks), dtype=torch.int32, device=source.device).split(blocks)
    tables = pad_sequence([*owned, owned[0].new_zeros(-(-max_length // BLOCK_SIZE))], batch_first=True)[:-1]
    out, query = (source.normal(dtype, len(lengths), heads, width) for width in (RANK, WIDTH))
    caches = (source.normal(dtype, sum(blocks), BLOCK_SIZE, WIDTH) for _ in range(cold_sets(size)))
    counts = source.ints(lengths)
    sets = [Latent(out, query, cache, tables, counts, max_length) for cache in caches]
    return Case(size, 2 * sum(lengths) * heads * (WIDTH + RANK), over(sets, _ours), peers(sets))


def torch_peers(sets: Sequence[Latent]) -> Peers:
    """For sequences of one length. PyTorch has no paged attention, so it gets a dense copy of each cache for free."""

    def products(batch: Latent) -> Tensor:
        return (batch.query * SCALE @ batch.cache.mT).softmax(-1) @ batch.cache[..., :RANK]

    dense = [batch._replace(cache=batch.cache[batch.tables].flatten(1, 2)[:, : batch.max_length]) for batch in sets]
    return {"torch.bmm": over(dense, products)}
