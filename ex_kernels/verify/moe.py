"""Checks of routing, GEMM and the expert layer. Sizes are not whole tiles, on purpose."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import ex_kernels
from ex_kernels.verify.common import Check, Inputs, exact

EXPERTS, TOPK, HIDDEN, INNER = 12, 4, 328, 136
BATCHES = (1, 5, 40, 700)  # few tokens and many take different kernels

Pairs = Iterator[tuple[Tensor, Tensor]]


def route(logits: Tensor) -> tuple[Tensor, Tensor]:
    ids = torch.tensor([sorted(range(EXPERTS), key=row.__getitem__, reverse=True)[:TOPK] for row in logits.tolist()])
    return exact(logits).gather(1, ids).softmax(1), ids


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return gate * gate.sigmoid() * up


def _slots_by_expert(ids: Tensor) -> list[list[int]]:
    chosen = ids.flatten().tolist()
    return [[slot for slot, owner in enumerate(chosen) if owner == expert] for expert in range(EXPERTS)]


def layer_answer(
    hidden: Tensor,
    weights: Tensor,
    ids: Tensor,
    w13: Tensor,
    w2: Tensor,
    activate: Callable[[Tensor], Tensor] = _swiglu,
) -> Tensor:
    answer = torch.zeros(hidden.shape, dtype=torch.float64)
    for expert, (gate_up, down) in enumerate(zip(exact(w13), exact(w2), strict=True)):
        rows, choices = (ids == expert).nonzero(as_tuple=True)
        answer[rows] += weights[rows, choices, None] * (activate(exact(hidden)[rows] @ gate_up.T) @ down.T)
    return answer


class _Layer:
    """The inputs of a layer, and its answer."""

    def __init__(self, inputs: Inputs, tokens: int) -> None:
        self.hidden, self.logits = inputs.normal(tokens, HIDDEN), inputs.normal(tokens, EXPERTS)
        self.w13 = inputs.normal(EXPERTS, 2 * INNER, HIDDEN, scale=HIDDEN**-0.5)
        self.w2 = inputs.normal(EXPERTS, HIDDEN, INNER, scale=INNER**-0.5)
        weights, ids = route(self.logits)
        self.weights, self.ids = weights.float().to(inputs.device), inputs.ints(ids)
        self.answer = layer_answer(self.hidden, weights, ids, self.w13, self.w2)

    def fused_experts(self) -> Tensor:
        return ex_kernels.fused_experts(self.hidden, self.weights, self.ids, self.w13, self.w2)

    def fused_moe_forward(self) -> Tensor:
        return ex_kernels.fused_moe_forward(self.hidden, self.logits, self.w13, self.w2, TOPK, EXPERTS)

    def moe_decode(self) -> Tensor:
        return ex_kernels.moe_decode(self.hidden, self.w13, self.w2, self.ids[0], self.weights[0])

    def chain(self) -> Tensor:
        weights, ids = ex_kernels.topk_softmax(self.logits, TOPK)
        src_dst, dst_src, sizes, _ = ex_kernels.moe_gen_idx(ids, EXPERTS)
        rows = ex_kernels.moe_expand_input(self.hidden, src_dst, dst_src, TOPK)
        inner = ex_kernels.silu_and_mul(ex_kernels.group_gemm(rows, self.w13, sizes, 2 * INNER))
        return ex_kernels.moe_combine_result(ex_kernels.group_gemm(inner, self.w2, sizes, HIDDEN, dst_src), weights)


def _layer(run: Callable[[_Layer], Tensor], batches: tuple[int, ...], inputs: Inputs) -> Pairs:
    for tokens in batches:
        layer = _Layer(inputs, tokens)
        yield run(layer), layer.answer


def _ungated(inputs: Inputs) -> Pairs:
    for tokens in BATCHES:
        layer = _Layer(inputs, tokens)
        up = layer.w13[:, :INNER]
        answer = layer_answer(
            layer.hidden, exact(layer.weights), layer.ids.cpu(), up, layer.w2, lambda x: x.relu() ** 2
        )
        yield ex_kernels.fused_experts(layer.hidden, layer.weights, layer.ids, up, layer.w2, activation="relu2"), answer


def _topk_softmax(inputs: Inputs) -> Pairs:
    logits = inputs.normal(37, EXPERTS)
    yield from zip(ex_kernels.topk_softmax(logits, TOPK), route(logits), strict=True)


def _moe_topk_softmax(inputs: Inputs) -> Pairs:
    logits, weights = inputs.normal(37, EXPERTS), inputs.normal(37, TOPK, dtype=torch.float32)
    ids, indices = inputs.ints([[[-1] * TOPK] * 37] * 2)
    ex_kernels.moe_topk_softmax(weights, ids, indices, logits, True)
    yield from zip((weights, ids), route(logits), strict=True)
    yield indices, torch.arange(37)[:, None] + 37 * torch.arange(TOPK)


def _align(inputs: Inputs) -> Pairs:
    ids, block = route(inputs.normal(37, EXPERTS))[1], 16
    padded = [slots + [ids.numel()] * (-len(slots) % block) for slots in _slots_by_expert(ids)]
    listed = [slot for slots in padded for slot in slots]
    owners = [expert for expert, slots in enumerate(padded) for _ in slots[::block]]
    length = ids.numel() + EXPERTS * block
    sorted_ids, expert_ids, total = (inputs.ints([-7] * size) for size in (length, length // block, 1))
    ex_kernels.moe_align_block_size(inputs.ints(ids), EXPERTS, block, sorted_ids, expert_ids, total)
    yield sorted_ids, torch.tensor(listed + [ids.numel()] * (length - len(listed)))
    yield expert_ids, torch.tensor(owners + [-1] * (length // block - len(owners)))
    yield total, torch.tensor([len(listed)])


def _gen_idx(inputs: Inputs) -> Pairs:
    ids = route(inputs.normal(37, EXPERTS))[1]
    groups = _slots_by_expert(ids)
    order, sizes = torch.tensor([slot for slots in groups for slot in slots]), torch.tensor(list(map(len, groups)))
    answers = (order.argsort(), order, sizes, sizes.cumsum(0))
    yield from zip(ex_kernels.moe_gen_idx(inputs.ints(ids), EXPERTS), answers, strict=True)


def _expand(inputs: Inputs) -> Pairs:
    x, order = inputs.normal(37, HIDDEN), torch.randperm(37 * TOPK, generator=inputs.generator)
    rows = ex_kernels.moe_expand_input(x, inputs.ints(order.argsort()), inputs.ints(order), TOPK)
    yield rows, exact(x).repeat_interleave(TOPK, 0)[order]


def _grouped(multiply: Callable[[Tensor, Tensor, Tensor], Tensor], inputs: Inputs) -> Pairs:
    for counts in ([3, 0, 1, 9], [300, 0, 17, 130]):
        x, weights = inputs.normal(sum(counts), HIDDEN), inputs.normal(len(counts), INNER, HIDDEN)
        products = [rows @ weight.T for rows, weight in zip(exact(x).split(counts), exact(weights), strict=True)]
        yield multiply(x, weights, inputs.ints(counts)), torch.cat(products)


def _silu(inputs: Inputs) -> Pairs:
    x = inputs.normal(37, 2 * INNER)
    yield ex_kernels.silu_and_mul(x), _swiglu(exact(x))


def _gelu(inputs: Inputs) -> Pairs:
    x = inputs.normal(37, 2 * INNER)
    gate, up = exact(x).chunk(2, -1)
    yield ex_kernels.gelu_and_mul(x), gate * torch.special.ndtr(gate) * up


def _combine(inputs: Inputs) -> Pairs:
    y, weights = inputs.normal(37, TOPK, HIDDEN), inputs.normal(37, TOPK, dtype=torch.float32)
    yield ex_kernels.moe_combine_result(y.flatten(0, 1), weights), torch.einsum("tkh,tk->th", exact(y), exact(weights))


def _hgemm(inputs: Inputs) -> Pairs:
    for rows in BATCHES:
        a = inputs.normal(rows, HIDDEN)
        for b in (inputs.normal(HIDDEN, INNER), inputs.normal(INNER, HIDDEN).T):
            yield ex_kernels.hgemm(a, b), exact(a) @ exact(b)


CHECKS: dict[str, Check] = {
    "topk_softmax": _topk_softmax,
    "moe_topk_softmax": _moe_topk_softmax,
    "moe_align_block_size": _align,
    "moe_gen_idx": _gen_idx,
    "moe_expand_input": _expand,
    "group_gemm": partial(_grouped, partial(ex_kernels.group_gemm, output_n=INNER)),
    "moe_expert_gemm": partial(_grouped, ex_kernels.moe_expert_gemm),
    "moe_expert_gemm_tcu": partial(_grouped, ex_kernels.moe_expert_gemm_tcu),
    "silu_and_mul": _silu,
    "gelu_and_mul": _gelu,
    "moe_combine_result": _combine,
    "hgemm": _hgemm,
    "step-by-step layer": partial(_layer, _Layer.chain, BATCHES),
    "fused_experts": partial(_layer, _Layer.fused_experts, BATCHES),
    "fused_experts, ungated": _ungated,
    "fused_moe_forward": partial(_layer, _Layer.fused_moe_forward, BATCHES),
    "moe_decode": partial(_layer, _Layer.moe_decode, (1,)),
}
