"""The modules that stand in for a transformers experts module once its weights are packed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ex_kernels._checks import Call, refuse_grad
from ex_kernels.quant import QuantizedWeight
from ex_kernels.torch_tier.expert_layer import Gating
from ex_kernels.transformers.layers.packed import PackedModule, Projection

_FUSED_EXPERTS = torch.ops.ex.fused_experts_quantized.default
_FUSED_MOE_FORWARD = torch.ops.ex.fused_moe_forward_quantized.default
_GROUP_GEMM = torch.ops.ex.group_gemm_quantized.default
_GEN_IDX = torch.ops.ex.moe_gen_idx.default
_COMBINE = torch.ops.ex.moe_combine_result.default
_GATHERED_VALUES = 2**24  # at a time: each needs an index of 8 bytes


class PackedExperts(PackedModule):
    """Has the interface of transformers' experts. The keyword arguments are those of `fused_experts`."""

    def __init__(
        self,
        weights: dict[str, QuantizedWeight],
        others: dict[str, Tensor | None],
        *,
        activation: str = "silu",
        alpha: float = 1.0,
        limit: float = 0.0,
        up_offset: float = 0.0,
    ) -> None:
        super().__init__(weights)
        self.num_experts = len(weights["w2_"].codes)
        self.activation, self.alpha, self.limit, self.up_offset = activation, alpha, limit, up_offset
        for name, tensor in others.items():
            self.register_buffer(name, None if tensor is None else tensor.detach())

    @property
    def w2(self) -> QuantizedWeight:
        return self.weight_at("w2_")

    def projections(self) -> tuple[Projection, Projection, Projection]:
        """Gate, up and down."""
        raise NotImplementedError

    def _projection(self, prefix: str) -> Projection:
        return Projection(self.weight_at(prefix), self._buffers.get(prefix + "order"), self._buffers[prefix + "bias"])

    def extra_repr(self) -> str:
        return ", ".join(f"{prefix[:-1]}={self.weight_at(prefix)}" for prefix in self.formats)

    def _run(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        raise NotImplementedError

    def _run_in_pieces(self, run: Any, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """For the ways that copy a row for each slot, so that their scratch does not grow with the prompt."""
        tokens = max(1, _GATHERED_VALUES // (ids.shape[1] * hidden.shape[1]))
        if len(hidden) <= tokens:
            return run(hidden, ids, weights)
        pieces = zip(hidden.split(tokens), ids.split(tokens), weights.split(tokens), strict=True)
        return torch.cat([run(*piece) for piece in pieces])

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if torch.is_grad_enabled():  # there are no 16-bit weights left to fall back on
            refuse_grad(type(self).__name__, hidden_states=hidden_states, top_k_weights=top_k_weights)
        if hidden_states.dtype != self.dtype:  # as under autocast
            return self._run(hidden_states.to(self.dtype), top_k_index, top_k_weights).to(hidden_states.dtype)
        return self._run(hidden_states, top_k_index, top_k_weights)


class QuantizedExperts(PackedExperts):
    """`fused_experts_quantized`.

    Args:
        w13: `[E, 2I, H]`, gate rows first.
        w2: `[E, H, I]`.
        w13_order: `[E, H]`, the input that each column of `w13` multiplies (act-order).
    """

    w13_order: Tensor | None

    def __init__(
        self,
        w13: QuantizedWeight,
        w2: QuantizedWeight,
        *,
        w13_bias: Tensor | None = None,
        w2_bias: Tensor | None = None,
        w13_order: Tensor | None = None,
        **gating: Any,
    ) -> None:
        experts, hidden, width = w2.shape
        if w13.shape != (experts, 2 * width, hidden):
            needs = f"shape {[experts, 2 * width, hidden]}, to go with w2"
            Call("QuantizedExperts").refuse("w13", f"shape {list(w13.shape)}", needs)
        others = {"w13_bias": w13_bias, "w2_bias": w2_bias, "w13_order": w13_order}
        super().__init__({"w13_": w13, "w2_": w2}, others, **gating)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "formats" not in state:  # pickled by release 0.1
            state |= {"formats": {"w13_": "int4", "w2_": "int4"}, "dtype": state["_buffers"]["w2_scales"].dtype}
            state["_buffers"].update(w13_global_scales=None, w2_global_scales=None, w13_order=None)
        super().__setstate__(state)

    @property
    def w13(self) -> QuantizedWeight:
        return self.weight_at("w13_")

    def projections(self) -> tuple[Projection, Projection, Projection]:
        w13, width = self._projection("w13_"), self.w2.shape[2]
        return w13.select(1, slice(width)), w13.select(1, slice(width, None)), self._projection("w2_")

    def _run_fused(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        own = self._buffers
        return _FUSED_EXPERTS(
            hidden, weights, ids, *self.operands("w13_"), *self.operands("w2_"), activation=self.activation,
            w13_bias=own["w13_bias"], w2_bias=own["w2_bias"], alpha=self.alpha, limit=self.limit,
            up_offset=self.up_offset,
        )  # fmt: skip

    def route_and_run(self, hidden: Tensor, logits: Tensor, topk: int, renormalize: bool) -> Tensor:
        """With softmax routing in the same launch. Not for experts that have a `w13_order`."""
        own = self._buffers
        return _FUSED_MOE_FORWARD(
            hidden, logits, *self.operands("w13_"), *self.operands("w2_"), topk, renormalize,
            activation=self.activation, w13_bias=own["w13_bias"], w2_bias=own["w2_bias"], alpha=self.alpha,
            limit=self.limit, up_offset=self.up_offset,
        )  # fmt: skip

    def _run_gathered(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Each slot becomes a token of its own, with its inputs in its expert's order."""
        assert self.w13_order is not None
        (tokens, topk), size = ids.shape, hidden.shape[1]
        columns = self.w13_order.index_select(0, ids.flatten().clamp(0, self.num_experts - 1))
        rows = hidden.gather(1, columns.view(tokens, topk * size)).view(tokens * topk, size)
        slots = self._run_fused(rows, ids.reshape(-1, 1), weights.reshape(-1, 1))
        return slots.view(tokens, topk, size).sum(1, dtype=hidden.dtype)  # which adds in fp32

    def _run(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self._buffers["w13_order"] is None:
            return self._run_fused(hidden, ids, weights)
        return self._run_in_pieces(self._run_gathered, hidden, ids, weights)


class SplitExperts(PackedExperts):
    """Three grouped products, for gate and up that cannot be one weight: their orders or their formats differ."""

    def __init__(self, gate: Projection, up: Projection, down: Projection, **gating: Any) -> None:
        parts = {"w1_": gate, "w3_": up, "w2_": down}
        others = {f"{prefix}bias": part.bias for prefix, part in parts.items()}
        others |= {"w1_order": gate.order, "w3_order": up.order}
        super().__init__({prefix: part.weight for prefix, part in parts.items()}, others, **gating)

    def projections(self) -> tuple[Projection, Projection, Projection]:
        return self._projection("w1_"), self._projection("w3_"), self._projection("w2_")

    def _multiply(self, prefix: str, rows: Tensor, experts: Tensor, counts: Tensor, factors: Any = 1) -> Tensor:
        order, bias = self._buffers.get(prefix + "order"), self._buffers[prefix + "bias"]
        if order is not None:
            rows = rows.gather(1, order.index_select(0, experts))
        product = _GROUP_GEMM(rows, *self.operands(prefix), counts).float() * factors
        return product if bias is None else product + bias.index_select(0, experts)

    def _run_steps(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        row_of_slot, slot_of_row, counts, _ = _GEN_IDX(ids, self.num_experts)
        slots = slot_of_row.clamp(min=0)  # no slot reads an unused row
        experts = ids.flatten().index_select(0, slots).clamp(0, self.num_experts - 1)
        rows = hidden.index_select(0, slots // ids.shape[1])
        gate_and_up = torch.cat([self._multiply(prefix, rows, experts, counts) for prefix in ("w1_", "w3_")], 1)
        inner = Gating(self.activation, self.alpha, self.limit, self.up_offset).apply(gate_and_up)
        # Real models' products and unweighted outputs pass the range of float16, so each row is scaled to 1.
        peaks = inner.abs().amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        outputs = self._multiply("w2_", (inner / peaks).to(hidden.dtype), experts, counts, peaks)
        return _COMBINE(outputs, weights, row_of_slot).to(hidden.dtype)

    def _run(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self._run_in_pieces(self._run_steps, hidden, ids, weights)
