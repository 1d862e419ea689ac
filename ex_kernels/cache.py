"""Writes to a paged KV cache."""

from __future__ import annotations

from torch import Tensor

from ex_kernels._checks import FLOATS, INDICES, Call
from ex_kernels._registry import define
from ex_kernels.torch_tier import norm as torch_tier

MAX_TOKEN_COLUMNS = 2**21  # elements in all heads of one token


def _check_one(
    call: Call, rows: Tensor, cache: Tensor, slot_mapping: Tensor, rows_name: str = "rows", cache_name: str = "cache"
) -> None:
    call.dtype(rows_name, rows, *FLOATS)
    tokens, heads, head_size = call.shape(rows_name, rows, "T", "Hkv", "D")
    call.limit(rows_name, tokens, "tokens")
    call.limit(rows_name, heads * head_size, "columns", MAX_TOKEN_COLUMNS)
    call.dtype(cache_name, cache, rows.dtype)
    call.shape(cache_name, cache, "blocks", heads, "block_size", head_size)
    call.dtype("slot_mapping", slot_mapping, *INDICES)
    call.shape("slot_mapping", slot_mapping, tokens)


def _check_both(
    call: Call, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    _check_one(call, key, key_cache, slot_mapping, "key", "key_cache")
    for name, tensor, like in (("value", value, key), ("value_cache", value_cache, key_cache)):
        call.dtype(name, tensor, key.dtype)
        call.shape(name, tensor, *like.shape)


def _in_steps(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor) -> None:
    _write_cache.overload(key, key_cache, slot_mapping)
    _write_cache.overload(value, value_cache, slot_mapping)


_write_cache = define(
    "write_cache(Tensor rows, Tensor(a!) cache, Tensor slot_mapping) -> ()", _check_one, torch_tier.write_cache
)
_reshape_and_cache = define(
    "reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping) "
    "-> ()",
    _check_both,
    torch_tier.reshape_and_cache,
    in_steps=_in_steps,
)


def reshape_and_cache(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor) -> None:
    """Store each token's key and value in block `slot // block_size`, row `slot % block_size` of the caches.

    Args:
        key: `[T, Hkv, D]`.
        value: The same.
        key_cache: `[blocks, Hkv, block_size, D]` in the dtype of `key`, written. Any strides run without a copy.
        value_cache: The same.
        slot_mapping: `[T]`. A negative slot is skipped. A slot named twice gets a mix of its tokens.
    """
    _reshape_and_cache(key, value, key_cache, value_cache, slot_mapping)


def write_cache(rows: Tensor, cache: Tensor, slot_mapping: Tensor) -> None:
    """`reshape_and_cache` for one tensor: stores `rows [T, Hkv, D]` in `cache [blocks, Hkv, block_size, D]`."""
    _write_cache(rows, cache, slot_mapping)
