"""Attention over packed keys or a paged cache: one op for decode and one for prefill."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, INDICES, MAX_SIZE, Call
from ex_kernels._registry import define
from ex_kernels.cache import check_cache_scales, check_values_shape
from ex_kernels.torch_tier import attention as torch_tier

MAX_HEAD_SIZE = 512


def _at_least(call: Call, name: str, value: int, low: int) -> None:
    if isinstance(value, int) and value < low:
        call.refuse(name, f"value {value}", f"{low} or more")


def _check_query(call: Call, query: Tensor, rows: str) -> None:
    count, heads, head_size = call.shape("query", query, rows, "Hq", "D")
    call.dtype("query", query, *FLOATS)
    if isinstance(head_size, int) and (head_size % 8 or not 8 <= head_size <= MAX_HEAD_SIZE):
        call.refuse("query", f"head size {head_size}", f"a multiple of 8 up to {MAX_HEAD_SIZE}")
    call.between("query", count * heads, 0, MAX_SIZE, "row count")


def _check_results(call: Call, query: Tensor, value: Tensor, out: Tensor, lse: Tensor | None) -> None:
    call.shape("out", out, *query.shape[:2], value.shape[-1])
    call.dtype("out", out, query.dtype)
    if lse is not None:
        call.shape("lse", lse, *query.shape[:2])
        call.dtype("lse", lse, torch.float32)


def _check_keys(call: Call, query: Tensor, sizes: tuple[int | str, ...], **keys_and_values: Tensor) -> None:
    (key_name, key), (value_name, value) = keys_and_values.items()
    call.shape(key_name, key, *sizes)
    call.dtype(key_name, key, query.dtype, torch.float8_e4m3fn)
    check_values_shape(call, value_name, value, key, 8)
    call.dtype(value_name, value, key.dtype)


def _check_units(call: Call, sequences: int, kv_heads: int) -> None:
    call.limit("query", sequences * kv_heads, "KV heads over all its sequences", 2**30)


def _check_indices(call: Call, name: str, tensor: Tensor, *sizes: int | str) -> None:
    call.shape(name, tensor, *sizes)
    call.dtype(name, tensor, *INDICES)


def _check_scoring(call: Call, heads: int, scale: float, softcap: float, **per_head: Tensor | None) -> None:
    call.float32("scale", scale)
    if not 0 <= softcap < math.inf:
        call.refuse("softcap", f"value {softcap:g}", "a finite value, 0 or more")
    for name, tensor in per_head.items():
        if tensor is not None:
            call.shape(name, tensor, heads)
            call.dtype(name, tensor, *FLOATS)


def _check_decode(
    call: Call,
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
) -> None:
    _check_query(call, query, "B")
    batch, heads, head_size = query.shape
    if num_kv_heads < 1 or heads % num_kv_heads:
        call.refuse("num_kv_heads", f"value {num_kv_heads}", f"a divisor of the {heads} query heads")
    _check_units(call, batch, num_kv_heads)
    call.between("block_size", block_size, 1, MAX_SIZE)
    sizes = ("blocks", num_kv_heads, block_size, head_size)
    _check_keys(call, query, sizes, key_cache=key_cache, value_cache=value_cache)
    _check_results(call, query, value_cache, out, lse)
    _check_indices(call, "block_tables", block_tables, batch, "pages")
    _check_indices(call, "seq_lens", seq_lens, batch)
    _at_least(call, "max_seq_len", max_seq_len, 0)
    _at_least(call, "window_left", window_left, -1)
    check_cache_scales(call, key_cache, k_scale=k_scale, v_scale=v_scale)
    _check_scoring(call, heads, scale, softcap, alibi_slopes=alibi_slopes, sinks=sinks)
    if kv_starts is not None:
        _check_indices(call, "kv_starts", kv_starts, batch)


def _check_prefill(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    block_tables: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    causal: bool,
    window_left: int,
    window_right: int,
    alibi_slopes: Tensor | None,
    softcap: float,
    sinks: Tensor | None,
    kv_starts: Tensor | None,
    k_scale: float,
    v_scale: float,
    lse: Tensor | None,
) -> None:
    _check_query(call, query, "total_q")
    _, heads, head_size = query.shape
    if cu_seqlens_q.dim() != 1 or cu_seqlens_q.shape[0] == 0:
        call.refuse_shape("cu_seqlens_q", cu_seqlens_q, "shape [B + 1]")
    call.dtype("cu_seqlens_q", cu_seqlens_q, *INDICES)
    batch = cu_seqlens_q.shape[0] - 1
    _check_indices(call, "cu_seqlens_k", cu_seqlens_k, batch + 1)
    if block_tables is not None and torch_tier.is_paged(key, block_tables):
        _check_keys(call, query, ("blocks", "Hkv", "block_size", head_size), key=key, value=value)
        call.between("key", key.shape[2], 1, MAX_SIZE, "block size")
        _check_indices(call, "block_tables", block_tables, batch, "pages")
    else:
        _check_keys(call, query, ("total_k", "Hkv", head_size), key=key, value=value)
        call.between("key", key.shape[0], 0, MAX_SIZE, "row count")
    _check_results(call, query, value, out, lse)
    if key.shape[1] < 1 or heads % key.shape[1]:
        call.refuse("key", f"head count {key.shape[1]}", f"a divisor of the {heads} query heads")
    _check_units(call, batch, key.shape[1])
    _at_least(call, "max_seqlen_q", max_seqlen_q, 0)
    _at_least(call, "max_seqlen_k", max_seqlen_k, 0)
    _at_least(call, "window_left", window_left, -1)
    _at_least(call, "window_right", window_right, -1)
    check_cache_scales(call, key, k_scale=k_scale, v_scale=v_scale)
    _check_scoring(call, heads, scale, softcap, alibi_slopes=alibi_slopes, sinks=sinks)
    if kv_starts is not None:
        _check_indices(call, "kv_starts", kv_starts, batch)


_paged_attention = define(
    "paged_attention(Tensor(a!) out, Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, "
    "float scale, Tensor block_tables, Tensor seq_lens, SymInt block_size, SymInt max_seq_len, "
    "Tensor? alibi_slopes=None, *, int window_left=-1, float softcap=0.0, Tensor? sinks=None, "
    "Tensor? kv_starts=None, float k_scale=1.0, float v_scale=1.0, Tensor(b!)? lse=None) -> ()",
    _check_decode,
    torch_tier.paged_attention,
)
_flash_attn_prefill = define(
    "flash_attn_prefill(Tensor query, Tensor key, Tensor value, Tensor(a!) out, Tensor? block_tables, "
    "Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, float scale, bool causal, "
    "int window_left=-1, int window_right=-1, *, Tensor? alibi_slopes=None, float softcap=0.0, Tensor? sinks=None, "
    "Tensor? kv_starts=None, float k_scale=1.0, float v_scale=1.0, Tensor(b!)? lse=None) -> ()",
    _check_prefill,
    torch_tier.flash_attn_prefill,
)


def paged_attention(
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
    alibi_slopes: Tensor | None = None,
    *,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    kv_starts: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    lse: Tensor | None = None,
) -> None:
    """Decode: attend from each sequence's last token to its cached keys, which include that token's own.

    Args:
        out: `[B, Hq, Dv]`, written. A sequence that sees no key gets zeros.
        query: `[B, Hq, D]`. D is a multiple of 8 up to 512.
        key_cache: `[blocks, Hkv, block_size, D]`, in the dtype of `query` or in float8_e4m3fn, addressed by stride.
            Slots that are not seen may hold anything.
        value_cache: The same, with rows of Dv: a multiple of 8 up to D.
        num_kv_heads: Hkv. Query head h reads KV head `h // (Hq / Hkv)`.
        scale: The factor of `q . k`, as a rule `D ** -0.5`.
        block_tables: `[B, pages]`. Key j of sequence b is in block `block_tables[b, j // block_size]`.
        seq_lens: `[B]`, the number of keys of each sequence.
        block_size: Keys in a block.
        max_seq_len: An upper bound on `seq_lens`; it may be loose.
        alibi_slopes: `[Hq]`. Each score loses its head's slope times the key's distance.
        window_left: See only this many keys before the last one, and the last one; -1 sees all.
        softcap: If not 0, a scaled score s becomes `softcap * tanh(s / softcap)`, before ALiBi.
        sinks: `[Hq]`, one more logit in each head's softmax, with no value.
        kv_starts: `[B]`. Keys before this index are hidden (left padding).
        k_scale: An 8-bit cache holds the keys divided by this. Other caches take only 1.
        v_scale: The same for values.
        lse: `[B, Hq]` in float32, written if given: the log of each row's sum of `exp(score)`, for `merge_attention`.
    """
    _paged_attention(
        out, query, key_cache, value_cache, num_kv_heads, scale, block_tables, seq_lens, block_size, max_seq_len,
        alibi_slopes, window_left=window_left, softcap=softcap, sinks=sinks, kv_starts=kv_starts,
        k_scale=k_scale, v_scale=v_scale, lse=lse,
    )  # fmt: skip


def flash_attn_prefill(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    block_tables: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    causal: bool,
    window_left: int = -1,
    window_right: int = -1,
    *,
    alibi_slopes: Tensor | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    kv_starts: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    lse: Tensor | None = None,
) -> None:
    """Prefill: attention for a ragged batch of sequences with any number of queries each.

    Masks align bottom-right: with `o = len_k - len_q`, query i sees keys `i + o - window_left` to
    `i + o + window_right`, both included. `scale` and the keyword arguments are as in `paged_attention`.

    Args:
        query: `[total_q, Hq, D]`. D is a multiple of 8 up to 512.
        key: Packed, `[total_k, Hkv, D]`; or with `block_tables` the cache, `[blocks, Hkv, block_size, D]`.
        value: The same, with rows of Dv: a multiple of 8 up to D.
        out: `[total_q, Hq, Dv]`, written. A row that sees no key is zero; a row of no sequence is left alone.
        block_tables: `[B, pages]`, or None or empty for packed keys.
        cu_seqlens_q: `[B + 1]`. Sequence b has the queries from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`.
        cu_seqlens_k: `[B + 1]`, the same for packed keys. With a cache, its differences are the context lengths.
        max_seqlen_q: An upper bound on a sequence's queries; it may be loose.
        max_seqlen_k: The same for its keys.
        causal: Sets `window_right` to 0.
        window_left: -1 is unbounded.
        window_right: -1 is unbounded.
    """
    _flash_attn_prefill(
        query, key, value, out, block_tables, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, causal,
        window_left, window_right, alibi_slopes=alibi_slopes, softcap=softcap, sinks=sinks, kv_starts=kv_starts,
        k_scale=k_scale, v_scale=v_scale, lse=lse,
    )  # fmt: skip
