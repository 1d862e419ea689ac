"""The fused expert layer: three or four launches for a few tokens, and torch's BLAS, expert by expert, for more."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ex_kernels._checks import MAX_FLOAT
from ex_kernels.portable import blas, serves
from ex_kernels.portable.layouts import whole_chunks
from ex_kernels.portable.library import GATINGS, PortableCall
from ex_kernels.portable.products import LIMITS
from ex_kernels.portable.weights import Weight
from ex_kernels.torch_tier.expert_layer import Gating
from ex_kernels.torch_tier.gemm import expert_rows
from ex_kernels.torch_tier.routing import sort_slots


class _Router(NamedTuple):
    logits: Tensor
    topk: int
    renormalize: bool


class _Choices(NamedTuple):
    weights: Tensor
    ids: Tensor


class _Experts(NamedTuple):
    w13: Weight
    w2: Weight
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    gating: Gating = Gating()

    def names(self) -> tuple[str, str]:
        return ("w13", "w2") if self.w13.format is None else ("w13_", "w2_")


def _by_kernels(
    call: PortableCall, out: Tensor, hidden: Tensor, routing: _Router | _Choices, experts: _Experts
) -> None:
    if isinstance(routing, _Router):
        logits, topk, renormalize = routing
        weights, ids = (hidden.new_empty(len(hidden), topk, dtype=dtype) for dtype in (torch.float32, torch.int32))
    else:
        logits, renormalize, weights, ids = None, False, routing.weights.contiguous(), routing.ids.contiguous()
    w13, w2 = (weight.for_kernels(call, name) for weight, name in zip(experts[:2], experts.names(), strict=True))
    activation, alpha, limit, up_offset, interleaved = experts.gating
    width = w13.codes.shape[1] // (1 if activation == "relu2" else 2)
    # In fp32, so that a gated product may pass float16's range.
    inner = (hidden.new_zeros if width % 8 else hidden.new_empty)(ids.numel(), width + -width % 8, dtype=torch.float32)
    call.launch(
        "expert_layer", out, whole_chunks(hidden), inner, logits, renormalize, ids, weights,
        *w13.arguments, experts.w13_bias, *w2.arguments, experts.w2_bias,
        GATINGS[activation], interleaved, alpha, limit if 0 < limit <= MAX_FLOAT else math.inf, up_offset,
    )  # fmt: skip


def _by_blas(call: PortableCall, out: Tensor, hidden: Tensor, routing: _Router | _Choices, experts: _Experts) -> None:
    weights, ids = torch.ops.ex.topk_softmax.default(*routing) if isinstance(routing, _Router) else routing
    w13, w2 = (weight.for_blas(call, name) for weight, name in zip(experts[:2], experts.names(), strict=True))
    tokens, topk = ids.shape

    def project(rows: Tensor, weight: Weight, expert: int, bias: Tensor | None) -> Tensor:
        product = rows.new_empty(len(rows), weight.codes.shape[1], dtype=torch.float32)
        return blas.multiply(call, product, rows, weight, expert, bias)

    _, sorted_slots, sizes = sort_slots(ids, len(w13.codes))
    slot_weights = weights.float().reshape(tokens * topk, 1)
    weighted = out.new_zeros(tokens * topk, out.shape[1])
    for expert, owned in expert_rows(call, "the routing", sizes):
        for slots in sorted_slots[owned].split(blas.PIECE_ROWS):
            inner = experts.gating.apply(project(hidden[slots // topk], w13, expert, experts.w13_bias))
            weighted[slots] = project(inner, w2, expert, experts.w2_bias).mul_(slot_weights[slots]).to(out.dtype)
    torch.sum(weighted.view(tokens, topk, -1), 1, out=out)


def _layer(call: PortableCall, hidden: Tensor, routing: _Router | _Choices, experts: _Experts) -> Any:
    if hidden.dtype == torch.float32:
        return NotImplemented
    if hidden.numel() > 0:
        rows = hidden.reshape(-1, hidden.shape[-1])
        slots = len(rows) * routing.topk if isinstance(routing, _Router) else routing.ids.numel()
        run = _by_blas if blas.takes_groups(call, slots, len(experts.w13.codes)) else _by_kernels
        run(call, call.outputs.view(rows.shape), rows, routing, experts)
    return call.outputs


def _plain(hidden: Tensor, w13: Tensor, w2: Tensor, *options: Any) -> _Experts:
    weights = Weight(hidden.dtype, None, w13), Weight(hidden.dtype, None, w2)
    if not options:
        return _Experts(*weights)
    activation, w13_bias, w2_bias, interleaved, alpha, limit, up_offset = options
    return _Experts(*weights, w13_bias, w2_bias, Gating(activation, alpha, limit, up_offset, interleaved))


def _packed(hidden: Tensor, operands: tuple[Any, ...], options: tuple[Any, ...]) -> _Experts:
    weights = Weight(hidden.dtype, *operands[:5]), Weight(hidden.dtype, *operands[5:])
    if not options:
        return _Experts(*weights)
    activation, w13_bias, w2_bias, *gating = options
    return _Experts(*weights, w13_bias, w2_bias, Gating(activation, *gating))


def _int4_operands(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    return "int4", *tensors[:3], None, "int4", *tensors[3:], None


@serves("fused_experts", "experts", LIMITS)
def fused_experts(call: PortableCall, hidden: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> Any:
    return _layer(call, hidden, _Choices(weights, ids), _plain(hidden, *rest))


@serves("fused_moe_forward", "experts", LIMITS)
def fused_moe_forward(call: PortableCall, hidden: Tensor, logits: Tensor, w13: Tensor, w2: Tensor, *rest: Any) -> Any:
    topk, _, renormalize, *options = rest
    return _layer(call, hidden, _Router(logits, topk, renormalize), _plain(hidden, w13, w2, *options))


@serves("moe_decode", "experts", LIMITS)
def moe_decode(call: PortableCall, hidden: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Any:
    return _layer(call, hidden, _Choices(weights[None], ids[None]), _plain(hidden, w13, w2))


@serves("fused_experts_quantized", "experts", LIMITS)
def fused_experts_quantized(call: PortableCall, hidden: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> Any:
    return _layer(call, hidden, _Choices(weights, ids), _packed(hidden, rest[:10], rest[10:]))


@serves("fused_moe_forward_quantized", "experts", LIMITS)
def fused_moe_forward_quantized(call: PortableCall, hidden: Tensor, logits: Tensor, *rest: Any) -> Any:
    return _layer(call, hidden, _Router(logits, *rest[10:12]), _packed(hidden, rest[:10], rest[12:]))


@serves("fused_experts_int4", "experts", LIMITS)
def fused_experts_int4(call: PortableCall, hidden: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> Any:
    return _layer(call, hidden, _Choices(weights, ids), _packed(hidden, _int4_operands(rest[:6]), rest[6:]))


@serves("fused_moe_forward_int4", "experts", LIMITS)
def fused_moe_forward_int4(call: PortableCall, hidden: Tensor, logits: Tensor, *rest: Any) -> Any:
    return _layer(call, hidden, _Router(logits, *rest[6:]), _packed(hidden, _int4_operands(rest[:6]), ()))
