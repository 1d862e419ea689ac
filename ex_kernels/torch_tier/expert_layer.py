"""The loop over experts in plain PyTorch, for weights of any form."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ex_kernels._checks import Call
from ex_kernels.torch_tier.gemm import Weights, expert_rows, multiply
from ex_kernels.torch_tier.routing import sort_slots


class Gating(NamedTuple):
    """What turns the first product into the input of the second."""

    activation: str = "silu"
    alpha: float = 1.0
    limit: float = 0.0
    up_offset: float = 0.0
    interleaved: bool = False

    def apply(self, product: Tensor) -> Tensor:
        if self.activation == "relu2":
            return product.relu().square()
        width = product.shape[1] // 2
        gate, up = (product[:, ::2], product[:, 1::2]) if self.interleaved else (product[:, :width], product[:, width:])
        if 0 < self.limit <= torch.finfo(product.dtype).max:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.activation == "silu":
            gate = gate * (self.alpha * gate).sigmoid()
        else:
            gate = functional.gelu(gate, approximate="tanh" if self.activation == "gelu_tanh" else "none")
        return gate * (up + self.up_offset)


class Projection(NamedTuple):
    """`weights` is `[E, N, K]`, and `bias` is `[E, N]`."""

    weights: Weights
    bias: Tensor | None = None

    def apply(self, expert: int, rows: Tensor) -> Tensor:
        return multiply(rows, self.weights, expert, None if self.bias is None else self.bias[expert])


def run_experts(
    call: Call,
    hidden: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    experts: int,
    w13: Projection,
    w2: Projection,
    gating: Gating,
) -> Tensor:
    (tokens, topk), width = topk_ids.shape, hidden.shape[1]
    _, sorted_slots, sizes = sort_slots(topk_ids, experts)
    slot_weights = topk_weights.float().reshape(tokens * topk, 1)
    weighted = hidden.new_zeros(tokens * topk, width, dtype=torch.float32)
    for expert, owned in expert_rows(call, "the routing", sizes):
        slots = sorted_slots[owned]
        inner = gating.apply(w13.apply(expert, hidden[slots // topk]))
        weighted[slots] = w2.apply(expert, inner) * slot_weights[slots]
    return weighted.view(tokens, topk, width).sum(1)
