"""Whether a decode step can be replayed: it must not read from the GPU, nor depend on Python that a replay skips."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor, nn
from transformers import StaticCache, StaticLayer

from ex_kernels._extension import device_tier
from ex_kernels.routing import MAX_TOPK
from ex_kernels.transformers import _compat, norms, rotary, routers
from ex_kernels.transformers.common import NAME, PLAIN_TENSORS, Unsupported, forward_function, obstacle
from ex_kernels.transformers.experts import check_experts, is_experts
from ex_kernels.transformers.masks import is_spans

_ARGUMENTS = frozenset(
    {
        "input_ids",
        "position_ids",
        "attention_mask",
        "logits_to_keep",
        "use_cache",
        "return_dict",
        *_compat.CACHE_ARGUMENTS,
    }
)
_OUTPUT_SETTINGS = ("output_attentions", "output_hidden_states", "output_router_logits")
_KNOWN_CODE = ("transformers.models.", "transformers.activations", "torch.nn.modules.", "ex_kernels.")


def cache_argument(inputs: dict[str, Any]) -> str:
    for name in _compat.CACHE_ARGUMENTS:
        if name in inputs:
            return name
    raise Unsupported("the step is given no cache")


def step_tensors(inputs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The ids, positions and spans of a plain step of one token. Raises `Unsupported` for any other call."""
    if not inputs.keys() <= _ARGUMENTS:
        raise Unsupported(f"the step is given {', '.join(sorted(inputs.keys() - _ARGUMENTS))}")
    ids, positions, mask = inputs.get("input_ids"), inputs.get("position_ids"), inputs.get("attention_mask")
    if isinstance(mask, dict) and len(mask) == 1:  # one for each kind of layer
        (mask,) = mask.values()
    if isinstance(mask, dict) or (mask is not None and is_spans(mask) and mask.shape[3] != 1):
        raise Unsupported("the model has sliding-window or linear-attention layers")
    if mask is None or not is_spans(mask):
        raise Unsupported("the mask is not one of ours for causal attention with left padding")
    if ids is None or positions is None or ids.shape[1] != 1:
        raise Unsupported("the step is not one token with its position")
    return ids, positions, mask


def check_attention(model: Any) -> None:
    if _compat.attention_implementation(model.config.get_text_config(decoder=True)) != NAME:
        raise Unsupported("the attention runs the model's own code")
    if _compat.attention_implementation(model.config) != NAME:
        raise Unsupported("the text model is part of a multimodal one")


def check_cache(cache: Any) -> None:
    if type(cache) is not StaticCache or cache.offloading or any(type(x) is not StaticLayer for x in cache.layers):
        raise Unsupported("the cache keeps state on the host, as sliding and linear-attention layers do")
    layers: list[Any] = cache.layers
    if not all(x.is_initialized and x.keys.shape == x.values.shape == layers[0].keys.shape for x in layers):
        raise Unsupported("the cache is empty, or its keys and values differ in shape")


def check_device(device: torch.device) -> None:
    if device_tier(device).name == "torch":
        raise Unsupported("the torch tier cannot be captured")
    if os.environ.get("EX_KERNELS_CHECK") == "1":
        raise Unsupported("EX_KERNELS_CHECK is set")


def _check_module(module: Any) -> None:
    kind = type(module)
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if not kind.__module__.startswith(_KNOWN_CODE):
        raise Unsupported(f"{kind.__name__} is not a module of transformers")
    if (
        not all(map(_compat.is_output_recorder, hooks))
        or forward_function(module) not in (kind.forward, norms.forward, rotary.forward, routers.forward)
        or module._compiled_call_impl is not None
    ):
        raise Unsupported(f"a {kind.__name__} has a hook, or is wrapped or compiled")
    if module.training:
        raise Unsupported("the model is in training mode")
    if any(name in str(vars(module).get("rope_type")) for name in ("dynamic", "longrope")):
        raise Unsupported("the rotary frequencies depend on the length")
    if is_experts(module):
        check_experts(module)
        ours = _compat.experts_implementation(module.config) == NAME and not hasattr(module, "_ex_left")
        if not ours or module.config.num_experts_per_tok > MAX_TOPK:
            raise Unsupported("the experts run the model's own code")


def check_model(model: Any) -> None:
    first, device = next(model.parameters()), model.device
    check_device(device)
    if reason := obstacle(first, matrix=True):
        raise Unsupported(reason)
    if torch.is_grad_enabled() or torch.is_autocast_enabled(device.type):
        raise Unsupported("gradients or autocast are on")
    if any(getattr(model.config, name, False) for name in _OUTPUT_SETTINGS):
        raise Unsupported("outputs other than the logits were asked for")
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise Unsupported("a global hook is registered")
    for module in model.modules():
        _check_module(module)
    others = {name: p.dtype for name, p in model.named_parameters() if p.dtype != first.dtype}
    plain = all(type(p) in PLAIN_TENSORS for p in model.parameters())
    if not plain or others != _compat.kept_dtypes(model, first.dtype, others):
        raise Unsupported("the parameters are not plain tensors of one dtype")
    if any(tensor.device != device for tensor in (*model.parameters(), *model.buffers())):
        raise Unsupported("the model is on several devices")
