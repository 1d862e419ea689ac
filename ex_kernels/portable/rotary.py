"""Rotary embedding."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ex_kernels.portable import serves
from ex_kernels.portable.library import PortableCall


def _rotate(
    call: PortableCall,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cache: Tensor,
    *options: int,
) -> None:
    """`positions` has a leading axis, for one or three kinds of them."""
    call.values_between("positions", positions, 0, len(cache) - 1)
    if cache.numel() == 0 or (query.numel() == 0 and (key is None or key.numel() == 0)):
        return
    outer, inner = (1, *positions.shape[1:])[-2:]

    def heads_of(tensor: Tensor) -> Tensor:
        return tensor.view(outer, inner, tensor.numel() // (outer * inner * head_size), head_size).transpose(1, 2)

    keys = None if key is None else heads_of(key)
    call.launch("rotate", positions.view(len(positions), outer, inner), heads_of(query), keys, cache, *options)


@serves("rotary_embedding", "rotary")
def rotary_embedding(
    call: PortableCall,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cache: Tensor,
    is_neox: bool,
) -> None:
    _rotate(call, positions[None], query, key, head_size, cache, is_neox, 0, 0, 0, False)


@serves("multimodal_rotary_embedding", "rotary")
def multimodal_rotary_embedding(call: PortableCall, *arguments: Any) -> None:
    _rotate(call, *arguments)
