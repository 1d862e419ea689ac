"""Gives the decoder layers of a known family our forward."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ex_kernels.transformers import norms
from ex_kernels.transformers.common import Unsupported, forward_function, forward_slot
from ex_kernels.transformers.families import family_of
from ex_kernels.transformers.layers.binding import Stack, StackLink
from ex_kernels.transformers.layers.forward import FinalNormForward, LayerForward, forward_of


def text_models(model: nn.Module) -> Iterator[Any]:
    """The models in `model` that hold a known family's decoder layers."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and family_of(module.config) and "layers" in module._modules:
            yield module


def release_layers(model: nn.Module) -> None:
    """Our layers hold the modules that they last ran. This lets go of them, so that replacing one frees it."""
    for module in model.modules():
        if isinstance(forward := forward_of(module), LayerForward):
            forward.binding.state = None


def new_stack(text: Any) -> Stack:
    """Call it after the final norm is replaced. If that was left, the last layer returns the model's dtype."""
    stack, norm = Stack(), text._modules.get("norm")
    vars(text)["_ex_stack"] = StackLink(text, stack)
    if norm is not None:
        known = nn.LayerNorm.forward if type(norm) is nn.LayerNorm else norms.forward
        if forward_of(norm) or forward_function(norm, forward_slot(norm)) is known:
            vars(norm)[forward_slot(norm)] = FinalNormForward(norm, stack)
    return stack


def replace_layer(module: nn.Module, stack: Stack, index: int) -> None:
    """Raises `Unsupported` if the layer runs its own code for now. Most such layers become ours once the cause goes."""
    slot = forward_slot(module)
    if not forward_of(module) and forward_function(module, slot) is not type(module).forward:
        raise Unsupported("its forward is wrapped, as by a parallel plan")
    forward = vars(module)[slot] = LayerForward(module, stack, index)
    try:
        forward.binding.layer(module)
    except Unsupported as reason:
        forward.logged = str(reason)
        raise
