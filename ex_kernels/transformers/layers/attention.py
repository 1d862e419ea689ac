"""Attention over cached keys and values: full or sliding, with or without head norms, sinks and an output gate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ex_kernels.transformers.attention import head_obstacle
from ex_kernels.transformers.cache_dtype import cache_scales
from ex_kernels.transformers.common import Unsupported, child
from ex_kernels.transformers.families import Family
from ex_kernels.transformers.layers.batch import Batch, KeysAndValues, Pages, Slots
from ex_kernels.transformers.layers.norms import RmsNorm
from ex_kernels.transformers.layers.projections import gated_project, project
from ex_kernels.transformers.norms import eps_of

_ROTARY_AND_CACHE = torch.ops.ex.rotary_and_cache.default
_RMS_NORM = torch.ops.ex.rms_norm.default
_DECODE = torch.ops.ex.paged_attention.default
_PREFILL = torch.ops.ex.flash_attn_prefill.default
_PROJECTIONS = ("qkv_proj", "q_proj", "k_proj", "v_proj", "g_proj")


def _window(config: Any, index: int, family: Family) -> int:
    slides = family.sliding == "all" or (family.sliding == "some" and config.layer_types[index] == "sliding_attention")
    return (config.sliding_window or 0) if slides else 0


class Attention:
    """A mixer. After its projections it is three launches: norms, rotary and cache; attention; the output."""

    def __init__(self, module: Any, index: int, family: Family) -> None:
        config, size = module.config, module.head_dim
        if not module.is_causal:
            raise Unsupported("its attention is not causal")
        if getattr(module, "is_kv_shared_layer", False):
            raise Unsupported("it reads another layer's keys and values")
        if reason := head_obstacle(size, size):
            raise Unsupported(reason)
        self.module, self.index, self.family, self.output = module, index, family, module.o_proj
        self.projections = tuple(linear for name in _PROJECTIONS if (linear := child(module, name)) is not None)
        self.heads = self.output.in_features // size
        kv_heads = self.heads // module.num_key_value_groups
        self.memory = KeysAndValues(kv_heads, size, size, _window(config, index, family), cache_scales(module))
        self.rotary = config.layer_types[index] if family.angles_by_layer_type else ""
        self.is_joined = "qkv_proj" in module._modules
        self.clip = config.clip_qkv if family.clips_qkv else None
        self.softcap = getattr(module, "attn_logit_softcapping", None) or 0.0
        norms = child(module, "q_norm", "query_layernorm"), child(module, "k_norm", "key_layernorm")
        self.norms = [RmsNorm(norm) for norm in norms if norm is not None]
        self.value_eps = eps_of(module.v_norm) if "v_norm" in module._modules else None

    def _split(self, projected: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Queries, keys and values by head, and the output's gate."""
        family, (kv_heads, size, *_), tokens = self.family, self.memory, projected[0].shape[0]
        if self.is_joined:
            projected = projected[0].split([self.heads * size, kv_heads * size, kv_heads * size], 1)
        if family.qk_norm == "all heads":
            for rows, norm in zip(projected, self.norms, strict=False):
                _RMS_NORM(rows, rows, norm.weight, norm.eps)
        if self.clip is not None:
            projected = [rows.clamp_(-self.clip, self.clip) for rows in projected]
        query, key = projected[0].view(tokens, self.heads, -1), projected[1].view(tokens, kv_heads, size)
        value = projected[2].view(tokens, kv_heads, size) if len(projected) > 2 else key  # Gemma 4 may project once
        if self.value_eps is not None:
            value = nn.functional.rms_norm(value, (size,), None, self.value_eps)
        if family.output_gate == "sigmoid":
            return query[..., :size], key, value, query[..., size:]
        return query, key, value, projected[3] if family.output_gate == "softplus" else None

    def _scales(self, keys: Tensor) -> dict[str, float]:
        scales = self.memory.scales
        return {"k_scale": scales[0], "v_scale": scales[1]} if scales and keys.element_size() == 1 else {}

    def _remember(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Pages:
        family, norms = self.family, self.norms
        heads, halves = (query, key, value, batch.positions), family.pairs == "halves"
        options: dict[str, Any] = {}
        if norms and family.qk_norm != "all heads":
            options = {"query_weight": norms[0].weight, "key_weight": norms[1].weight}
            options.update(eps=norms[0].eps, weight_offset=norms[0].offset)
        angles: Tensor | None = batch.angles[self.rotary]
        if family.qk_norm == "after rotary":
            _ROTARY_AND_CACHE(*heads, angles, halves)
            angles = None

        def prepare(slots: Slots | None) -> None:
            if slots is not None:
                options.update(key_cache=slots.keys, value_cache=slots.values, slot_mapping=slots.slots)
                options.update(self._scales(slots.keys))
            _ROTARY_AND_CACHE(*heads, angles, halves, **options)

        return batch.past.append(self.index, key, value, prepare)

    def _attend(self, query: Tensor, pages: Pages, batch: Batch) -> Tensor:
        out, scale, window_left = query.new_empty(query.shape), self.module.scaling, self.memory.window - 1
        keys, sinks = pages.keys, self.module._parameters.get("sinks")
        if batch.longest == 1:
            _DECODE(
                out, query, keys, pages.values, self.memory.heads, scale, pages.tables, pages.lengths, keys.shape[2],
                pages.longest, window_left=window_left, softcap=self.softcap, sinks=sinks, kv_starts=pages.starts,
                **self._scales(keys),
            )  # fmt: skip
        else:
            offsets, longest = batch.offsets, batch.longest
            if batch.last is not None:
                offsets, longest = torch.arange(len(offsets), device=offsets.device), 1
            _PREFILL(
                query, keys, pages.values, out, pages.tables, offsets, pages.offsets, longest,
                pages.longest, scale, True, window_left, softcap=self.softcap, sinks=sinks, kv_starts=pages.starts,
                **self._scales(keys),
            )  # fmt: skip
        return out

    def __call__(self, projected: Sequence[Tensor], batch: Batch) -> Tensor:
        query, key, value, gate = self._split(projected)
        pages = self._remember(query, key, value, batch)
        if batch.last is not None:
            query, gate = query.index_select(0, batch.last), None if gate is None else gate.index_select(0, batch.last)
        out = self._attend(query, pages, batch)
        if gate is not None:
            if self.family.output_gate == "sigmoid":
                return gated_project(self.output, out, gate, activation="sigmoid")
            out.mul_(nn.functional.softplus(gate.float()).unflatten(1, (self.heads, -1)))  # by head, or by number
        return project(self.output, out.flatten(1))
