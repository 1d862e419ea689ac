"""Copies a cache of transformers into our pages before a call, and the new tokens back into it afterwards."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, StaticCache, StaticLayer, StaticSlidingWindowLayer

from ex_kernels.transformers import _compat
from ex_kernels.transformers.cache_dtype import note_stock_cache
from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.generation import pages
from ex_kernels.transformers.generation.pages import PagedCache, PageTable, window_of
from ex_kernels.transformers.generation.transfers import upload
from ex_kernels.transformers.layers import stock_states
from ex_kernels.transformers.layers.batch import KeysAndValues, Latents, Recurrence
from ex_kernels.transformers.layers.decoder import Decoder

_WRITE_CACHE = torch.ops.ex.write_cache.default
_LAYERS = (DynamicLayer, _compat.DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer)


def _tokens_like(count: int, tokens: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What `stock_states` reads of a layer's input."""
    return torch.empty(count, tokens, 0, dtype=dtype, device=device)


def _check_layer(held: Any, layer: Any, dtype: torch.dtype, count: int, length: int) -> None:
    if type(held) not in _LAYERS or getattr(held, "record_past", False):
        raise Unsupported(f"its cache has a {type(held).__name__} that we cannot fill")
    memory: KeysAndValues | Latents = layer.memory
    window = window_of(memory)
    if held.is_sliding and (held.max_cache_len > window if held.is_compileable else held.sliding_window != window):
        raise Unsupported("its cache's sliding windows are not the model's")
    if not held.is_initialized or held.keys.dim() != 4:
        if length:
            raise Unsupported("its cache's layers differ in length")
        return
    heads, *sizes = (1, *memory) if isinstance(memory, Latents) else memory[:3]
    for tensor, size in zip((held.keys, held.values), sizes, strict=True):
        fits = tensor.shape[:2] == (count, heads) and tensor.shape[3] == size
        if not fits or (tensor.dtype, tensor.device) != (dtype, layer.device):
            raise Unsupported("its cache holds keys of another shape, dtype or device")
    if not held.is_compileable and held.get_seq_length() != length:  # a static layer counts on the GPU
        raise Unsupported("its cache's layers differ in length")


def cached_length(cache: Any, decoder: Decoder, count: int) -> int:
    """The columns that it holds. Raises Unsupported unless we can both read and extend it."""
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        raise Unsupported(f"its {type(cache).__name__} is not a plain DynamicCache or StaticCache")
    length = int(cache.get_seq_length())
    for layer in decoder.layers:
        if isinstance(layer.memory, Recurrence):
            like = _tokens_like(count, 0, decoder.dtype, layer.device)
            stock_states.check_states(cache, layer.index, layer.memory, count, like)
        elif layer.index < len(cache.layers):
            _check_layer(cache.layers[layer.index], layer, decoder.dtype, count, length)
        elif length or cache.layer_class_to_replicate is not DynamicLayer:
            raise Unsupported("its cache has fewer layers than the model")
    return length


def _attention_layers(cache: Any, paged: PagedCache) -> list[tuple[Any, int]]:
    """Each with the model's window. A cache that was made without a config has no layers until it is filled."""
    return [
        (cache.layers[index] if index < len(cache.layers) else DynamicLayer(), window_of(site.memory))
        for index, site in paged.sites.items()
        if index not in paged.recurrent
    ]


def whole_windows(cache: Any, paged: PagedCache) -> set[int]:
    """The windows of the layers for which this cache keeps every token."""
    return {window for held, window in _attention_layers(cache, paged) if not held.is_sliding}


def capacity(cache: Any, paged: PagedCache) -> int | None:
    """The columns that a static cache has room for."""
    layers = [(held, window) for held, window in _attention_layers(cache, paged) if held.is_compileable]
    sizes = (held.max_cache_len for held, window in layers if not held.is_sliding or held.max_cache_len < window)
    return min(sizes, default=None)


def _keys_and_values(paged: PagedCache, index: int) -> Sequence[Tensor]:
    """transformers holds a latent as a key, and its rotary part as a value."""
    memory, tensors = paged.sites[index].memory, paged.tensors[index]
    return tensors[0][:, None].tensor_split([memory.rank], 3) if isinstance(memory, Latents) else tensors


def _scales(memory: KeysAndValues | Latents) -> tuple[float, float]:
    return (memory.scales if isinstance(memory, KeysAndValues) else None) or (1.0, 1.0)


def _gather(pool: Tensor, page: Tensor, row: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    if pool.dtype == dtype:
        return pool[page, :, row]
    note_stock_cache()
    return pool.view(torch.uint8)[page, :, row].view(pool.dtype).float().mul_(scale).to(dtype)


def _slots(table: PageTable, padding: Sequence[int], first: int, end: int, device: torch.device) -> Tensor:
    """Those of columns `first` to `end - 1`, `[B, n]`. Padding has -1."""
    positions = torch.arange(first, end, device="cpu") - torch.tensor(padding, device="cpu")[:, None]
    sequences = torch.arange(len(padding), device="cpu")[:, None]
    slots = pages.find_slots(table.entries(pages.count_pages(end)), sequences, positions.clamp_min(0))
    return upload(slots.masked_fill_(positions < 0, -1), device)


def read_cache(cache: Any, paged: PagedCache, padding: Sequence[int], columns: int) -> None:
    lengths, count = [max(columns - skipped, 0) for skipped in padding], len(padding)
    paged.reserve(lengths, lengths)
    slots_of = functools.cache(lambda table, first, device: _slots(table, padding, first, columns, device).flatten())
    for index, (device, memory) in paged.sites.items():
        if isinstance(memory, Recurrence):
            like = _tokens_like(count, 0, paged.dtype, device)
            with stock_states.states(cache, index, memory, count, like) as states:
                for ours, theirs in zip(paged.tensors[index], states[:2], strict=True):
                    ours[:count] = theirs
            continue
        held, table = cache.layers[index], paged.tables[window_of(memory)]
        size = min(columns, held.keys.shape[2])  # a sliding layer has the last ones
        wanted = min(size, table.window or size)
        pools = _keys_and_values(paged, index)
        for ours, theirs, scale in zip(pools, (held.keys, held.values), _scales(memory), strict=True):
            rows = theirs[:, :, size - wanted : size].transpose(1, 2).flatten(0, 1)
            _WRITE_CACHE(rows, ours, slots_of(table, columns - wanted, device), scale)


def extend_cache(cache: Any, paged: PagedCache, padding: Sequence[int], first: int, end: int) -> None:
    """Adds columns `first` to `end - 1`. Padding gets zeros."""
    count = len(padding)

    @functools.cache
    def places(table: PageTable, start: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        slots = _slots(table, padding, start, end, device)
        real = slots.clamp_min(0)
        return real // pages.PAGE_SIZE, real % pages.PAGE_SIZE, (slots < 0)[:, :, None, None]

    for index, (device, memory) in paged.sites.items():
        if isinstance(memory, Recurrence):
            like = _tokens_like(count, end - first, paged.dtype, device)
            with stock_states.states(cache, index, memory, count, like) as states:
                for ours, theirs in zip(paged.tensors[index], states[:2], strict=True):
                    theirs.copy_(ours[:count])
            continue
        table, pools = paged.tables[window_of(memory)], _keys_and_values(paged, index)
        start = max(first, end - table.window) if table.window else first
        if start > first:  # the sliding layer only counts these
            shapes = [(count, pool.shape[1], start - first, pool.shape[3]) for pool in pools]
            cache.update(*(pools[0].new_zeros((), dtype=paged.dtype).expand(shape) for shape in shapes), index)
        page, row, is_padding = places(table, start, device)
        parts = (
            _gather(pool, page, row, scale, paged.dtype) for pool, scale in zip(pools, _scales(memory), strict=True)
        )
        cache.update(*(part.masked_fill_(is_padding, 0).transpose(1, 2) for part in parts), index)
