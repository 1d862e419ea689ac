"""Writes to a paged KV cache."""

from __future__ import annotations

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, INDICES, Call, bracketed, dtype_name
from ex_kernels._registry import define
from ex_kernels.torch_tier import norm as torch_tier

MAX_TOKEN_COLUMNS = 2**21  # elements in all heads of one token


def check_values_shape(call: Call, name: str, values: Tensor, keys: Tensor, multiple: int) -> None:
    """`values` has the shape of `keys`, or shorter rows that are a multiple of `multiple` long."""
    shape = list(keys.shape)
    if values.dim() == keys.dim() and 1 <= values.shape[-1] < shape[-1] and values.shape[-1] % multiple == 0:
        shape[-1] = values.shape[-1]
    if list(values.shape) != shape:
        call.refuse_shape(name, values, f"shape {bracketed(shape)}")


def check_cache_scales(call: Call, cache: Tensor, **scales: float) -> None:
    for name, scale in scales.items():
        call.float32(name, scale)
        if scale <= 0:
            call.refuse(name, f"value {scale:g}", "a positive value")
        if scale != 1 and cache.dtype != torch.float8_e4m3fn:
            call.refuse(name, f"value {scale:g}", f"1 for a {dtype_name(cache.dtype)} cache")


def _check_rows(call: Call, rows: Tensor, cache: Tensor, slot_mapping: Tensor, rows_name: str, cache_name: str) -> None:
    call.dtype(rows_name, rows, *FLOATS)
    tokens, heads, head_size = call.shape(rows_name, rows, "T", "Hkv", "D")
    call.limit(rows_name, tokens, "tokens")
    call.limit(rows_name, heads * head_size, "columns", MAX_TOKEN_COLUMNS)
    call.dtype(cache_name, cache, rows.dtype, torch.float8_e4m3fn)
    call.shape(cache_name, cache, "blocks", heads, "block_size", head_size)
    call.dtype("slot_mapping", slot_mapping, *INDICES)
    call.shape("slot_mapping", slot_mapping, tokens)


def _check_one(call: Call, rows: Tensor, cache: Tensor, slot_mapping: Tensor, scale: float) -> None:
    _check_rows(call, rows, cache, slot_mapping, "rows", "cache")
    check_cache_scales(call, cache, scale=scale)


def _check_both(
    call: Call,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: float,
    v_scale: float,
) -> None:
    _check_rows(call, key, key_cache, slot_mapping, "key", "key_cache")
    call.dtype("value", value, key.dtype)
    check_values_shape(call, "value", value, key, 1)
    call.dtype("value_cache", value_cache, key_cache.dtype)
    call.shape("value_cache", value_cache, *key_cache.shape[:3], value.shape[2])
    check_cache_scales(call, key_cache, k_scale=k_scale, v_scale=v_scale)


def _in_steps(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    _write_cache.overload(key, key_cache, slot_mapping, k_scale)
    _write_cache.overload(value, value_cache, slot_mapping, v_scale)


_write_cache = define(
    "write_cache(Tensor rows, Tensor(a!) cache, Tensor slot_mapping, float scale=1.0) -> ()",
    _check_one,
    torch_tier.write_cache,
)
_reshape_and_cache = define(
    "reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, "
    "float k_scale=1.0, float v_scale=1.0) -> ()",
    _check_both,
    torch_tier.reshape_and_cache,
    in_steps=_in_steps,
)


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Store each token's key and value in block `slot // block_size`, row `slot % block_size` of the caches.

    Args:
        key: `[T, Hkv, D]`.
        value: `[T, Hkv, Dv]`, where Dv is at most D.
        key_cache: `[blocks, Hkv, block_size, D]` in the dtype of `key` or in float8_e4m3fn, written. Any strides
            run without a copy.
        value_cache: The same, with Dv.
        slot_mapping: `[T]`. A negative slot is skipped. A slot named twice gets a mix of its tokens.
        k_scale: An 8-bit cache holds `key / k_scale`, saturated to 448. Other caches take only 1.
        v_scale: The same for values.
    """
    _reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, k_scale, v_scale)


def write_cache(rows: Tensor, cache: Tensor, slot_mapping: Tensor, scale: float = 1.0) -> None:
    """`reshape_and_cache` for one tensor: stores `rows [T, Hkv, D]` in `cache [blocks, Hkv, block_size, D]`."""
    _write_cache(rows, cache, slot_mapping, scale)
