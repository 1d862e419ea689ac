"""Latent attention as an online softmax over tiles of the cache, so that memory does not grow with the length."""

from __future__ import annotations

import torch
from torch import Tensor

from ex_kernels._checks import MAX_SIZE, Call
from ex_kernels.torch_tier.attention import KEY_TILE, TILE_ELEMENTS, _similar_lengths


def _attend(query: Tensor, cache: Tensor, tables: Tensor, lengths: Tensor, longest: int, scale: float) -> Tensor:
    """Each head's weighted mean of whole rows, in float32."""
    blocks, block_size, width = cache.shape
    tile = max(1, min(KEY_TILE, TILE_ELEMENTS // (len(query) * width)))
    query = query.float()
    peak = torch.full_like(query[..., :1], torch.finfo(torch.float32).min)
    total, result = torch.zeros_like(peak), torch.zeros_like(query)
    for start in range(0, longest, tile):
        keys = torch.arange(start, min(start + tile, longest), device=query.device)
        hidden = keys >= lengths[:, None]
        pages = tables[:, keys // block_size].long().clamp(0, blocks - 1)
        rows = cache[pages, keys % block_size].float().masked_fill(hidden[..., None], 0)  # a weight of 0 keeps NaN
        scores = (query @ rows.mT * scale).masked_fill(hidden[:, None], -torch.inf)
        previous, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
        weights, decay = (scores - peak).exp(), (previous - peak).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        result = result * decay + weights @ rows
    return result / total.masked_fill(total == 0, 1)


def checked_lengths(call: Call, cache: Tensor, block_tables: Tensor, seq_lens: Tensor, bound: int) -> Tensor:
    """The lengths, within `bound`. Bad values are refused where they are checked."""
    blocks, block_size, _ = cache.shape
    call.values_between("seq_lens", seq_lens, 0, bound)
    lengths = seq_lens.long().clamp(0, bound)
    if call.checks_values(block_tables):
        used = torch.arange(block_tables.shape[1], device=lengths.device) * block_size < lengths[:, None]
        call.values_between("block_tables", block_tables[used], 0, blocks - 1)
    return lengths


def latent_attention(
    call: Call,
    out: Tensor,
    query: Tensor,
    cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    scale: float,
) -> None:
    blocks, block_size, _ = cache.shape
    bound = min(max_seq_len, block_tables.shape[1] * block_size, MAX_SIZE)
    lengths = checked_lengths(call, cache, block_tables, seq_lens, bound)
    if out.numel() == 0 or blocks == 0:
        out.zero_()
        return
    for group, longest in _similar_lengths(lengths, bound):
        result = _attend(query[group], cache, block_tables[group], lengths[group], longest, scale)
        out[group] = result[..., : out.shape[2]].to(out.dtype)
