"""Cases for causal attention, over a paged cache or over packed keys."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

import ex_kernels
from ex_kernels.bench.case import Case, Peers, over
from ex_kernels.bench.inputs import Source, capability, cold_sets

BLOCK_SIZE = 16


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class Attention(NamedTuple):
    """A batch whose sequences have at most `queries` queries. Without `tables`, the keys and values are packed."""

    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    tables: Tensor | None
    lengths: Tensor
    query_starts: Tensor
    key_starts: Tensor
    queries: int
    max_length: int

    @property
    def scale(self) -> float:
        return self.query.shape[-1] ** -0.5


AttentionPeers = Callable[[Sequence[Attention]], Peers]
DenseDecode = Callable[[Tensor, Tensor, Tensor], Tensor]  # of a query [B, Hq, D], and dense keys and values


def _ours(batch: Attention) -> Tensor:
    query, key, value, out, tables, lengths, query_starts, key_starts, queries, max_length = batch
    if tables is not None and queries == 1:
        ex_kernels.paged_attention(
            out, query, key, value, key.shape[1], batch.scale, tables, lengths, BLOCK_SIZE, max_length
        )
    else:
        ex_kernels.flash_attn_prefill(
            query, key, value, out, tables, query_starts, key_starts, queries, max_length, batch.scale, causal=True
        )
    return out


def scattered_tables(source: Source, blocks: Sequence[int], max_length: int, block_size: int = BLOCK_SIZE) -> Tensor:
    shuffled = torch.randperm(sum(blocks), dtype=torch.int32, device=source.device)
    tables = pad_sequence(list(shuffled.split(list(blocks))), batch_first=True)
    return functional.pad(tables, (0, -(-max_length // block_size) - max(blocks)))


def attention_case(
    source: Source,
    heads: Heads,
    lengths: Sequence[int],
    queries: int | Sequence[int],
    dtype: torch.dtype,
    peers: AttentionPeers,
    paged: bool,
    max_length: int = 0,
    cache_dtype: torch.dtype | None = None,
) -> Case:
    """The last `queries` tokens of each sequence attend. `max_length` is the bound that the kernels are told.

    With `cache_dtype` the peers get the same keys and values in `dtype`.
    """
    max_length, cache_dtype = max_length or max(lengths), cache_dtype or dtype
    counts = [queries] * len(lengths) if isinstance(queries, int) else queries
    rows = sum(counts)
    size = 2 * heads.size * (2 * rows * heads.query + cache_dtype.itemsize * sum(lengths) * heads.kv)
    visible_pairs = sum(
        count * length - count * (count - 1) // 2 for count, length in zip(counts, lengths, strict=True)
    )
    blocks = [-(-length // BLOCK_SIZE) for length in lengths]
    key_shape = (sum(blocks), heads.kv, BLOCK_SIZE, heads.size) if paged else (sum(lengths), heads.kv, heads.size)
    query_shape = (rows, heads.query, heads.size)
    out = source.normal(dtype, *query_shape)
    tables = scattered_tables(source, blocks, max_length) if paged else None
    indices = [source.ints(values) for values in (lengths, accumulate([0, *counts]), accumulate([0, *lengths]))]
    sets = []
    for _ in range(cold_sets(size)):
        query, key, value = (source.normal(dtype, *shape) for shape in (query_shape, key_shape, key_shape))
        key, value = key.to(cache_dtype), value.to(cache_dtype)
        sets.append(
            Attention(query, key, value, out, tables, indices[0], indices[1], indices[2], max(counts), max_length)
        )
    widened = [batch._replace(key=batch.key.to(dtype), value=batch.value.to(dtype)) for batch in sets]
    return Case(size, 4 * visible_pairs * heads.query * heads.size, over(sets, _ours), peers(widened))


def on_backend(backend: SDPBackend, call: Callable[..., Tensor], *inputs: object) -> Tensor:
    with sdpa_kernel(backend):
        return call(*inputs)


def dense_copy(cache: Tensor, tables: Tensor | None, length: int) -> Tensor:
    """`[B, Hkv, length, D]`. PyTorch has no paged attention, so it gets this for free."""
    return cache[tables].transpose(1, 2).flatten(2, 3)[:, :, :length]


def decode_forms(like: Tensor) -> dict[str, DenseDecode]:
    """The ways to decode with SDPA on this tensor's device. Which is fastest depends on the shape."""

    def folded(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """A KV head's query heads become its queries, so that every backend reads the cache once."""
        return functional.scaled_dot_product_attention(query.unflatten(1, (key.shape[1], -1)), key, value)

    def grouped(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(query.unsqueeze(2), key, value, enable_gqa=True)

    flash = partial(on_backend, SDPBackend.FLASH_ATTENTION, grouped)
    return {"folded": folded, "grouped": grouped, "flash": flash} if capability(like) >= (8, 0) else {"folded": folded}


def decode_peers(sets: Sequence[Attention]) -> Peers:
    """For sequences of one length."""
    dense_sets = [
        (batch.query, *(dense_copy(cache, batch.tables, batch.max_length) for cache in (batch.key, batch.value)))
        for batch in sets
    ]
    forms = decode_forms(sets[0].query)
    return {f"torch SDPA/{name}": [partial(form, *dense) for dense in dense_sets] for name, form in forms.items()}


def sdpa_prefill(batch: Attention) -> Tensor:
    """For packed sequences of one length."""
    packed = (batch.query, batch.key, batch.value)
    query, key, value = (tensor.unflatten(0, (-1, batch.queries)).transpose(1, 2) for tensor in packed)
    grouped = key.shape[1] != query.shape[1]
    out = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=grouped)
    return out.transpose(1, 2)


def prefill_peers(sets: Sequence[Attention]) -> Peers:
    """Before Ampere, PyTorch's fused kernel takes no grouped heads, so it gets the keys repeated for free."""

    def repeated(batch: Attention) -> Attention:
        group = batch.query.shape[1] // batch.key.shape[1]
        return batch._replace(key=batch.key.repeat_interleave(group, 1), value=batch.value.repeat_interleave(group, 1))

    return {"torch SDPA": over(sets if capability(sets[0].query) >= (8, 0) else map(repeated, sets), sdpa_prefill)}
