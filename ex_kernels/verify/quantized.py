"""Checks of `linear` and of each weight format, against the float64 answer from the dequantised weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ex_kernels
from ex_kernels.quant import FORMATS, QuantizedWeight
from ex_kernels.verify.common import Check, Inputs, exact
from ex_kernels.verify.moe import BATCHES, EXPERTS, TOPK, Pairs, layer_answer, route

HIDDEN, INNER = 352, 160  # in groups of 128, the last is short
Op = Callable[..., Tensor]


def _packed(inputs: Inputs, format: str, *shape: int, small_groups: bool = False) -> QuantizedWeight:
    """Small groups come with zero points, if the format has them."""
    kind, weight = FORMATS[format], inputs.normal(*shape, scale=shape[-1] ** -0.5)
    if small_groups:
        return ex_kernels.quantize(weight, format, kind.group_sizes[0], symmetric=not kind.takes_zeros)
    return ex_kernels.quantize(weight, format)


def _linear(format: str | None, inputs: Inputs) -> Pairs:
    weight = _packed(inputs, format, INNER, HIDDEN) if format else inputs.normal(INNER, HIDDEN, scale=HIDDEN**-0.5)
    values, bias = exact(weight if isinstance(weight, Tensor) else weight.dequantize()), inputs.normal(INNER)
    for rows in BATCHES:
        x = inputs.normal(rows, HIDDEN)
        yield ex_kernels.linear(x, weight), exact(x) @ values.T
        yield ex_kernels.linear(x, weight, bias), exact(x) @ values.T + exact(bias)


def _grouped(inputs: Inputs) -> Pairs:
    for format in FORMATS:
        weights = _packed(inputs, format, 4, INNER, HIDDEN, small_groups=True)
        for counts in ([3, 0, 1, 9], [300, 0, 17, 130]):
            x = inputs.normal(sum(counts), HIDDEN)
            parts = zip(exact(x).split(counts), exact(weights.dequantize()), strict=True)
            answer = torch.cat([rows @ values.T for rows, values in parts])
            yield ex_kernels.group_gemm_quantized(x, *weights.operands, inputs.ints(counts)), answer


def _layer(format: str, run: Op, taken: slice, inputs: Inputs) -> Pairs:
    w13 = _packed(inputs, format, EXPERTS, 2 * INNER, HIDDEN)
    w2 = _packed(inputs, format, EXPERTS, HIDDEN, INNER, small_groups=True)
    dense = w13.dequantize(), w2.dequantize()
    operands = [*w13.operands][taken] + [*w2.operands][taken]
    for tokens in BATCHES:
        hidden, logits = inputs.normal(tokens, HIDDEN), inputs.normal(tokens, EXPERTS)
        yield run(inputs, hidden, logits, *operands), layer_answer(hidden, *route(logits), *dense)


def _routed(op: Op, inputs: Inputs, hidden: Tensor, logits: Tensor, *operands: Any) -> Tensor:
    weights, ids = route(logits)
    return op(hidden, weights.float().to(inputs.device), inputs.ints(ids), *operands)


def _routing(op: Op, inputs: Inputs, hidden: Tensor, logits: Tensor, *operands: Any) -> Tensor:
    return op(hidden, logits, *operands, TOPK)


_ALL, _INT4 = slice(None), slice(1, 4)  # the 4-bit ops take codes, scales and zeros
_FORWARD = partial(_routing, ex_kernels.fused_moe_forward_quantized)

CHECKS: dict[str, Check] = {
    "linear": partial(_linear, None),
    **{f"linear_quantized ({format})": partial(_linear, format) for format in FORMATS},
    "group_gemm_quantized": _grouped,
    **{f"fused_moe_forward_quantized ({format})": partial(_layer, format, _FORWARD, _ALL) for format in FORMATS},
    "fused_experts_quantized": partial(_layer, "mxfp4", partial(_routed, ex_kernels.fused_experts_quantized), _ALL),
    "fused_experts_int4": partial(_layer, "int4", partial(_routed, ex_kernels.fused_experts_int4), _INT4),
    "fused_moe_forward_int4": partial(_layer, "int4", partial(_routing, ex_kernels.fused_moe_forward_int4), _INT4),
}
