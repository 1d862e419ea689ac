"""Routers: one projection, then `topk_softmax` or `grouped_topk`. Each is tried against its own code first."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ex_kernels.routing import MAX_EXPERTS, MAX_TOPK
from ex_kernels.transformers.common import Unsupported, agree, noise, note_fallback, obstacle, replace_forward, stand_in
from ex_kernels.transformers.families import Family

_TOPK_SOFTMAX_OUT = torch.ops.ex.topk_softmax.out
_GROUPED_TOPK = torch.ops.ex.grouped_topk.default


class _Plan(NamedTuple):
    """The trial finds the last two."""

    grouped: bool = False
    ids_first: bool = False  # returns (ids, weights, logits), not (logits, weights, ids)
    wide_logits: bool = False  # returns them in float32


def is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Router")


def renormalizes(router: Any) -> bool:
    return bool(router.__dict__.get("norm_topk_prob", True))


def _route(router: Any, plan: _Plan, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The ids are int64, like the model's own, so any experts code can follow. The weights stay in float32."""
    if hidden.dim() != 2:
        hidden = hidden.flatten(0, -2)
    renormalize = renormalizes(router)
    if plan.grouped:
        logits = nn.functional.linear(hidden.float(), router.weight.float())
        weights, ids = _GROUPED_TOPK(
            logits, router.top_k, router.num_group, router.topk_group, renormalize,
            bias=router.e_score_correction_bias, scale=router.routed_scaling_factor,
        )  # fmt: skip
        return logits, weights, ids.long()
    logits = nn.functional.linear(hidden, router.weight, router._parameters.get("bias"))
    shape = (logits.shape[0], router.top_k)
    weights, ids = logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)
    _TOPK_SOFTMAX_OUT(weights, ids, torch.empty_like(ids), logits, renormalize)
    if plan.wide_logits:
        logits = logits.float()
    return (ids, weights, logits) if plan.ids_first else (logits, weights, ids)


def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if reason := obstacle(hidden_states, self.weight, self._parameters.get("bias")):
        note_fallback("routing", reason)
        return type(self).forward(self, hidden_states)
    return _route(self, self._ex_plan, hidden_states)


def _by_expert(outputs: tuple[Tensor, ...], plan: _Plan) -> Tensor:
    """Logits and weights side by side, whatever the order of a token's choices."""
    logits, weights, ids = outputs[::-1] if plan.ids_first else outputs
    return torch.cat([logits, torch.zeros_like(logits).scatter(1, ids, weights)])


def replace_router(module: Any, family: Family | None) -> None:
    plan = _Plan(grouped=hasattr(module, "num_group"))
    if family is None or family.routing != ("sigmoid" if plan.grouped else "softmax") or not hasattr(module, "top_k"):
        raise Unsupported("it is not a known router")
    if module.top_k > MAX_TOPK or module.weight.shape[0] > MAX_EXPERTS:
        raise Unsupported(f"it has more than {MAX_EXPERTS} experts or chooses more than {MAX_TOPK}")
    generator = torch.Generator().manual_seed(0)
    double = stand_in(module, generator)
    width = double.weight.shape[1]
    hidden = noise(generator, 16, width) * width**-0.5
    try:
        outputs = type(module).forward(double, hidden)
        plan = plan._replace(ids_first=not outputs[0].is_floating_point())
        ours, theirs = _by_expert(_route(double, plan, hidden), plan), _by_expert(outputs, plan)
        double._parameters.update({name: t.bfloat16() for name, t in double._parameters.items() if t is not None})
        logits = type(module).forward(double, hidden.bfloat16())[2 if plan.ids_first else 0]
        plan = plan._replace(wide_logits=logits.dtype == torch.float32)
    except Exception as error:
        raise Unsupported(f"a trial input fails ({error})") from error
    if not agree(ours, theirs):
        raise Unsupported("it routes a trial input differently")
    replace_forward(module, forward, plan)
