"""The ops on packed weights in plain PyTorch: those of 16-bit weights, which unpack a piece at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ex_kernels._checks import Call
from ex_kernels.quant.weight import QuantizedWeight
from ex_kernels.torch_tier import gemm, moe
from ex_kernels.torch_tier.routing import topk_softmax


def _weight(operands: Sequence[Any], x: Tensor) -> QuantizedWeight:
    format, codes, scales, zeros, global_scales = operands
    return QuantizedWeight.from_operands(format, codes, scales, zeros, global_scales, x.dtype)


def linear(call: Call, x: Tensor, *rest: Any) -> Tensor:
    *operands, bias, _ = rest
    return gemm.multiply(x, _weight(operands, x), 0, bias, x.dtype)


def group_gemm(call: Call, x: Tensor, *rest: Any) -> Tensor:
    *operands, counts, dst_src = rest
    return gemm.group_gemm(call, x, _weight(operands, x), counts, dst_src=dst_src)


def fused_experts(call: Call, hidden: Tensor, topk_weights: Tensor, topk_ids: Tensor, *rest: Any) -> Tensor:
    w13, w2 = _weight(rest[:5], hidden), _weight(rest[5:10], hidden)
    activation, w13_bias, w2_bias, *gating = rest[10:]
    return moe.fused_experts(
        call, hidden, topk_weights, topk_ids, w13, w2, activation, w13_bias, w2_bias, False, *gating
    )


def fused_moe_forward(call: Call, hidden: Tensor, router_logits: Tensor, *rest: Any) -> Tensor:
    return fused_experts(call, hidden, *topk_softmax(call, router_logits, *rest[10:12]), *rest[:10], *rest[12:])
