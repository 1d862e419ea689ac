"""The expert layer and its steps in plain PyTorch."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import functional

from ex_kernels._checks import Call
from ex_kernels.torch_tier.expert_layer import Gating, Projection, run_experts
from ex_kernels.torch_tier.gemm import Weights
from ex_kernels.torch_tier.routing import topk_softmax


def _take_rows(source: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """`source[rows]`, and the mask of the rows out of range, which hold anything."""
    missing = (rows < 0) | (rows >= len(source))
    return source[rows.long().masked_fill(missing, 0)], missing[:, None]


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    width = x.shape[-1] // 2
    return x[..., :width].float(), x[..., width:]


def moe_expand_input(call: Call, x: Tensor, src_dst: Tensor, dst_src: Tensor, topk: int) -> Tensor:
    call.values_between("dst_src", dst_src, -1, len(dst_src) - 1)
    rows, missing = _take_rows(x, dst_src // topk)
    return rows.masked_fill(missing, 0)


def silu_and_mul(call: Call, x: Tensor) -> Tensor:
    gate, up = _halves(x)
    return functional.silu(gate) * up


def gelu_and_mul(call: Call, x: Tensor, approximate: str) -> Tensor:
    gate, up = _halves(x)
    return functional.gelu(gate, approximate=approximate) * up


def moe_combine_result(call: Call, y: Tensor, weights: Tensor, src_dst: Tensor | None) -> Tensor:
    slot_weights = weights.float().reshape(len(y), 1)
    if src_dst is None:
        weighted = y.float() * slot_weights
    else:
        call.values_between("src_dst", src_dst, -1, len(y) - 1)
        rows, missing = _take_rows(y, src_dst)
        weighted = (rows.float() * slot_weights).masked_fill(missing, 0)
    return weighted.reshape(*weights.shape, y.shape[1]).sum(1)


def fused_experts(
    call: Call,
    hidden: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13: Weights,
    w2: Weights,
    activation: str = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float = 0.0,
    up_offset: float = 0.0,
) -> Tensor:
    first, second = Projection(w13, w13_bias), Projection(w2, w2_bias)
    gating = Gating(activation, alpha, limit, up_offset, interleaved)
    return run_experts(call, hidden, topk_weights, topk_ids, w13.shape[0], first, second, gating)


def fused_moe_forward(
    call: Call,
    hidden: Tensor,
    router_logits: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk: int,
    num_experts: int,
    renormalize: bool,
    *options: Any,
) -> Tensor:
    return fused_experts(call, hidden, *topk_softmax(call, router_logits, topk, renormalize), w13, w2, *options)


def moe_decode(
    call: Call, hidden: Tensor, w13: Tensor, w2: Tensor, expert_ids: Tensor, expert_weights: Tensor
) -> Tensor:
    token = hidden.reshape(1, hidden.shape[-1])
    return fused_experts(call, token, expert_weights[None], expert_ids[None], w13, w2).view(hidden.shape)
