"""Cases for routing and the expert layer."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

import ex_kernels
from ex_kernels.bench import torch_moe
from ex_kernels.bench.case import Case, Peers, over
from ex_kernels.bench.inputs import MAX_SETS, Source, cold_copies
from ex_kernels.bench.packing import packed_bytes, packer
from ex_kernels.bench.torch_moe import Batch, Token

MoePeers = Callable[[Sequence[Batch]], Peers]


class Layer(NamedTuple):
    experts: int
    topk: int
    hidden: int
    intermediate: int

    @property
    def expert_parameters(self) -> int:
        return 3 * self.hidden * self.intermediate

    @property
    def weight_shapes(self) -> tuple[tuple[int, int, int], ...]:
        return (self.experts, 2 * self.intermediate, self.hidden), (self.experts, self.hidden, self.intermediate)


def _weights(source: Source, layer: Layer, dtype: torch.dtype) -> list[list[Tensor]]:
    """Copies of w13 and w2: one, unless the whole layer is small enough to stay in the cache."""
    copies = range(cold_copies(2 * layer.experts * layer.expert_parameters))
    return source.kept(
        (layer, dtype), lambda: [[source.weight(dtype, *s) for s in layer.weight_shapes] for _ in copies]
    )


def _batches(
    source: Source, layer: Layer, tokens: int, weights: Sequence[Sequence[Tensor]], skew: float = 0.0
) -> list[Batch]:
    batches = []
    # A few tokens reach a few experts, so it takes more sets to average over routings.
    for index in range(max(len(weights), 16 if tokens <= 8 else 2)):
        w13, w2 = weights[index % len(weights)]
        logits = source.router_logits(tokens, layer.experts, skew)
        counts = logits.topk(layer.topk).indices.flatten().bincount(minlength=layer.experts).tolist()
        batches.append(Batch(source.normal(w2.dtype, tokens, layer.hidden), logits, w13, w2, layer.topk, counts))
    return batches


def _work(layer: Layer, batches: Sequence[Batch], bytes_per_parameter: float) -> tuple[float, float]:
    """Bytes and FLOP of a mean call: it reads the experts that have a token, and reads and writes each token."""
    tokens = len(batches[0].hidden)
    experts_used = statistics.fmean(sum(count > 0 for count in batch.counts) for batch in batches)
    size = experts_used * layer.expert_parameters * bytes_per_parameter + 4 * tokens * layer.hidden
    return size, 2 * tokens * layer.topk * layer.expert_parameters


def layer_case(
    source: Source, layer: Layer, tokens: int, dtype: torch.dtype, peers: MoePeers, skew: float = 0.0
) -> Case:
    def ours(batch: Batch) -> Tensor:
        return ex_kernels.fused_moe_forward(batch.hidden, batch.logits, batch.w13, batch.w2, layer.topk, layer.experts)

    batches = _batches(source, layer, tokens, _weights(source, layer, dtype), skew)
    return Case(*_work(layer, batches, 2), over(batches, ours), peers(batches))


def packed_case(
    source: Source,
    layer: Layer,
    tokens: int,
    dtype: torch.dtype,
    peers: MoePeers,
    format: str,
    check_peers: bool = True,
) -> Case:
    """The peers' batches hold the dequantized weights."""
    pack = packer(format, layer.hidden, layer.intermediate)
    size = sum(packed_bytes(pack, *shape) for shape in layer.weight_shapes)
    bytes_per_parameter = size / (layer.experts * layer.expert_parameters)

    def make_weights() -> tuple[list[list[ex_kernels.QuantizedWeight]], list[list[Tensor]]]:
        copies = range(cold_copies(size))
        packed = [[pack(source.weight(dtype, *shape)) for shape in layer.weight_shapes] for _ in copies]
        return packed, [[weight.dequantize() for weight in pair] for pair in packed]

    packed, dequantized = source.kept((layer, dtype, format), make_weights)
    batches = _batches(source, layer, tokens, dequantized)
    ours = [
        partial(ex_kernels.moe_forward, batch.hidden, batch.logits, w13, w2, layer.topk)
        for batch, (w13, w2) in zip(batches, cycle(packed))
    ]
    answer = partial(torch_moe.expert_loop, batches[-1])
    return Case(*_work(layer, batches, bytes_per_parameter), ours, peers(batches), answer, check_peers)


def token_case(source: Source, layer: Layer, dtype: torch.dtype, eager: bool) -> Case:
    """`moe_decode`. Only outside a graph can the loop read the expert ids from the GPU, as a model's loop does."""
    batches = _batches(source, layer, 1, _weights(source, layer, dtype))
    tokens = []
    for batch in batches:
        weights, ids = torch_moe.route(batch.logits[0], layer.topk)
        tokens.append(Token(batch.hidden[0], batch.w13, batch.w2, ids, weights))
    loop = [partial(torch_moe.token_loop, token, None if eager else token.ids.tolist()) for token in tokens]
    peers: Peers = {"Python loop": loop, "torch.bmm": over(tokens, torch_moe.token_gather)}
    return Case(*_work(layer, batches, 2), over(tokens, lambda t: ex_kernels.moe_decode(*t)), peers, eager=eager)


def route_case(
    source: Source, tokens: int, experts: int, topk: int, peers: Callable[[Sequence[Tensor], int], Peers]
) -> Case:
    sets = [source.router_logits(tokens, experts) for _ in range(MAX_SETS)]
    ours = over(sets, lambda logits: ex_kernels.topk_softmax(logits, topk))
    return Case(4 * tokens * (experts + 2 * topk), 0, ours, peers(sets, topk))
