"""A layer's second block: a gated MLP, or routed experts with or without a shared one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ex_kernels.routing import MAX_TOPK
from ex_kernels.transformers import _compat
from ex_kernels.transformers.common import NAME, Unsupported, child
from ex_kernels.transformers.experts import check_experts, run_experts, run_routed_experts
from ex_kernels.transformers.families import Family
from ex_kernels.transformers.layers.experts import PackedExperts, QuantizedExperts
from ex_kernels.transformers.layers.norms import RmsNorm
from ex_kernels.transformers.layers.projections import gated_project, project
from ex_kernels.transformers.layers.routing import ROUTINGS
from ex_kernels.transformers.norms import eps_of
from ex_kernels.transformers.offload.module import HostExperts
from ex_kernels.transformers.routers import renormalizes

_TOPK_SOFTMAX = torch.ops.ex.topk_softmax.default
_RMS_NORM = torch.ops.ex.rms_norm.default


class FeedForward(Protocol):
    @property
    def projections(self) -> tuple[nn.Module, ...]:
        """The linear layers that read the normed input."""

    def __call__(self, normed: Tensor, total: Tensor, projected: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        """The block's output, as one or two terms. `total` is the residual stream before the norm."""


class Mlp:
    def __init__(self, module: Any) -> None:
        joined = child(module, "gate_up_proj", "input_linear")
        self.projections: tuple[nn.Module, ...] = (module.gate_proj, module.up_proj) if joined is None else (joined,)
        self.down = child(module, "down_proj", "output_linear")
        self.activation = _compat.ACTIVATIONS.get(type(child(module, "act_fn", "activation_fn", "activation")))
        if self.activation is None:
            raise Unsupported("the activation is not SiLU or GELU")

    def finish(self, projected: Sequence[Tensor], row_gate: Tensor | None = None) -> Tensor:
        gate, up = projected if len(projected) == 2 else projected[0].chunk(2, 1)
        return gated_project(self.down, up, gate, activation=self.activation, row_gate=row_gate)

    def __call__(self, normed: Tensor, total: Tensor, projected: Sequence[Tensor]) -> tuple[Tensor, None]:
        return self.finish(projected), None


class Experts:
    """An experts module: stock or packed, whole or this rank's share."""

    def __init__(self, module: Any, topk: int) -> None:
        self.module, self.topk = module, topk
        self.is_packed, self.is_share = isinstance(module, PackedExperts), "_ex_group" in vars(module)
        can_route = not self.is_packed or (isinstance(module, QuantizedExperts) and module.w13_order is None)
        self.routes = module.routes if isinstance(module, HostExperts) else can_route and not self.is_share
        if topk > MAX_TOPK:
            raise Unsupported(f"a token has more than {MAX_TOPK} experts")
        if not self.is_packed:
            if reason := vars(module).get("_ex_left"):
                raise Unsupported(reason)
            check_experts(module)
            if _compat.experts_implementation(module.config) != NAME:
                raise Unsupported("its experts are switched to another implementation")

    def run(self, hidden: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if self.is_packed or self.is_share:  # a share's hooks renumber the ids, and sum over the ranks
            return self.module(hidden, ids, weights)
        return run_experts(self.module, hidden, ids, weights)

    def route_and_run(self, hidden: Tensor, logits: Tensor, renormalize: bool) -> Tensor:
        """With softmax routing, which the experts' own launch does if it can."""
        if not self.routes:
            return self.run(hidden, *_TOPK_SOFTMAX(logits, self.topk, renormalize))
        if self.is_packed:
            return self.module.route_and_run(hidden, logits, self.topk, renormalize)
        return run_routed_experts(self.module, hidden, logits, self.topk, renormalize)


class Moe:
    """A shared expert's output is the second term, so that the next norm adds it."""

    def __init__(self, block: Any, shared: nn.Module | None, family: Family, dtype: torch.dtype) -> None:
        self.block, self.router = block, child(block, "gate", "router")
        self.routing = None if family.routing == "softmax" else ROUTINGS[family.routing]
        self.experts = Experts(block.experts, self.router.top_k)
        self.scores = self.router._modules.get("wg", self.router)
        self.is_wide = family.wide_router or self.scores.weight.dtype != dtype
        self.shared = None if shared is None else Mlp(shared)
        self.row_gate = child(block, "shared_expert_gate")
        # What stays in 16 bits in a packed model comes first, so one launch takes all of it.
        unpacked = (None if self.is_wide else self.scores, self.row_gate)
        self.projections: tuple[nn.Module, ...] = tuple(linear for linear in unpacked if linear is not None)
        self.first_shared = len(self.projections)
        if self.shared is not None:
            self.projections += self.shared.projections

    def _wide_logits(self, normed: Tensor) -> Tensor:
        bias = self.scores._parameters.get("bias")
        return nn.functional.linear(normed.float(), self.scores.weight.float(), None if bias is None else bias.float())

    def __call__(self, normed: Tensor, total: Tensor, projected: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        logits = self._wide_logits(normed) if self.is_wide else projected[0]
        if self.routing is None:
            routed = self.experts.route_and_run(normed, logits, renormalizes(self.router))
        else:
            routed = self.experts.run(normed, *self.routing(logits, self.router, self.block))
        if self.shared is None:
            return routed, None
        row_gate = None if self.row_gate is None else projected[self.first_shared - 1][:, 0]
        return routed, self.shared.finish(projected[self.first_shared :], row_gate)


class Gemma4Moe:
    """An MLP beside experts. The router and the experts each norm the stream anew, and each output is normed."""

    def __init__(self, layer: Any) -> None:
        self.mlp, self.router = Mlp(layer.mlp), layer.router
        self.experts = Experts(layer.experts, layer.config.top_k_experts)
        self.projections, self.router_eps = self.mlp.projections, eps_of(layer.router.norm)
        self.before_experts = RmsNorm(layer.pre_feedforward_layernorm_2)
        self.after_mlp = RmsNorm(layer.post_feedforward_layernorm_1)
        self.after_experts = RmsNorm(layer.post_feedforward_layernorm_2)

    def __call__(self, normed: Tensor, total: Tensor, projected: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        router, wide = self.router, torch.empty_like(total)
        _RMS_NORM(wide, total, router.scale, self.router_eps)
        logits = project(router.proj, wide.mul_(router.scalar_root_size).to(normed.dtype))
        weights, ids = _TOPK_SOFTMAX(logits, self.experts.topk, True)
        _RMS_NORM(wide, total, self.before_experts.weight, self.before_experts.eps)
        routed = self.experts.run(wide.to(normed.dtype), weights * router.per_expert_scale[ids], ids)
        return self.after_mlp.normalize(self.mlp.finish(projected)), self.after_experts.normalize(routed)


def feed_forward_of(layer: Any, family: Family, dtype: torch.dtype) -> FeedForward:
    if family.routing == "gemma4" and layer.enable_moe_block:
        return Gemma4Moe(layer)
    block = child(layer, "mlp", "block_sparse_moe")
    if "experts" not in block._modules:
        return Mlp(block)
    shared = child(block, "shared_expert", "shared_experts", "shared_mlp") or child(layer, "shared_mlp")
    return Moe(block, shared, family, dtype)
