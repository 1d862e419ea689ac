"""Paged and latent decode, which share a kernel. Prefill stays with the torch tier's tiles."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ex_kernels._checks import MAX_SIZE
from ex_kernels.portable import serves
from ex_kernels.portable.layouts import dense_copy, warn_of_copy
from ex_kernels.portable.library import PortableCall
from ex_kernels.torch_tier.attention import NARROWEST_CAP, WIDEST_CAP, visible_keys
from ex_kernels.torch_tier.latent import checked_lengths

_LIMITS = "float32 and prefill"


def _readable(call: PortableCall, name: str, cache: Tensor) -> Tensor:
    """The cache, with dense rows that are aligned to 8 elements, which the kernel loads at once."""
    steps = [stride for size, stride in zip(cache.shape[:-1], cache.stride(), strict=False) if size > 1]
    aligned = not any(step % 8 for step in (*steps, cache.data_ptr() // cache.element_size()))
    if cache.numel() == 0 or (aligned and cache.stride(-1) == 1):
        return cache
    warn_of_copy(call, name, cache)
    return dense_copy(cache.view(torch.uint8)).view(cache.dtype) if cache.element_size() == 1 else dense_copy(cache)


@serves("paged_attention", "attention", _LIMITS)
def paged_attention(
    call: PortableCall,
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    window_left: int,
    softcap: float,
    sinks: Tensor | None,
    kv_starts: Tensor | None,
    k_scale: float,
    v_scale: float,
    lse: Tensor | None,
) -> Any:
    if query.dtype == torch.float32:
        return NotImplemented
    bound = min(max_seq_len, block_tables.shape[1] * block_size, MAX_SIZE)
    if call.checks_values(seq_lens):
        visible_keys(call, key_cache, block_tables, seq_lens, bound, window_left, kv_starts)
    keys, values = _readable(call, "key_cache", key_cache), _readable(call, "value_cache", value_cache)
    softcap = max(softcap, NARROWEST_CAP) if 0 < softcap < WIDEST_CAP else 0.0
    call.launch(
        "attend", out, query, keys, values, block_tables, seq_lens, bound, scale * k_scale, v_scale,
        min(window_left, MAX_SIZE), softcap, alibi_slopes, sinks, kv_starts, lse,
    )  # fmt: skip
    return None


@serves("latent_attention", "attention", _LIMITS)
def latent_attention(
    call: PortableCall,
    out: Tensor,
    query: Tensor,
    cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    scale: float,
) -> Any:
    if query.dtype == torch.float32:
        return NotImplemented
    bound = min(max_seq_len, block_tables.shape[1] * cache.shape[1], MAX_SIZE)
    if call.checks_values(seq_lens):
        checked_lengths(call, cache, block_tables, seq_lens, bound)
    keys = _readable(call, "cache", cache)[:, None]
    call.launch(
        "attend", out, query, keys, keys[..., : out.shape[2]], block_tables, seq_lens, bound, scale, 1.0,
        -1, 0.0, None, None, None, None,
    )  # fmt: skip
    return None
