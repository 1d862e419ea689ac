"""The "ex" entry of transformers' ExpertsInterface."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ex_kernels.routing import MAX_EXPERTS, MAX_TOPK
from ex_kernels.transformers import _compat
from ex_kernels.transformers.common import Unsupported, agree, noise, note_fallback, obstacle
from ex_kernels.transformers.expert_storage import lay_out_rows

_FUSED_EXPERTS = torch.ops.ex.fused_experts.default
_FUSED_MOE_FORWARD = torch.ops.ex.fused_moe_forward.default
_DECODE_TOKENS = 256  # up to here, a compiled call is taken for a decode step


class ExpertWeights(NamedTuple):
    """The arguments of `fused_experts` that belong to the module. Nothing is copied."""

    w13: Tensor
    w2: Tensor
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    interleaved: bool = False
    activation: str = "silu"
    alpha: float = 1.0
    limit: float = 0.0
    up_offset: float = 0.0


def is_experts(module: nn.Module) -> bool:
    """Whether the module goes through an ExpertsInterface."""
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def find_experts(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """By name, those that our ops may serve and those that only look like them. An adapter's wrapper is one."""
    return ((name, m) for name, m in model.named_modules() if is_experts(m) or name.rpartition(".")[2] == "experts")


def is_sharded(module: nn.Module) -> bool:
    return hasattr(module, "_ex_group") or any(hasattr(p, "_local_tensor") for p in module.parameters())


def _read(module: Any) -> ExpertWeights | str:
    if not module.has_gate:
        return "the experts have no gate"
    if getattr(module, "has_post_expert_norm", False):
        return "each expert ends in a norm"
    w13, w2 = module.gate_up_proj, module.down_proj
    if not isinstance(w13, Tensor) or w13.dim() != 3 or w13.element_size() == 1 or not w13.is_floating_point():
        return "the experts are quantised in another library's format"
    if w13.shape[0] > MAX_EXPERTS:
        return f"there are more than {MAX_EXPERTS} experts"
    if module.is_transposed:
        w13, w2 = w13.mT, w2.mT
    w13_bias, w2_bias = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else (None, None)
    gating = _compat.gating_of(module)
    if gating == "gpt_oss" and module.limit > 0:
        return ExpertWeights(w13, w2, w13_bias, w2_bias, True, "silu", module.alpha, module.limit, 1.0)
    if gating != "plain":
        return "the experts have a gating function of their own"
    activation = "silu" if module.act_fn is nn.functional.silu else _compat.ACTIVATIONS.get(type(module.act_fn))
    if activation is None:
        return "the activation is not SiLU or GELU"
    return ExpertWeights(w13, w2, w13_bias, w2_bias, False, activation)


def check_experts(module: nn.Module) -> ExpertWeights:
    """As `read_experts`, without the trial."""
    weights = _read(module) if is_experts(module) else "it does not use transformers' ExpertsInterface"
    if isinstance(weights, str):
        raise Unsupported(weights)
    return weights


def _try(module: Any) -> None:
    """Runs a few narrow experts of the module's kind through our op and through transformers' own code."""
    generator, double = torch.Generator().manual_seed(0), copy.copy(module)
    count, hidden, width = 3, 16, 8
    values = {
        "gate_up_proj": noise(generator, count, 2 * width, hidden),
        "down_proj": noise(generator, count, hidden, width),
    }
    if module.is_transposed:
        values = {name: matrix.mT for name, matrix in values.items()}
    if module.has_bias:
        values |= {
            "gate_up_proj_bias": noise(generator, count, 2 * width),
            "down_proj_bias": noise(generator, count, hidden),
        }
    values["down_proj"] /= 256  # gates pass gpt-oss's clamp, and results stay near 1
    vars(double).update(num_experts=count, _parameters=values)
    ids = torch.arange(12, device="cpu").view(6, 2) % count
    x, weights = noise(generator, 6, hidden), noise(generator, 6, 2)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            ours = _run(check_experts(double), x, ids, weights)
            theirs = _compat.experts_function(double, "batched_mm")(double, x, ids, weights)
    except Exception as error:
        raise Unsupported(f"a trial input fails ({error})") from error
    if not agree(ours, theirs):
        raise Unsupported("its own code gives another result for a trial input")


def read_experts(module: nn.Module) -> ExpertWeights:
    """The weights and gating of a stock experts module. Raises `Unsupported` if `fused_experts` cannot match it."""
    weights = check_experts(module)
    _try(module)
    return weights


def _run(experts: ExpertWeights, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return _FUSED_EXPERTS(
        hidden, weights, ids, experts.w13, experts.w2, activation=experts.activation, w13_bias=experts.w13_bias,
        w2_bias=experts.w2_bias, interleaved=experts.interleaved, alpha=experts.alpha, limit=experts.limit,
        up_offset=experts.up_offset,
    )  # fmt: skip


def _in_rows(module: Any) -> ExpertWeights:
    experts = check_experts(module)
    if module.is_transposed and not experts.w13.stride(2) == experts.w2.stride(2) == 1:
        lay_out_rows(module)
        return check_experts(module)
    return experts


def run_experts(module: nn.Module, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """`fused_experts`, for a module and a call that are known to suit it."""
    return _run(_in_rows(module), hidden, ids, weights)


def run_routed_experts(module: nn.Module, hidden: Tensor, logits: Tensor, topk: int, renormalize: bool) -> Tensor:
    """`run_experts`, with softmax routing in the same launch."""
    experts = _in_rows(module)
    return _FUSED_MOE_FORWARD(
        hidden, logits, experts.w13, experts.w2, topk, experts.w13.shape[0], renormalize,
        activation=experts.activation, w13_bias=experts.w13_bias, w2_bias=experts.w2_bias,
        interleaved=experts.interleaved, alpha=experts.alpha, limit=experts.limit, up_offset=experts.up_offset,
    )  # fmt: skip


def _own_forward(module: Any, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    name = getattr(module, "_ex_fallback", "grouped_mm")
    if name == "grouped_mm" and hidden.is_cuda and is_compiling() and not torch.is_grad_enabled():
        name = "batched_mm" if hidden.shape[0] <= _DECODE_TOKENS else name  # as `generate` does: it never synchronises
    if hasattr(module, "_ex_local_ids"):  # not all of transformers' code can skip another rank's expert
        weights, ids = weights.masked_fill(ids == module.num_experts, 0), ids % module.num_experts
    return _compat.experts_function(module, name)(module, hidden, ids, weights)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """`fused_experts`, or the model's own code for a call that it cannot match."""
    experts = module.__dict__.get("_ex_left") or _read(module)
    if isinstance(experts, str):
        reason = experts
    elif top_k_index.shape[-1] > MAX_TOPK:
        reason = f"a token has more than {MAX_TOPK} experts"
    elif reason := obstacle(hidden_states, *experts[:4], matrix=True) or obstacle(top_k_weights):
        pass
    elif not module.is_transposed or experts.w13.stride(2) == experts.w2.stride(2) == 1:
        return _run(experts, hidden_states, top_k_index, top_k_weights)
    elif is_compiling():
        reason = "transposed experts must be reordered first (call patch, or run the model once, before compiling)"
    else:
        lay_out_rows(module)
        return experts_forward(module, hidden_states, top_k_index, top_k_weights)
    note_fallback("experts", reason)
    return _own_forward(module, hidden_states, top_k_index, top_k_weights)
