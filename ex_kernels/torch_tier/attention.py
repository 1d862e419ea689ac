"""Attention as an online softmax over tiles of queries and keys, so that memory does not grow with the length."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from ex_kernels._checks import MAX_SIZE, Call

QUERY_TILE = 256
KEY_TILE = 1024
TILE_ELEMENTS = 2**24  # of gathered keys, in a decode batch
SHORT_CONTEXT = 64  # decode does not tell shorter ones apart
NARROWEST_CAP, WIDEST_CAP = 1e-20, 1e30  # as in the kernels: beyond them a cap makes every score 0, or changes none

# Gives the keys and values at these positions, each [B, Hkv, N, D]. Positions may pass the sequence's end.
Fetch = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class _Scoring:
    scale: float
    softcap: float
    slopes: Tensor | None
    sinks: Tensor | None
    value_scale: float


@dataclass(frozen=True)
class _Sight:
    """Each query stands at key position `own` and sees keys `first` to `end - 1`. All are [B, Q]."""

    own: Tensor
    first: Tensor
    end: Tensor


def is_paged(key: Tensor, block_tables: Tensor) -> bool:
    """An empty table means packed keys, unless it is the table of an empty batch over a cache."""
    return block_tables.numel() > 0 or key.dim() == 4


def _attend(
    query: Tensor, value: Tensor, fetch: Fetch, tiles: range, sight: _Sight, scoring: _Scoring
) -> tuple[Tensor, Tensor]:
    """Attention of `query [B, Q, Hq, D]` over the key tiles that start at `tiles`, and its log-sum-exp, in float32."""
    (batch, count, heads, _), kv_heads = query.shape, value.shape[1]
    rows = (batch, kv_heads, count, heads // kv_heads)
    query = query.float().unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)
    own, first, end = (t[:, None, :, None, None] for t in (sight.own, sight.first, sight.end))

    def by_head(values: Tensor) -> Tensor:
        return values.float().reshape(kv_heads, 1, -1, 1)

    peak, total = query.new_full((*rows, 1), -torch.inf), query.new_zeros((*rows, 1))
    if scoring.sinks is not None:
        peak, total = by_head(scoring.sinks).expand_as(peak), total + 1
    result = query.new_zeros((*rows, value.shape[-1]))
    for start in tiles:
        positions = torch.arange(start, start + tiles.step, device=query.device)
        keys, values = fetch(positions)
        scores = (query @ keys.float().mT).view(*rows, -1) * scoring.scale
        if 0 < scoring.softcap < WIDEST_CAP:
            scores = scoring.softcap * torch.tanh(scores / max(scoring.softcap, NARROWEST_CAP))
        if scoring.slopes is not None:
            scores = scores - by_head(scoring.slopes) * (own - positions).abs()
        hidden = (positions < first) | (positions >= end)
        scores = scores.masked_fill(hidden, -torch.inf)
        values = values.float().masked_fill(hidden.all(2).mT, 0)  # a weight of 0 would not cancel NaN

        previous, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
        shift = peak.masked_fill(peak == -torch.inf, 0)
        weights, decay = (scores - shift).exp(), (previous - shift).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        result = result * decay + (weights.flatten(2, 3) @ values).view_as(result)
    result = result / total.masked_fill(total == 0, 1) * scoring.value_scale
    return result.transpose(1, 2).flatten(2, 3), (peak + total.log()).transpose(1, 2).flatten(2, 4)


def _take(tensor: Tensor, *index: Tensor | slice) -> Tensor:
    """`tensor[index]`, which old releases of torch lack for 8-bit floats."""
    return tensor.view(torch.uint8)[index].view(tensor.dtype) if tensor.element_size() == 1 else tensor[index]


def _from_pages(
    key_cache: Tensor, value_cache: Tensor, tables: Tensor, origins: Tensor | int, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Each sequence's positions count from its key in `origins [B, 1]`."""
    blocks, _, block_size, _ = key_cache.shape
    positions = positions[None] + origins
    pages = (positions // block_size).clamp_max(tables.shape[1] - 1)
    block, row = tables.gather(1, pages).long().clamp(0, blocks - 1), positions % block_size
    keys, values = (_take(cache, block, slice(None), row).transpose(1, 2) for cache in (key_cache, value_cache))
    return keys, values


def _from_rows(key: Tensor, value: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    rows = positions.clamp_max(len(key) - 1)
    return _take(key, rows).transpose(0, 1)[None], _take(value, rows).transpose(0, 1)[None]


def _bounded(call: Call, name: str, values: Tensor, high: int, what: str = "value") -> Tensor:
    """`values` as int64 from 0 to `high`: one outside is refused where values are checked, and else clamped."""
    values = values.long()
    if call.checks_values(values):
        call.will_synchronize(name, values)
        for value in values[(values < 0) | (values > high)][:1].tolist():
            call.between(name, value, 0, high, what)
    return values.clamp(0, high)


def _first_keys(call: Call, own: Tensor, window_left: int, kv_starts: Tensor | None) -> Tensor:
    """The first key that each sequence's query at position `own` may see."""
    first = torch.zeros_like(own) if kv_starts is None else _bounded(call, "kv_starts", kv_starts, MAX_SIZE)
    return first if window_left < 0 else torch.maximum(first, own - min(window_left, MAX_SIZE))


def _check_pages(call: Call, cache: Tensor, tables: Tensor, first: Tensor, end: Tensor) -> None:
    """Only the entries that hold one of the keys `first` to `end - 1` need to name a block."""
    blocks, _, block_size, _ = cache.shape
    if call.checks_values(tables):
        starts = torch.arange(tables.shape[1], device=tables.device) * block_size
        used = torch.maximum(starts, first[:, None]) < torch.minimum(starts + block_size, end[:, None])
        call.values_between("block_tables", tables[used], 0, blocks - 1)


def visible_keys(
    call: Call, cache: Tensor, tables: Tensor, seq_lens: Tensor, bound: int, window_left: int, kv_starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The first key that each decode query sees, and the end of them. Bad values are refused where they are checked."""
    end = _bounded(call, "seq_lens", seq_lens, bound)
    first = _first_keys(call, end - 1, window_left, kv_starts)
    _check_pages(call, cache, tables, first, end)
    return first, end


def _similar_lengths(lengths: Tensor, bound: int) -> list[tuple[list[int] | slice, int]]:
    """Groups of sequences whose lengths are within a factor of two, each with its longest."""
    if lengths.is_cuda and torch.cuda.is_current_stream_capturing():
        return [(slice(None), bound)]  # a graph must serve any lengths
    known, groups = lengths.tolist(), defaultdict(list)
    for sequence, length in enumerate(known):
        groups[(max(length, SHORT_CONTEXT) - 1).bit_length()].append(sequence)
    return [(group, max(known[sequence] for sequence in group)) for group in groups.values()]


def paged_attention(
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
    bound = min(max_seq_len, block_tables.shape[1] * block_size, MAX_SIZE)
    first, end = visible_keys(call, key_cache, block_tables, seq_lens, bound, window_left, kv_starts)
    if out.numel() == 0:
        return
    seen, scoring = (end - first).clamp_min(0), _Scoring(scale * k_scale, softcap, alibi_slopes, sinks, v_scale)
    for group, longest in _similar_lengths(seen, bound if window_left < 0 else min(bound, window_left + 1)):
        ends = seen[group, None]
        tile = max(1, min(KEY_TILE, longest, TILE_ELEMENTS // (len(ends) * num_kv_heads * query.shape[2])))
        fetch = partial(_from_pages, key_cache, value_cache, block_tables[group], first[group, None])
        sight = _Sight(ends - 1, torch.zeros_like(ends), ends)
        tiles = range(0, longest if len(key_cache) else 0, tile)
        result, log_sums = _attend(query[group, None], value_cache, fetch, tiles, sight, scoring)
        out[group] = result[:, 0].to(out.dtype)
        if lse is not None:
            lse[group] = log_sums[:, 0]


def _spans(call: Call, name: str, offsets: Tensor, total: int, longest: int) -> tuple[Tensor, Tensor]:
    """Each sequence's first row and length, within `total` rows."""
    offsets = _bounded(call, name, offsets, total)
    return offsets[:-1], _bounded(call, name, offsets.diff(), min(longest, total), "length")


def flash_attn_prefill(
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
    call.will_synchronize("cu_seqlens_q", cu_seqlens_q)
    tables = block_tables if block_tables is not None and is_paged(key, block_tables) else None
    q_rows, q_lens = _spans(call, "cu_seqlens_q", cu_seqlens_q, len(query), max_seqlen_q)
    if tables is None:
        k_rows, k_lens = _spans(call, "cu_seqlens_k", cu_seqlens_k, len(key), max_seqlen_k)
    else:
        bound = min(max_seqlen_k, tables.shape[1] * key.shape[2], MAX_SIZE)
        k_lens = _bounded(call, "cu_seqlens_k", cu_seqlens_k.long().diff(), bound, "length")
        k_rows = torch.zeros_like(k_lens)
    first_keys = _first_keys(call, k_lens - q_lens, window_left, kv_starts)
    if tables is not None:
        _check_pages(call, key, tables, first_keys, k_lens * (q_lens > 0))
    if out.numel() == 0:
        return

    left, right = (MAX_SIZE if w < 0 else min(w, MAX_SIZE) for w in (window_left, 0 if causal else window_right))
    scoring = _Scoring(scale * k_scale, softcap, alibi_slopes, sinks, v_scale)
    sequences = torch.stack([q_rows, q_lens, k_rows, k_lens, first_keys], dim=1).tolist()
    for b, (q_row, q_len, k_row, k_len, first_key) in enumerate(sequences):
        if tables is None:
            fetch = partial(_from_rows, key[k_row:], value[k_row:])
        else:
            fetch = partial(_from_pages, key, value, tables[b : b + 1], 0)
        shift = k_len - q_len
        for low, high in pairwise([*range(0, q_len, QUERY_TILE), q_len]):
            own = torch.arange(low + shift, high + shift, device=query.device)[None]
            sight = _Sight(own, (own - left).clamp_min(first_key), (own + right + 1).clamp_max(k_len))
            first, end = max(first_key, low + shift - left), min(k_len, high + shift + right) if len(key) else 0
            tiles = range(first, end, max(1, min(KEY_TILE, end - first)))
            rows = slice(q_row + low, q_row + high)
            result, log_sums = _attend(query[None, rows], value, fetch, tiles, sight, scoring)
            out[rows] = result[0]
            if lse is not None:
                lse[rows] = log_sums[0]


def merge_attention(
    call: Call, out: Tensor, first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor, lse: Tensor | None
) -> None:
    lead = (first_lse - second_lse).masked_fill(first_lse == second_lse, 0)  # even if they are infinite
    parts = [
        values.float().masked_fill((log_sums == -torch.inf)[..., None], 0) * own_lead.sigmoid()[..., None]
        for values, log_sums, own_lead in ((first, first_lse, lead), (second, second_lse, -lead))
    ]
    out.copy_(parts[0] + parts[1])
    if lse is not None:
        lse.copy_(torch.logaddexp(first_lse, second_lse))
