"""Multi-head latent attention, as in DeepSeek-V2, DeepSeek-V3 and GLM-4.7-Flash."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ex_kernels.latent import MAX_RANK, MAX_ROTARY
from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.layers import absorbed
from ex_kernels.transformers.layers.batch import Batch, Latents, Pages
from ex_kernels.transformers.layers.projections import project

_RMS_NORM = torch.ops.ex.rms_norm.default
_ROTARY_EMBEDDING = torch.ops.ex.rotary_embedding.default
_LATENT_ATTENTION = torch.ops.ex.latent_attention.default
_PREFILL = torch.ops.ex.flash_attn_prefill.default
_MERGE_ATTENTION = torch.ops.ex.merge_attention.default
_MAX_KEY_SIZE = 512
STRETCH_ROWS = 4096  # of the past that prefill expands at once, unless it has more new tokens than that


def _slots(pages: Pages, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The pages and rows of each sequence's keys at `positions [B, n]`."""
    page_size = pages.keys.shape[1]
    return pages.tables.gather(1, positions // page_size), positions % page_size


def _without_padding(pages: Pages, starts: Tensor) -> Pages:
    """The same keys from `starts` on, in pages of one."""
    page_size = pages.keys.shape[1]
    capacity = pages.tables.shape[1] * page_size
    positions = starts[:, None] + torch.arange(min(pages.longest, capacity), device=starts.device)
    page, row = _slots(pages, positions.clamp_(max=capacity - 1))
    keys, lengths = pages.keys.flatten(0, 1)[:, None], (pages.lengths - starts).clamp_(min=0)
    return Pages(keys, None, row + page * page_size, lengths, None, pages.longest)


class LatentAttention:
    """A mixer. Decode attends to the cached latents themselves, and prefill to the keys and values made from them."""

    def __init__(self, module: Any, index: int, rotary: str = "") -> None:
        self.module, self.index, self.rotary = module, index, rotary
        rank, rotary_size = self.memory = Latents(module.kv_lora_rank, module.qk_rope_head_dim)
        key_size, value_size = module.qk_head_dim, module.v_head_dim
        if rank % 32 or rank > MAX_RANK:
            raise Unsupported(f"its kv_lora_rank {rank} is not a multiple of 32 up to {MAX_RANK}")
        if rotary_size % 16 or not 0 < rotary_size <= MAX_ROTARY:
            raise Unsupported(f"its qk_rope_head_dim {rotary_size} is not a multiple of 16 up to {MAX_ROTARY}")
        if key_size % 8 or key_size > _MAX_KEY_SIZE:
            raise Unsupported(f"its keys' size {key_size} is not a multiple of 8 up to {_MAX_KEY_SIZE}")
        if value_size % 8 or value_size > key_size:
            raise Unsupported(f"its v_head_dim {value_size} is not a multiple of 8 up to its keys' size {key_size}")
        # DeepSeek-V2 turns neighbours where they lie. The others turn halves, which they may first sort them into.
        self.turns_halves = module.config.model_type != "deepseek_v2"

    @property
    def projections(self) -> tuple[nn.Linear, ...]:
        module = self.module
        return module.q_proj if module.q_lora_rank is None else module.q_a_proj, module.kv_a_proj_with_mqa

    @property
    def _sorts_pairs(self) -> bool:
        return self.turns_halves and bool(self.module.config.rope_interleave)

    def _copy_rotary_part(self, target: Tensor, source: Tensor) -> None:
        if self._sorts_pairs:
            target, source = target.unflatten(-1, (2, -1)), source.unflatten(-1, (-1, 2)).mT
        target.copy_(source)

    def __call__(self, projected: Sequence[Tensor], batch: Batch) -> Tensor:
        module, (rank, rotary_size), (query, compressed) = self.module, self.memory, projected
        plain_size, decodes = module.qk_nope_head_dim, batch.longest == 1
        if module.q_lora_rank is not None:
            _RMS_NORM(query, query, module.q_a_layernorm.weight, module.q_a_layernorm.variance_epsilon)
            query = project(module.q_b_proj, query)
        query = query.unflatten(1, (module.num_heads, -1))
        if decodes:
            own, query = query, query.new_empty(*query.shape[:2], rank + rotary_size)
            absorbed.absorb_keys(module.kv_b_proj, own[..., :plain_size], query[..., :rank])
            self._copy_rotary_part(query[..., rank:], own[..., plain_size:])
        elif self._sorts_pairs:
            self._copy_rotary_part(query[..., plain_size:], query[..., plain_size:].clone())

        rows, norm = compressed, module.kv_a_layernorm
        if self._sorts_pairs:
            rows = compressed.new_empty(compressed.shape)
            self._copy_rotary_part(rows[:, rank:], compressed[:, rank:])
        _RMS_NORM(rows[:, :rank], compressed[:, :rank], norm.weight, norm.variance_epsilon)
        turned = query[..., -rotary_size:], rows[:, None, rank:]
        _ROTARY_EMBEDDING(batch.positions, *turned, rotary_size, batch.angles[self.rotary], self.turns_halves)

        pages = batch.past.append_latents(self.index, rows)
        out = self._decode(query, pages) if decodes else self._prefill(query, rows, pages, batch)
        return project(module.o_proj, out.flatten(1))

    def _decode(self, query: Tensor, pages: Pages) -> Tensor:
        module = self.module
        if pages.starts is not None:
            pages = _without_padding(pages, pages.starts)
        latents = query.new_empty(module.num_heads, len(query), self.memory.rank)
        keys = pages.keys, pages.tables, pages.lengths, pages.longest
        _LATENT_ATTENTION(latents.transpose(0, 1), query, *keys, module.scaling)
        return absorbed.expand_values(module.kv_b_proj, latents, module.qk_nope_head_dim)

    def _expand(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's keys and values."""
        module, rank = self.module, self.memory.rank
        both = project(module.kv_b_proj, rows[:, :rank]).unflatten(1, (module.num_heads, -1))
        plain, values = both.tensor_split([module.qk_nope_head_dim], 2)
        return torch.cat([plain, rows[:, None, rank:].expand(-1, module.num_heads, -1)], 2), values

    def _prefill(self, query: Tensor, rows: Tensor, pages: Pages, batch: Batch) -> Tensor:
        """The new tokens attend to each other, and then to their past, a stretch of every sequence at a time."""
        module, offsets, longest = self.module, batch.offsets, batch.longest
        absorbed.refresh(module.kv_b_proj, module.num_heads, module.qk_nope_head_dim)
        tokens, count, scale = len(query), len(pages.lengths), module.scaling
        longest_past = pages.longest - max(1, tokens - (count - 1) * longest)
        out = query.new_empty(tokens, module.num_heads, module.v_head_dim)
        lse = query.new_empty(query.shape[:2], dtype=torch.float32) if longest_past > 0 else None
        past = pages.lengths - offsets.diff()
        starts = None if pages.starts is None else (pages.starts - past).clamp_(min=0)
        own = offsets, offsets, longest, longest
        _PREFILL(query, *self._expand(rows), out, None, *own, scale, True, kv_starts=starts, lse=lse)
        if lse is None:
            return out

        # Stretches count back from the past's end. What one holds before a sequence's first key is left padding.
        size = min(longest_past, max(1, max(tokens, STRETCH_ROWS) // count))
        steps = torch.arange(size, device=query.device)
        spans = offsets, torch.arange(0, (count + 1) * size, size, device=query.device), longest, size
        part, part_lse = torch.empty_like(out), torch.empty_like(lse)
        for back in range(size, longest_past + size, size):
            begins = past - back
            stretch = pages.keys[_slots(pages, (begins[:, None] + steps).clamp_(min=0))].flatten(0, 1)
            starts = (-begins if pages.starts is None else pages.starts - begins).clamp_(0, size)
            _PREFILL(query, *self._expand(stretch), part, None, *spans, scale, False, kv_starts=starts, lse=part_lse)
            _MERGE_ATTENTION(out, out, lse, part, part_lse, lse)
        return out
