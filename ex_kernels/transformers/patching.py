"""`patch`: finds the modules that our ops can serve, switches them, and logs the outcome."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from ex_kernels.transformers import _compat, generation
from ex_kernels.transformers.attention import UNKNOWN_MODEL, head_obstacle
from ex_kernels.transformers.cache_dtype import check_cache_dtype, narrow_caches
from ex_kernels.transformers.common import NAME, Unsupported, logger
from ex_kernels.transformers.expert_storage import check_convertible, convert, input_dtype, lay_out_rows
from ex_kernels.transformers.experts import find_experts, is_experts, is_sharded, read_experts
from ex_kernels.transformers.families import FAMILIES, UNKNOWN_FAMILY, family_of
from ex_kernels.transformers.guards import guard, refuse_to_save
from ex_kernels.transformers.layers.experts import PackedExperts
from ex_kernels.transformers.layers.forward import forward_of
from ex_kernels.transformers.layers.installing import new_stack, release_layers, replace_layer, text_models
from ex_kernels.transformers.norms import is_norm, replace_norm
from ex_kernels.transformers.offload.model import pools_of, take_turns
from ex_kernels.transformers.quantizing import quantize_experts, quantize_layers
from ex_kernels.transformers.rotary import replace_rotary
from ex_kernels.transformers.routers import is_router, replace_router

Model = TypeVar("Model", bound=nn.Module)
_refuse_to_save = refuse_to_save  # the name in models that 0.1 pickled


class _Report:
    """Counts modules by part, class and the reason why they were left, if they were."""

    def __init__(self) -> None:
        self.outcomes: list[tuple[str, nn.Module, str]] = []

    def add(self, part: str, module: nn.Module, reason: str = "") -> None:
        self.outcomes.append((part, module, reason))

    def attempt(self, part: str, module: nn.Module, replace: Callable[[Any], object]) -> bool:
        try:
            replace(module)
        except Unsupported as reason:
            self.add(part, module, str(reason))
            return False
        self.add(part, module)
        return True

    def log(self) -> None:
        """The parts of a layer that is ours run only if it falls back, so they are not listed."""
        layers = [module for part, module, reason in self.outcomes if part == "forward" and not reason]
        inside = {module for layer in layers for module in layer.modules()} - set(layers)
        counts = Counter((part, type(m).__name__, reason) for part, m, reason in self.outcomes if m not in inside)
        for (part, kind, reason), count in counts.items():
            if reason:
                logger.warning("ex_kernels left the %s of %d %s, because %s.", part, count, kind, reason)
            else:
                logger.info("ex_kernels replaced the %s of %d %s.", part, count, kind)
        if all(reason for _, _, reason in counts):
            logger.warning("ex_kernels found nothing to replace in this model.")


def _check_attention(module: Any) -> None:
    if family_of(module.config) is None:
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
        elif (family := family_of(module.config)) and family.attention == "latent":
            _compat.set_attention_implementation(module.config, NAME)  # for the masks that our layers take


def _prepare_experts(module: Any, dtype: torch.dtype) -> None:
    vars(module).pop("_ex_left", None)
    try:
        read_experts(module)
        check_convertible(module, dtype)
    except Unsupported as reason:
        vars(module)["_ex_left"] = str(reason)  # the layers share the config that switches them
        raise
    convert(module, dtype)
    lay_out_rows(module)


def _switch_experts(model: nn.Module, report: _Report) -> None:
    served = []
    for name, module in find_experts(model):
        if isinstance(module, PackedExperts):
            report.add("experts", module)
            continue
        if hasattr(module, "base_layer"):  # an adapter's wrapper; the experts in it come next
            continue
        if is_experts(module) and (own := _compat.experts_implementation(module.config)) != NAME:
            module._ex_fallback = own or "eager"
        if report.attempt("experts", module, partial(_prepare_experts, dtype=input_dtype(model, name))):
            served.append(module)
    for module in served:
        _compat.set_experts_implementation(module.config, NAME)


def _switch_small_parts(model: nn.Module, report: _Report) -> None:
    families = {part: FAMILIES[text.config.model_type] for text in text_models(model) for part in text.modules()}
    for module in model.modules():
        if is_router(module):
            report.attempt("routing", module, partial(replace_router, family=families.get(module)))
        elif is_norm(module) and forward_of(module):
            report.add("norm", module)
        elif is_norm(module):
            report.attempt("norm", module, replace_norm)
        elif type(module).__name__.endswith("DeltaNet"):
            report.add("attention", module, "it is linear attention")
        elif type(module).__name__.endswith("DecoderLayer") and module not in families:
            report.add("forward", module, UNKNOWN_FAMILY)


def _switch_layers(model: nn.Module, report: _Report) -> None:
    for text in text_models(model):
        stack = new_stack(text)
        for index, module in enumerate(text.layers):
            report.attempt("forward", module, partial(replace_layer, stack=stack, index=index))


def _note_unshared_experts(model: nn.Module) -> None:
    """From 5.25, transformers' tensor-parallel plans leave the experts out."""
    ranks = max(owner.tp_size or 1 for owner in model.modules() if isinstance(owner, PreTrainedModel))
    if ranks > 1 and (whole := [module for _, module in find_experts(model) if not is_sharded(module)]):
        logger.warning(
            "ex_kernels found all experts of %d layers on each of %d ranks, because transformers' plan leaves them "
            'out. Call shard_experts(model, by="width") to share them.', len(whole), ranks,
        )  # fmt: skip


def patch(
    model: Model,
    *,
    int4: bool = False,
    group_size: int = 128,
    quantize: str | None = None,
    cache_dtype: str | None = None,
) -> Model:
    """Switch a loaded model's decoder layers to our ops, in place, and return it.

    A layer or a call that ours cannot compute exactly, such as one that needs gradients, runs the model's own layer,
    with those of its experts, attention, norms, router and rotary replaced that can be. The logger
    `ex_kernels.transformers` says what was replaced (INFO) and what was left, with the reason (WARNING).

    Args:
        model: A transformers model, or a module that holds one, on any device.
        int4: Also quantise the experts to 4 bits, which frees their 16-bit weights.
        group_size: The weights that share a scale: 32, 64 or 128. "mxfp4" and "nvfp4" have their own.
        quantize: "int4", "int8", "fp8", "mxfp4" or "nvfp4" rounds the experts and the decoder layers' linear layers.
        cache_dtype: "fp8" has `generate` and `generate_batch` cache keys and values in 8 bits, from now on.
    """
    if not isinstance(model, nn.Module) or not any(isinstance(module, PreTrainedModel) for module in model.modules()):
        raise TypeError(f"patch: model has type {type(model).__name__}, but needs a transformers model")
    if int4 and quantize is not None:
        raise ValueError("patch: int4=True rounds the experts alone, and quantize the linear layers too; pass one")
    check_cache_dtype("patch", cache_dtype)
    if cache_dtype is not None:
        narrow_caches(model)
    if (int4 or quantize is not None) and pools_of(model):
        logger.warning("ex_kernels does not round experts that lie in host memory; pass quantize to load for that.")
    report = _Report()
    release_layers(model)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        if int4:
            quantize_experts(model, group_size)
        elif quantize is not None:
            quantize_layers(model, quantize, None if group_size == 128 else group_size)
        guard(model)
        _switch_experts(model, report)
        _switch_attention([m for m in model.modules() if type(m).__name__.endswith("Attention")], report)
        _switch_small_parts(model, report)
        _switch_layers(model, report)
    generation.install(model)
    take_turns(model)
    report.log()
    _note_unshared_experts(model)
    return model
