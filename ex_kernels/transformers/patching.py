"""`patch`: finds the modules that our ops can serve, switches them, and logs the outcome."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from ex_kernels.int4.layout import GROUP_SIZES
from ex_kernels.transformers import _compat
from ex_kernels.transformers.attention import UNKNOWN_MODEL, head_obstacle
from ex_kernels.transformers.common import NAME, PLAIN_TENSORS, Unsupported, logger
from ex_kernels.transformers.experts import is_experts, lay_out_rows, read_experts
from ex_kernels.transformers.int4_experts import Int4Experts, check_quantizable
from ex_kernels.transformers.masks import MODEL_TYPES
from ex_kernels.transformers.norms import is_norm, replace_norm
from ex_kernels.transformers.replay import StepChooser
from ex_kernels.transformers.rotary import replace_rotary
from ex_kernels.transformers.routers import is_router, replace_router

Model = TypeVar("Model", bound=nn.Module)


class _Report:
    """Counts modules by part, class and the reason why they were left, if they were."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str, str]] = Counter()

    def add(self, part: str, module: nn.Module, reason: str = "") -> None:
        self.counts[part, type(module).__name__, reason] += 1

    def attempt(self, part: str, module: nn.Module, replace: Callable[[Any], object]) -> bool:
        try:
            replace(module)
        except Unsupported as reason:
            self.add(part, module, str(reason))
            return False
        self.add(part, module)
        return True

    def log(self) -> None:
        for (part, kind, reason), count in self.counts.items():
            if reason:
                logger.warning("ex_kernels left the %s of %d %s, because %s.", part, count, kind, reason)
            else:
                logger.info("ex_kernels replaced the %s of %d %s.", part, count, kind)
        if all(reason for _, _, reason in self.counts):
            logger.warning("ex_kernels found nothing to replace in this model.")


def _check_attention(module: Any) -> None:
    if module.config.model_type not in MODEL_TYPES:
        raise Unsupported(UNKNOWN_MODEL)
    key_size = getattr(module, "qk_head_dim", None) or module.head_dim
    if reason := head_obstacle(key_size, getattr(module, "v_head_dim", key_size)):
        raise Unsupported(reason)


def _switch_attention(modules: list[Any], report: _Report) -> None:
    for module in modules:
        if not hasattr(module, "config"):
            report.add("attention", module, UNKNOWN_MODEL)
        elif report.attempt("attention", module, _check_attention):
            _compat.set_attention_implementation(module.config, NAME)
            report.attempt("rotary", module, replace_rotary)


def _switch_experts(modules: list[Any], report: _Report) -> None:
    for module in modules:
        if isinstance(module, Int4Experts):
            report.add("experts", module)
    modules = [module for module in modules if not isinstance(module, Int4Experts)]
    served = [module for module in modules if report.attempt("experts", module, read_experts)]
    for module in modules:
        if is_experts(module) and _compat.experts_implementation(module.config) != NAME:
            module._ex_fallback = _compat.experts_implementation(module.config) or "eager"
    for module in served:
        lay_out_rows(module)
        _compat.set_experts_implementation(module.config, NAME)


def _looks_like_experts(name: str, module: nn.Module) -> bool:
    return is_experts(module) or name.rpartition(".")[2] == "experts"


def _check_whole(module: nn.Module) -> None:
    if hasattr(module, "_ex_group") or type(read_experts(module).w13) not in PLAIN_TENSORS:
        raise Unsupported("it is sharded (quantise first, then call shard_experts)")


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "save_pretrained: the experts are in ex_kernels' 4-bit layout, which from_pretrained cannot read and would "
        "replace with random weights; save the model before patch(int4=True), or keep its state_dict()"
    )


def _guard_checkpoints(model: nn.Module) -> None:
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel) and any(isinstance(m, Int4Experts) for m in owner.modules()):
            vars(owner)["save_pretrained"] = _refuse_to_save


def _quantize_experts(model: nn.Module, group_size: int) -> None:
    if not isinstance(group_size, int) or group_size not in GROUP_SIZES:
        raise ValueError(f"patch: group_size has value {group_size!r}, but needs 32, 64 or 128")
    names = [n for n, m in model.named_modules() if _looks_like_experts(n, m) and not isinstance(m, Int4Experts)]
    if not names and not any(isinstance(module, Int4Experts) for module in model.modules()):
        raise ValueError(f"patch: int4=True, but this {type(model).__name__} has no experts")
    try:
        for name in names:
            _check_whole(model.get_submodule(name))
            check_quantizable(model.get_submodule(name), group_size)
        for name in names:  # by name, so that each layer's 16-bit weights are freed before the next is read
            model.set_submodule(name, Int4Experts.from_module(model.get_submodule(name), group_size))
    except Unsupported as reason:
        raise ValueError(f"patch: cannot quantise {name}, because {reason}") from None


def _switch_steps(model: nn.Module) -> None:
    for owner in model.modules():
        if (
            isinstance(owner, PreTrainedModel)
            and owner.can_generate()
            and _compat.attention_implementation(owner.config) == NAME
        ):
            vars(owner)["get_compiled_call"] = StepChooser(owner)


def patch(model: Model, *, int4: bool = False, group_size: int = 128) -> Model:
    """Switch a loaded model's experts, attention, norms, routers and rotary to our ops, in place, and return it.

    What our ops cannot compute exactly stays with the model's own code, as does any call that needs gradients. The
    logger `ex_kernels.transformers` says what was replaced (INFO) and what was left, with the reason (WARNING).

    Args:
        model: A transformers model, or a module that holds one, on any device.
        int4: Also quantise the experts to 4 bits, which frees their 16-bit weights.
        group_size: With `int4`, the weights that share a scale: 32, 64 or 128.
    """
    if not isinstance(model, nn.Module) or not any(isinstance(module, PreTrainedModel) for module in model.modules()):
        raise TypeError(f"patch: model has type {type(model).__name__}, but needs a transformers model")
    report = _Report()
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        if int4:
            _quantize_experts(model, group_size)
        _guard_checkpoints(model)
        _switch_experts([m for name, m in model.named_modules() if _looks_like_experts(name, m)], report)
        _switch_attention([m for m in model.modules() if type(m).__name__.endswith("Attention")], report)
        for module in model.modules():
            if is_router(module):
                report.attempt("routing", module, replace_router)
            elif is_norm(module):
                report.attempt("norm", module, replace_norm)
            elif type(module).__name__.endswith("DeltaNet"):
                report.add("attention", module, "it is linear attention")
    _switch_steps(model)
    report.log()
    return model
