"""Reads the scales that a checkpoint was calibrated with for an 8-bit cache."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from ex_kernels.transformers.cache_dtype import attention_modules, bad_scales
from ex_kernels.transformers.checkpoint.errors import CheckpointError
from ex_kernels.transformers.checkpoint.tensors import Tensors

# Below `self_attn`, as the various writers name them. {0} is k or v.
_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "kv_scale", "{0}_proj.output_scale")
_NEIGHBOUR = "post_attention_layernorm.weight"  # which every family's layer has, and no checkpoint packs


def _read_scale(tensors: Tensors, prefix: str, letter: str) -> float | None:
    """Of one for each head, the largest, with which no head saturates."""
    key = next((key for name in _NAMES if (key := prefix + name.format(letter)) in tensors), None)
    if key is None or (values := tensors.read(key)).numel() == 0:
        return None
    return float(values.float().max())


def read_cache_scales(model: nn.Module, tensors: Tensors, keys: Mapping[str, str], are_used: bool) -> None:
    """Leaves them in the attention modules. `keys` gives the checkpoint's key for a name in the model."""
    for name, module in attention_modules(model):
        prefix = keys.get(f"{name}.{_NEIGHBOUR}", f"{name}.").removesuffix(_NEIGHBOUR) + "self_attn."
        scales = [_read_scale(tensors, prefix, letter) for letter in "kv"]
        if scales != [None, None]:
            vars(module)["_ex_published_scales"] = tuple(1.0 if scale is None else scale for scale in scales)
        if are_used and (fault := bad_scales(module)):
            raise CheckpointError(f"the cache scales {prefix}k_scale and v_scale {fault}")
