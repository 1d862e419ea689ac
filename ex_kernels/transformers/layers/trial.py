"""Tries our layer against a model's own code: a narrow layer of the same kind, with random values, on the CPU."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ex_kernels.transformers import _compat
from ex_kernels.transformers.common import NAME, Unsupported, noise
from ex_kernels.transformers.families import Family
from ex_kernels.transformers.layers.angles import position_embeddings
from ex_kernels.transformers.layers.batch import KeysAndValues, Recurrence
from ex_kernels.transformers.layers.inspection import settings_of
from ex_kernels.transformers.layers.layer import Layer
from ex_kernels.transformers.layers.norms import add_up
from ex_kernels.transformers.layers.stock_cache import read_call
from ex_kernels.transformers.masks import dense_mask, make_spans

_WIDTH = 32
_WIDTHS = (
    "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size",
    "q_lora_rank", "kv_lora_rank", "linear_key_head_dim", "linear_value_head_dim",
)  # fmt: skip
_PROMPT, _WINDOW, _PADDING = 5, 3, [0, 1]
_TOLERANCE = 1e-4  # of what the layer adds


def kind_of(reference: nn.Module, layer: Layer) -> Hashable:
    """Layers of one kind differ only in their place and their values, so one trial serves them all."""
    settings = [
        [item for item in settings_of(module).items() if item[0] not in ("config", "layer_idx")]
        for module in reference.modules()
    ]
    memory = layer.memory._replace(scales=None) if isinstance(layer.memory, KeysAndValues) else layer.memory
    return repr(reference), repr(settings), memory, layer.mixer.rotary


def _narrowed(config: Any, family: Family) -> Any:
    """Heads and experts keep their number, and attention heads their size unless it is tied to the model's."""
    narrow = copy.deepcopy(config)
    settings = vars(narrow)
    tied = settings.get("head_dim") is None or family.clips_qkv  # OLMoE's norm over all heads has the model's size
    if family.attention == "latent" or not tied:
        narrow.hidden_size = _WIDTH
    elif narrow.hidden_size > narrow.num_attention_heads * _WIDTH and family.position_axes == 1:
        narrow.hidden_size = narrow.num_attention_heads * _WIDTH
        narrow.rope_parameters = {**narrow.rope_parameters, "rope_type": "default"}  # longrope has a factor a pair
        if settings.get("head_dim"):
            narrow.head_dim = _WIDTH
    settings.update({name: _WIDTH for name in _WIDTHS if settings.get(name)})
    if settings.get("sliding_window"):
        narrow.sliding_window = _WINDOW
    return narrow


def _random_layer(kind: type[Any], config: Any, index: int, generator: torch.Generator) -> Any:
    with torch.device("meta"):
        module = kind(config, index).eval()
    for part in module.modules():
        for store in (part._parameters, part._buffers):
            for name, tensor in store.items():
                if tensor is not None:
                    values = noise(generator, *tensor.shape)
                    store[name] = values.mul_(tensor.shape[-1] ** -0.5) if tensor.dim() > 1 else values / 4 + 1
    if "linear_attn" in module._modules:
        _compat.use_torch_kernels(module.linear_attn)
    return module


def _run_own(module: Any, hidden: Tensor, embeddings: Any, mask: Tensor, cache: Any) -> Tensor:
    names = inspect.signature(module.forward).parameters
    arguments = {name: cache for name in _compat.CACHE_ARGUMENTS if name in names}
    if "shared_kv_states" in names:
        arguments["shared_kv_states"] = {}
    return module(hidden.clone(), attention_mask=mask, position_embeddings=embeddings, **arguments)


def _masks(layer: Layer, real: Tensor, end: int) -> tuple[Tensor, Tensor]:
    """Ours and the model's, for the tokens up to `end`, of which `real [B, S]` marks those that are no padding."""
    if isinstance(layer.memory, Recurrence):
        return real, real
    window, length = layer.memory.window if isinstance(layer.memory, KeysAndValues) else 0, real.shape[1]
    dropped = max(0, end - length - (window - 1)) if window else 0  # by a sliding cache
    spans = make_spans(len(real), [max(0, start - dropped) for start in _PADDING], end - dropped, window, real.device)
    return spans, (dense_mask(spans, length, end - dropped).float() - 1) * 1e30


def _agrees(layer: Layer, module: nn.Module, rotary: nn.Module, config: Any, generator: torch.Generator) -> bool:
    """In the step, each code also goes on from the past that the other has left."""
    our_cache, own_cache = (DynamicCache(config=config) for _ in range(2))
    for first, end in ((0, _PROMPT), (_PROMPT, _PROMPT + 1)):
        positions = torch.arange(first, end).expand(len(_PADDING), -1)
        real = positions >= torch.tensor(_PADDING)[:, None]
        hidden, (spans, mask) = noise(generator, *real.shape, config.hidden_size), _masks(layer, real, end)
        embeddings = position_embeddings(rotary, layer.family, layer.mixer.rotary or "", positions)
        call = read_call(layer, hidden, embeddings, spans, copy.deepcopy(own_cache) if first else our_cache)
        results = [add_up(layer(*call)).view(hidden.shape)]
        if first:
            results.append(_run_own(module, hidden, embeddings, mask, our_cache))
        answer = _run_own(module, hidden, embeddings, mask, own_cache)
        if not all((result - answer)[real].norm() <= _TOLERANCE * (answer - hidden)[real].norm() for result in results):
            return False
    return True


def try_layer(kind: type[nn.Module], rotary_kind: type[Any], config: Any, index: int, family: Family) -> None:
    """A padded prompt that is longer than the window, then a step. Raises `Unsupported` unless the results agree."""
    generator, narrow = torch.Generator().manual_seed(0), _narrowed(config, family)
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        module = _random_layer(kind, narrow, index, generator)
        _compat.set_experts_implementation(narrow, NAME)
        layer = Layer(module, index, family)
        _compat.set_experts_implementation(narrow, "eager")
        _compat.set_attention_implementation(narrow, "eager")
        if not _agrees(layer, module, rotary_kind(narrow), narrow, generator):
            raise Unsupported("its own code gives another result for a trial input")
