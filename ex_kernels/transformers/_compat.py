"""Every private name of transformers that we touch: one that starts with `_`, or that its top level does not export.

These change between releases without notice, so a new release that breaks the hook is mended here.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection
from types import FunctionType, MethodType
from typing import Any

import torch
import transformers
from torch import nn

from ex_kernels.transformers._version import lacks

try:
    from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation, SiLUActivation
    from transformers.cache_utils import DynamicSlidingWindowLayer, LinearAttentionLayer
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, rename_source_key
    from transformers.generation import GenerateDecoderOnlyOutput
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface, _default_apply_gate
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import (
        causal_mask_function,
        eager_mask,
        sdpa_mask,
        sliding_window_causal_mask_function,
    )
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.utils import is_tracing
    from transformers.utils.hub import convert_file_size_to_int
    from transformers.utils.logging import tqdm
    from transformers.utils.output_capturing import _active_collector
except ImportError as error:
    raise lacks(error) from error

__all__ = [
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "DynamicSlidingWindowLayer",
    "ExpertsInterface",
    "LinearAttentionLayer",
    "causal_mask_function",
    "convert_file_size_to_int",
    "eager_mask",
    "is_tracing",
    "rename_source_key",
    "sdpa_attention_forward",
    "sdpa_mask",
    "sliding_window_causal_mask_function",
    "tqdm",
]

ACTIVATIONS = {
    nn.SiLU: "silu",
    SiLUActivation: "silu",
    GELUActivation: "gelu",
    GELUTanh: "gelu_tanh",
    NewGELUActivation: "gelu_tanh",
}
CACHE_ARGUMENTS = ("cache", "past_key_values")  # from 5.24, and before


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    config._attn_implementation_internal = name  # the public setter would reach a vision tower's too


def experts_implementation(config: Any) -> str | None:
    return config._experts_implementation


def set_experts_implementation(config: Any, name: str) -> None:
    config._experts_implementation_internal = name


def experts_function(experts: Any, implementation: str) -> Callable[..., torch.Tensor]:
    """One of transformers' own, such as "eager". It takes the module first."""
    return ALL_EXPERTS_FUNCTIONS.get_interface(implementation, type(experts).forward.__wrapped__)


def gating_of(experts: Any) -> str:
    """How gate and up are joined: "plain", "gpt_oss" or "other"."""
    gating = None if "_apply_gate" in experts.__dict__ else type(experts)._apply_gate
    return "plain" if gating is _default_apply_gate else "gpt_oss" if gating is GptOssExperts._apply_gate else "other"


def is_output_recorder(hook: object) -> bool:
    """Whether transformers put the hook there, to collect hidden states and the like. It is idle unless asked."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def is_recording() -> bool:
    """Whether the running forward pass collects hidden states, attention weights or router logits."""
    return bool(_active_collector.get())


def use_torch_kernels(module: nn.Module) -> None:
    """Has this one module call its file's own functions, whose wrappers would warn or choose a GPU library's."""
    forward = inspect.unwrap(type(module).forward)
    names = dict(forward.__globals__)

    def bare(function: FunctionType) -> FunctionType:
        clone = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
        clone.__kwdefaults__ = function.__kwdefaults__
        return clone

    for name, value in forward.__globals__.items():
        if isinstance(value, nn.Module):  # the `kernels` package makes a function into one
            value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
        if isinstance(value, FunctionType) and (inner := inspect.unwrap(value)).__globals__ is forward.__globals__:
            names[name] = bare(inner)
    vars(module)["forward"] = MethodType(bare(forward), module)


def from_config(class_name: str, config: Any, dtype: torch.dtype) -> Any:
    return getattr(transformers, class_name)._from_config(config, dtype=dtype)


def mark_initialized(module: nn.Module) -> None:
    """Loading an adapter gives random weights to each module that lacks the mark."""
    vars(module)["_is_hf_initialized"] = True


def checkpoint_transforms(model: Any) -> tuple[list[Any], list[Any]]:
    """What `from_pretrained` does to a checkpoint's keys: the renamings, and those that also rearrange tensors."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    return renamings, [transform for transform in transforms if isinstance(transform, WeightConverter)]


def reversed_renamings(model: Any) -> list[Any]:
    """From the model's names to published ones. A text model does not get its wrapper's prefix back."""
    transforms = reversed(get_model_conversion_mapping(model, add_legacy=False))
    return [
        t.reverse_transform() for t in transforms if isinstance(t, WeightRenaming) and not isinstance(t, PrefixChange)
    ]


def kept_dtypes(model: Any, dtype: torch.dtype, names: Collection[str]) -> dict[str, torch.dtype]:
    """Those of the named tensors that a model in `dtype` keeps in another."""
    plan = {re.compile(pattern.replace("*", ".*")): kept for pattern, kept in model._get_dtype_plan(dtype).items()}
    return {name: kept for pattern, kept in plan.items() for name in names if pattern.search(name)}


def ignored_checkpoint_keys(model: Any) -> Collection[str]:
    """Patterns of the tensors that a checkpoint may hold and the model has no use for."""
    return model._keys_to_ignore_on_load_unexpected or ()


def unsplittable_classes(model: Any) -> list[str]:
    """The modules that must lie on one device."""
    return list(model._no_split_modules or ())


def unmoved_arguments(model: Any) -> Any:
    """The arguments, such as the cache, that do not follow a call to its module's device."""
    return model._skip_keys_device_placement


def wrap_decoding_methods(wrap: Callable[[Callable[..., Any], str | None], Callable[..., Any]]) -> None:
    """`generate` looks them up on the class. `wrap` is told what each does, unless it takes one token at a time."""
    searches = {"_sample": None, "_beam_search": "a beam search", "_assisted_decoding": "assisted decoding"}
    for name, search in searches.items():
        if method := getattr(transformers.GenerationMixin, name, None):
            setattr(transformers.GenerationMixin, name, wrap(method, search))


def generation_defaults() -> dict[str, Any]:
    return transformers.GenerationConfig._get_default_generation_params()


def pad_token(generation_config: Any) -> int | None:
    """As `generate` resolved it: the first stop token, if none is set."""
    token = generation_config._pad_token_tensor
    return int(token) if token is not None and token.numel() == 1 else None


def dropped_mask_length(generation_config: Any) -> int | None:
    """Later releases drop a mask of ones before they decode, and keep its length."""
    return getattr(generation_config, "_mask_length", None)


def is_callers_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def cache_argument() -> str:
    return next(name for name in CACHE_ARGUMENTS if name in GenerateDecoderOnlyOutput.__dataclass_fields__)


def generation_output(sequences: Any, scores: Any, logits: Any, cache: Any) -> Any:
    return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits, **{cache_argument(): cache})
