"""`cache_dtype="fp8"`: marks the attention modules whose keys and values our paged cache holds in 8 bits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from ex_kernels.transformers.common import child, note
from ex_kernels.transformers.families import family_of

Scales = tuple[float, float]  # the cache holds keys and values divided by them


def check_cache_dtype(caller: str, cache_dtype: object) -> None:
    if cache_dtype not in (None, "fp8"):
        raise ValueError(f"{caller}: cache_dtype has value {cache_dtype!r}, but needs 'fp8' or None")


def attention_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Those of the known families, each with the name of its decoder layer."""
    for name, layer in model.named_modules():
        module = child(layer, "self_attn")
        if module is not None and family_of(getattr(module, "config", None)) is not None:
            yield name, module


def published_scales(module: nn.Module) -> Scales | None:
    """Those that its checkpoint had, whether or not they are in use."""
    return vars(module).get("_ex_published_scales")


def bad_scales(module: nn.Module) -> str:
    scales = published_scales(module) or ()
    return "" if all(0 < scale < math.inf for scale in scales) else f"are {scales}, but need to be positive and finite"


def cache_scales(module: nn.Module) -> Scales | None:
    """None unless its cache is in 8 bits."""
    return vars(module).get("_ex_cache_scales")


def _note_kept(reason: str) -> None:
    note(f"ex_kernels keeps a cache in 16 bits in spite of cache_dtype, because {reason}.")


def note_stock_cache() -> None:
    _note_kept("it is one of transformers' own")


def note_if_narrowed(model: nn.Module) -> None:
    """For a call that leaves our paged cache."""
    if any(map(cache_scales, model.modules())):
        note_stock_cache()


def narrow_caches(model: nn.Module) -> None:
    modules = dict(attention_modules(model))
    for name, module in modules.items():
        if fault := bad_scales(module):
            raise ValueError(f"patch: the checkpoint's cache scales of {name} {fault}")
    if not modules:
        _note_kept("the model has no attention of a family that we know")
    for module in modules.values():
        if hasattr(module, "kv_lora_rank"):
            _note_kept("latent attention has no kernel for 8 bits")
        elif module.head_dim % 16:
            _note_kept(f"its heads' size {module.head_dim} is not a multiple of 16")
        else:
            vars(module)["_ex_cache_scales"] = published_scales(module) or (1.0, 1.0)
