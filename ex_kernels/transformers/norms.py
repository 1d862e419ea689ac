"""RMS norms. A class's name makes it a candidate; what it computes on trial inputs decides."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ex_kernels.transformers.common import Unsupported, agree, noise, note_fallback, obstacle, replace_forward, stand_in

_RMS_NORM = torch.ops.ex.rms_norm.default


class _Plan(NamedTuple):
    eps_name: str
    adds_one: bool  # multiplies by 1 + weight
    promotes: bool  # a weight of another dtype changes the result's


def is_norm(module: nn.Module) -> bool:
    return "RMSNorm" in type(module).__name__


def _normalize(x: Tensor, weight: Tensor, eps: float, adds_one: bool) -> Tensor:
    out = torch.empty_like(x)
    _RMS_NORM(out, x, weight.float() + 1 if adds_one else weight, eps)
    return out


def normalize(module: Any, x: Tensor) -> Tensor:
    """What a replaced norm computes, in the dtype of `x`."""
    plan = module._ex_plan
    return _normalize(x, module.weight, getattr(module, plan.eps_name), plan.adds_one)


def forward(self: Any, hidden_states: Tensor) -> Tensor:
    plan, weight = self._ex_plan, self.weight
    # Inductor fuses the model's own few lines with the residual sum or the rotary beside them, which saves launches.
    if not is_compiling():
        promotes = plan.promotes and weight.dtype != hidden_states.dtype
        reason = obstacle(hidden_states, weight) or ("its weight and input differ in dtype" if promotes else "")
        if not reason:
            return normalize(self, hidden_states)
        note_fallback("norm", reason)
    return type(self).forward(self, hidden_states)


def _eps_name(module: nn.Module) -> str | None:
    return next((name for name in ("variance_epsilon", "eps") if isinstance(vars(module).get(name), float)), None)


def eps_of(module: nn.Module) -> float:
    if (name := _eps_name(module)) is None:
        raise Unsupported("a norm has no eps")
    return getattr(module, name)


def _try(module: nn.Module) -> _Plan:
    own = type(module).forward
    if inspect.unwrap(own).__code__.co_argcount != 2:
        raise Unsupported("it takes a second input, such as a gate")
    eps_name = _eps_name(module)
    if eps_name is None or [(name, p.dim()) for name, p in module.named_parameters()] != [("weight", 1)]:
        raise Unsupported("it has no eps, or its parameters are not one weight vector")
    generator = torch.Generator().manual_seed(0)
    double, eps = stand_in(module, generator), getattr(module, eps_name)
    # Rows on the scale of eps show where it enters, and a mean other than 0 tells a layer norm apart.
    scales = torch.tensor([eps**0.5, 1, 1000], dtype=torch.float32, device="cpu")[:, None]
    x = (noise(generator, 2, 3, len(double.weight)) + 1) * scales
    try:
        theirs, promotes = own(double, x.clone()), own(double, x.bfloat16()).dtype != torch.bfloat16
    except Exception as error:
        raise Unsupported(f"its code fails on a trial input ({type(error).__name__})") from error
    for adds_one in (False, True):
        if agree(_normalize(x, double.weight, eps, adds_one), theirs):
            return _Plan(eps_name, adds_one, promotes)
    raise Unsupported("it is not an RMS norm times weight or 1 + weight")


def read_norm(module: nn.Module) -> _Plan:
    """Raises `Unsupported` unless it is an RMS norm. One that was replaced has had its trial."""
    return vars(module).get("_ex_plan") or _try(module)


def replace_norm(module: nn.Module) -> None:
    replace_forward(module, forward, _try(module))
