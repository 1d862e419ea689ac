"""All that lies between an attention layer's projections and its attention, in one launch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, INDICES, Call
from ex_kernels._registry import define
from ex_kernels.cache import MAX_TOKEN_COLUMNS, check_cache_scales, check_values_shape
from ex_kernels.norm import check_norm_weight
from ex_kernels.rotary import check_cos_sin_cache
from ex_kernels.torch_tier import rotary_cache as torch_tier

MAX_HEAD_SIZE = 512  # one warp holds a head


def _check_heads(call: Call, query: Tensor, key: Tensor, value: Tensor) -> None:
    call.dtype("query", query, *FLOATS)
    tokens, query_heads, head_size = call.shape("query", query, "T", "Hq", "D")
    call.limit("query", tokens, "tokens")
    call.between("query", head_size, 1, MAX_HEAD_SIZE, "head size")
    call.limit("query", query_heads * head_size, "columns", MAX_TOKEN_COLUMNS)
    call.dtype("key", key, query.dtype)
    _, key_heads, _ = call.shape("key", key, tokens, "Hkv", head_size)
    call.limit("key", key_heads * head_size, "columns", MAX_TOKEN_COLUMNS)
    call.dtype("value", value, query.dtype)
    check_values_shape(call, "value", value, key, 1)


def _check(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor | None,
    is_neox: bool,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    weight_offset: float,
    key_cache: Tensor | None,
    value_cache: Tensor | None,
    slot_mapping: Tensor | None,
    k_scale: float,
    v_scale: float,
) -> None:
    _check_heads(call, query, key, value)
    tokens, heads, head_size = key.shape
    call.dtype("positions", positions, *INDICES)
    call.shape("positions", positions, tokens)
    if cos_sin_cache is not None:
        check_cos_sin_cache(call, cos_sin_cache, head_size)
        call.limit("cos_sin_cache", cos_sin_cache.shape[0], "rows")
    check_norm_weight(call, "query_weight", query_weight, head_size, eps)
    check_norm_weight(call, "key_weight", key_weight, head_size, eps)
    call.float32("weight_offset", weight_offset)
    if key_cache is not None and value_cache is not None and slot_mapping is not None:
        call.dtype("key_cache", key_cache, key.dtype, torch.float8_e4m3fn)
        blocks, _, block_size, _ = call.shape("key_cache", key_cache, "blocks", heads, "block_size", head_size)
        call.limit("key_cache", blocks * block_size, "slots")
        call.dtype("value_cache", value_cache, key_cache.dtype)
        call.shape("value_cache", value_cache, blocks, heads, block_size, value.shape[2])
        call.dtype("slot_mapping", slot_mapping, *INDICES)
        call.shape("slot_mapping", slot_mapping, tokens)
    elif key_cache is not None or value_cache is not None or slot_mapping is not None:
        missing = "key_cache" if key_cache is None else "value_cache" if value_cache is None else "slot_mapping"
        call.refuse_type(missing, None, "a tensor, as the caches and slot_mapping go together")
    check_cache_scales(call, key if key_cache is None else key_cache, k_scale=k_scale, v_scale=v_scale)


def _in_steps(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *angles: Any,
    key_cache: Tensor | None = None,
    value_cache: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    **norms: Any,
) -> None:
    def no_heads() -> Tensor:
        return key.new_empty(key.shape[0], 0, key.shape[2])

    _ROTARY_AND_CACHE.overload(query, no_heads(), no_heads(), *angles, **norms)
    _ROTARY_AND_CACHE.overload(no_heads(), key, torch.empty_like(value), *angles, **norms)
    if slot_mapping is not None:
        torch.ops.ex.write_cache(key, key_cache, slot_mapping, k_scale)
        torch.ops.ex.write_cache(value, value_cache, slot_mapping, v_scale)


_ROTARY_AND_CACHE = define(
    "rotary_and_cache(Tensor(a!) query, Tensor(b!) key, Tensor value, Tensor positions, Tensor? cos_sin_cache, "
    "bool is_neox=True, *, Tensor? query_weight=None, Tensor? key_weight=None, float eps=0.0, float weight_offset=0.0, "
    "Tensor(c!)? key_cache=None, Tensor(d!)? value_cache=None, Tensor? slot_mapping=None, float k_scale=1.0, "
    "float v_scale=1.0) -> ()",
    _check,
    torch_tier.rotary_and_cache,
    in_steps=_in_steps,
)


def rotary_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor | None,
    is_neox: bool = True,
    *,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: float = 0.0,
    weight_offset: float = 0.0,
    key_cache: Tensor | None = None,
    value_cache: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Normalise and rotate each head of `query` and `key` in place, rounded once, and cache the keys and values.

    Args:
        query: `[T, Hq, D]`, where D is at most 512.
        key: `[T, Hkv, D]`.
        value: `[T, Hkv, Dv]`, where Dv is at most D. It must not overlap `query` or `key`.
        positions: `[T]`, rows of `cos_sin_cache`.
        cos_sin_cache: `[positions, width]`, as in `rotary_embedding`, or None to turn nothing.
        is_neox: True pairs element i with `i + width / 2`; False pairs neighbours (GPT-J).
        query_weight: `[D]`. With it, each head is first RMS-normalised and multiplied by `weight + weight_offset`.
        key_weight: The same for the keys.
        eps: Added to a head's mean square.
        weight_offset: 1 for Gemma's norm.
        key_cache: As in `reshape_and_cache`, like the other four. It gets the keys as they are stored in `key`. Give
            both caches and `slot_mapping`, or none of them.
    """
    _ROTARY_AND_CACHE(
        query, key, value, positions, cos_sin_cache, is_neox, query_weight=query_weight, key_weight=key_weight, eps=eps,
        weight_offset=weight_offset, key_cache=key_cache, value_cache=value_cache, slot_mapping=slot_mapping,
        k_scale=k_scale, v_scale=v_scale,
    )  # fmt: skip
