"""Latents and the delta rule's states in a cache of transformers, which is left as its own layers would leave it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ex_kernels.transformers import _compat
from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.layers.batch import Latents, Recurrence, States


def append_latents(cache: Any, layer: int, rows: Tensor, batch_size: int, memory: Latents) -> Tensor:
    """Adds `rows [T, rank + rotary_size]`, and returns all that the cache holds, `[B, L, rank + rotary_size]`."""
    rows = rows.unflatten(0, (batch_size, -1))
    if cache is None:
        return rows
    latents, turned = rows[:, None].tensor_split([memory.rank], 3)
    return torch.cat(cache.update(latents, turned, layer), 3)[:, 0]


def _shapes(memory: Recurrence, batch_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    channels, width, *recurrent = memory
    return (batch_size, channels, width), (batch_size, *recurrent)


def check_states(cache: Any, layer: int, memory: Recurrence, batch_size: int, like: Tensor) -> None:
    """Raises Unsupported unless `states` can serve this call. It changes nothing."""
    if cache is None:
        return
    layers = getattr(cache, "layers", ())
    if layer >= len(layers) or type(layers[layer]) is not _compat.LinearAttentionLayer:
        raise Unsupported("its cache has no plain layer for the delta rule's states")
    held = layers[layer]
    if held.record_past:
        raise Unsupported("its cache records past states, to roll them back")
    tensors, dtypes = (held.conv_states[0], held.recurrent_states[0]), (like.dtype, torch.float32)
    for state, shape, dtype in zip(tensors, _shapes(memory, batch_size), dtypes, strict=True):
        if state is not None and (state.shape, state.dtype, state.device) != (shape, dtype, like.device):
            raise Unsupported("its cache holds states of another shape, dtype or device")
        if state is not None and state.requires_grad:
            raise Unsupported("its cache holds states that need gradients")


@contextmanager
def states(cache: Any, layer: int, memory: Recurrence, batch_size: int, like: Tensor) -> Iterator[States]:
    """The cache's own tensors, for a call that `check_states` passed.

    `like` has the model's dtype, the layer's device, and a row for each new token.
    """
    conv_shape, recurrent_shape = _shapes(memory, batch_size)
    ids = torch.arange(batch_size, device=like.device)
    if cache is None:
        yield States(like.new_zeros(conv_shape), like.new_zeros(recurrent_shape, dtype=torch.float32), ids)
        return
    held = cache.layers[layer]
    if held.conv_states[0] is None:
        held.lazy_initialization(conv_states=like.new_empty(conv_shape))
    if held.recurrent_states[0] is None:
        held.lazy_initialization(recurrent_states=like.new_empty(recurrent_shape, dtype=torch.float32))
    conv, recurrent = held.conv_states[0], held.recurrent_states[0]
    if not held.has_previous_state[0]:
        conv.zero_()
        recurrent.zero_()
    yield States(conv, recurrent, ids)
    held.has_previous_state[0] = True
    if hasattr(held, "cumulative_length_linear"):  # in later releases, the cache's length may be read from here
        held.cumulative_length_linear.add_(like.shape[:-1].numel() // batch_size)
