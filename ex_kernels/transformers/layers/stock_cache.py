"""A call from transformers' forward pass as a `Batch`. Its cache is left as the model's own layer would leave it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ex_kernels.transformers.cache_dtype import note_stock_cache
from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.layers import stock_states
from ex_kernels.transformers.layers.angles import angle_table
from ex_kernels.transformers.layers.batch import (
    Batch,
    KeysAndValues,
    Latents,
    Pages,
    Recurrence,
    Residual,
    Slots,
    States,
)
from ex_kernels.transformers.layers.layer import Layer
from ex_kernels.transformers.masks import ODD_MASK, is_spans


class _Tokens(NamedTuple):
    """What the layers of one forward pass have in common."""

    key: tuple[Any, ...]
    numbers: Tensor  # 0 to B
    offsets: Tensor
    positions: Tensor
    angles: Tensor
    no_update: Tensor


def _tokens(hidden: Tensor, embeddings: Any, layer: Layer) -> _Tokens:
    """All layers get the same position embeddings, so those carry it."""
    carrier, last = (embeddings, embeddings) if isinstance(embeddings, Tensor) else embeddings
    key = (hidden.shape, layer.dtype, layer.device, id(last))
    made = getattr(carrier, "_ex_tokens", None)
    if made is None or made.key != key:
        (count, length, width), device = hidden.shape, layer.device
        if carrier.dim() != 3 or carrier.shape[1] != length or len(carrier) not in (1, count):
            raise Unsupported("its position embeddings are not a row of angles for each token")
        numbers = torch.arange(count + 1, dtype=torch.int32, device=device)
        positions = torch.arange(len(carrier) * length, device=device).repeat(count // len(carrier))
        zeros = torch.zeros(width, dtype=layer.dtype, device=device).expand(count * length, width)
        angles = angle_table(embeddings, layer.family).to(device)
        made = vars(carrier)["_ex_tokens"] = _Tokens(key, numbers, numbers * length, positions, angles, zeros)
    return made


class _StockPast:
    """A dense `[B, heads, L, D]` cache is one page for each sequence."""

    def __init__(self, cache: Any, spans: Tensor | None, tokens: _Tokens, layer: Layer, sizes: tuple[int, int]) -> None:
        self.cache, self.spans, self.tokens, self.memory = cache, spans, tokens, layer.memory
        self.count, self.length = sizes

    def _pages(self, keys: Tensor, values: Tensor | None) -> Pages:
        numbers, offsets, longest = self.tokens.numbers, self.tokens.offsets, keys.shape[-2]
        if self.spans is None:
            return Pages(keys, values, numbers[:-1, None], offsets[1:2].expand(self.count), offsets, longest)
        pages, starts, ends = self.spans[:, :, 0, 0].unbind()
        return Pages(
            keys, values, pages[:, None], ends, numbers * ends[:1] if self.length > 1 else None, longest, starts
        )

    def append(self, layer: int, key: Tensor, value: Tensor, prepare: Callable[[Slots | None], None]) -> Pages:
        prepare(None)
        key, value = (rows.unflatten(0, (self.count, self.length)).transpose(1, 2) for rows in (key, value))
        if self.cache is not None:
            if isinstance(self.memory, KeysAndValues) and self.memory.scales:
                note_stock_cache()
            key, value = self.cache.update(key, value, layer)
        return self._pages(key, value)

    def append_latents(self, layer: int, rows: Tensor) -> Pages:
        assert isinstance(self.memory, Latents)
        return self._pages(stock_states.append_latents(self.cache, layer, rows, self.count, self.memory), None)

    def states(self, layer: int, memory: Recurrence) -> AbstractContextManager[States]:
        return stock_states.states(self.cache, layer, memory, self.count, self.tokens.no_update)


def _check_spans(mask: Any, cache: Any, layer: Layer, count: int, length: int) -> None:
    window = layer.memory.window if isinstance(layer.memory, KeysAndValues) else 0
    if mask is not None:
        if not is_spans(mask) or mask.shape[1::2] != (count, window + 1) or mask.device != layer.device:
            raise Unsupported(ODD_MASK)
    elif 0 < window < length or (cache is not None and cache.get_seq_length(layer.index) > 0):
        raise Unsupported("it is given no mask, though it has a past or a window")


def _padding(mask: Any, count: int, length: int) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.shape != (count, length):
        raise Unsupported(ODD_MASK)
    return (mask == 0).flatten()


def read_call(layer: Layer, hidden: Tensor, embeddings: Any, mask: Any, cache: Any) -> tuple[Residual, Batch]:
    """`hidden` is `[B, S, H]`. Raises `Unsupported` for a call that `layer` cannot serve, and changes no cache."""
    count, length, _ = hidden.shape
    tokens, padding = _tokens(hidden, embeddings, layer), None
    if isinstance(layer.memory, Recurrence):
        stock_states.check_states(cache, layer.index, layer.memory, count, tokens.no_update)
        padding, mask = _padding(mask, count, length), None
    else:
        _check_spans(mask, cache, layer, count, length)
    rows, past = hidden.flatten(0, 1), _StockPast(cache, mask, tokens, layer, (count, length))
    residual = Residual(rows) if rows.dtype == layer.dtype else Residual(tokens.no_update, rows)
    angles = {layer.mixer.rotary or "": tokens.angles}
    return residual, Batch(tokens.offsets, length, tokens.positions, angles, past, padding)
