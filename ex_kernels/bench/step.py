"""The case for a decode step through a few whole layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from ex_kernels.bench import decoder_layers, torch_moe
from ex_kernels.bench.attention import Heads, decode_forms, dense_copy, scattered_tables
from ex_kernels.bench.case import Case, over
from ex_kernels.bench.decoder_layers import PAGE_SIZE, AttentionBlock, Cache, ExpertBlock, Matrix, Places, Step
from ex_kernels.bench.inputs import Source, cold_copies, cold_sets
from ex_kernels.bench.moe import Layer
from ex_kernels.bench.packing import Packer, packed_bytes, packer

MAX_DEPTH = 4
MAX_EXPERT_BYTES = 6e9  # in 16 bits, which leaves a 16 GB card room for a packed copy and the caches


class Decoder(NamedTuple):
    layer: Layer
    heads: Heads
    context: int
    dtype: torch.dtype

    @property
    def depth(self) -> int:
        fitting = int(MAX_EXPERT_BYTES / (2 * self.layer.experts * self.layer.expert_parameters))
        return max(1, min(MAX_DEPTH, fitting))

    @property
    def projection_shapes(self) -> list[tuple[int, int]]:
        """Of q, k, v and the output."""
        hidden, (query, kv, size) = self.layer.hidden, self.heads
        return [(query * size, hidden), (kv * size, hidden), (kv * size, hidden), (hidden, query * size)]


class _Maker:
    """Makes the random tensors of a step."""

    def __init__(self, source: Source, decoder: Decoder, pack: Packer | None, batch: int) -> None:
        self.source, self.decoder, self.pack, self.batch = source, decoder, pack, batch

    def matrix(self, shape: Sequence[int]) -> Matrix:
        weight = self.source.weight(self.decoder.dtype, *shape)
        return Matrix(weight, weight) if self.pack is None else Matrix(packed := self.pack(weight), packed.dequantize())

    def experts(self) -> list[list[Matrix]]:
        """Each layer's w13 and w2."""
        return [[self.matrix(shape) for shape in self.decoder.layer.weight_shapes] for _ in range(self.decoder.depth)]

    def _norm(self, width: int) -> Tensor:
        return 1 + self.source.normal(self.decoder.dtype, width, scale=0.1)

    def _places(self) -> Places:
        source, length = self.source, self.decoder.context
        tables = scattered_tables(source, [-(-length // PAGE_SIZE)] * self.batch, length, PAGE_SIZE)
        slots = tables[:, -1] * PAGE_SIZE + (length - 1) % PAGE_SIZE
        turns = source.normal(torch.float32, self.batch, self.decoder.heads.size // 2)
        angles = torch.cat([turns.cos(), turns.sin()], 1)
        return Places(length, source.ints([length] * self.batch), tables, slots, source.ints(range(self.batch)), angles)

    def _cache(self, places: Places, scale: float) -> Cache:
        shape = places.tables.numel(), self.decoder.heads.kv, PAGE_SIZE, self.decoder.heads.size
        paged = self.source.normal(self.decoder.dtype, *shape, scale=scale)
        return Cache(paged, dense_copy(paged, places.tables, places.length))

    def _attention(self, places: Places) -> AttentionBlock:
        *qkv, output = map(self.matrix, self.decoder.projection_shapes)
        head_norms = self._norm(self.decoder.heads.size), self._norm(self.decoder.heads.size)
        # The mean of many values of size 1 would be so small that the check would pass without attention.
        caches = self._cache(places, 1.0), self._cache(places, places.length**0.5 / 8)
        return AttentionBlock(self._norm(self.decoder.layer.hidden), qkv, *head_norms, *caches, output)

    def _routed(self, total: Tensor, w13: Matrix, w2: Matrix) -> ExpertBlock:
        """Its router is fitted to these tokens, so that random experts win by a margin that no rounding can close."""
        layer, norm = self.decoder.layer, self._norm(self.decoder.layer.hidden)
        ids = torch.rand(self.batch, layer.experts).topk(layer.topk).indices
        logits = torch.zeros(self.batch, layer.experts).scatter_(1, ids, 1 + torch.rand(ids.shape))
        inverse = torch.linalg.pinv(decoder_layers.torch_norm(total, norm).cpu().float())
        router = (inverse @ logits).T.contiguous().to(total)
        return ExpertBlock(norm, router, w13, w2, layer.topk, ids.flatten().bincount(minlength=layer.experts).tolist())

    def step(self, experts: Sequence[Sequence[Matrix]]) -> Step:
        """PyTorch runs the layers as they are made, since each router needs its input."""
        total = embeddings = self.source.normal(self.decoder.dtype, self.batch, self.decoder.layer.hidden)
        places, attend, layers = self._places(), decode_forms(embeddings)["folded"], []
        for w13, w2 in experts:
            attention = self._attention(places)
            total = total + decoder_layers.torch_attention(total, attention, places, attend)
            routed = self._routed(total, w13, w2)
            total = total + decoder_layers.torch_experts(total, routed, torch_moe.expert_loop)
            layers.append((attention, routed))
        return Step(embeddings, places, layers, self._norm(self.decoder.layer.hidden))


def _stored_bytes(pack: Packer | None, shapes: Sequence[Sequence[int]]) -> int:
    return sum(packed_bytes(pack, *shape) if pack else 2 * torch.Size(shape).numel() for shape in shapes)


def _bytes(decoder: Decoder, pack: Packer | None, batch: int, experts_used: float) -> float:
    """Weights, the cache, and the step's input and output. What passes between launches may stay in the L2."""
    layer, heads = decoder.layer, decoder.heads
    experts = _stored_bytes(pack, layer.weight_shapes) * experts_used / layer.experts
    router_and_norms = 2 * (layer.experts * layer.hidden + 2 * layer.hidden + 2 * heads.size)
    cache = 4 * batch * decoder.context * heads.kv * heads.size
    each = _stored_bytes(pack, decoder.projection_shapes) + experts + router_and_norms + cache
    return decoder.depth * each + 2 * layer.hidden + 4 * batch * layer.hidden


def _flop(decoder: Decoder, batch: int) -> int:
    layer, heads = decoder.layer, decoder.heads
    dense = sum(n * k for n, k in decoder.projection_shapes) + layer.experts * layer.hidden
    attention = 2 * decoder.context * heads.query * heads.size
    return 2 * batch * decoder.depth * (dense + attention + layer.topk * layer.expert_parameters)


def step_case(source: Source, decoder: Decoder, format: str | None, batch: int) -> Case:
    """A format packs the experts and attention's projections. Steps share only experts, as the expert layer's do."""
    layer, heads = decoder.layer, decoder.heads
    pack = packer(format, layer.hidden, layer.intermediate, heads.query * heads.size) if format else None
    maker = _Maker(source, decoder, pack, batch)
    copies = cold_copies(decoder.depth * _stored_bytes(pack, layer.weight_shapes))
    stacks = source.kept((decoder, format), lambda: [maker.experts() for _ in range(copies)])
    sets = range(cold_sets(_bytes(decoder, pack, batch, layer.topk)))
    steps = [maker.step(experts) for _, experts in zip(sets, cycle(stacks))]
    used = [sum(count > 0 for count in routed.counts) for step in steps for _, routed in step.layers]
    w2 = stacks[0][0][1].values
    peers = {
        f"torch/{name}, {form}": over(steps, partial(decoder_layers.torch_step, attend=attend, run=run))
        for name, run in torch_moe.layer_forms(w2).items()
        for form, attend in decode_forms(w2).items()
    }
    size = _bytes(decoder, pack, batch, sum(used) / len(used))
    return Case(size, _flop(decoder, batch), over(steps, decoder_layers.our_step), peers)
