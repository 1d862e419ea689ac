"""`patch(int4=True)`: checks every layer's experts, then rounds them one layer at a time."""

from __future__ import annotations

import torch
from torch import nn

from ex_kernels.int4.layout import GROUP_SIZES
from ex_kernels.transformers.common import Unsupported, logger
from ex_kernels.transformers.expert_storage import check_convertible, convert, input_dtype, largest
from ex_kernels.transformers.experts import find_experts, is_sharded
from ex_kernels.transformers.int4_experts import Int4Experts, check_quantizable
from ex_kernels.transformers.int4_guards import guard_owners


def _check(module: nn.Module, dtype: torch.dtype, group_size: int) -> None:
    if is_sharded(module):
        raise Unsupported("it is sharded (quantise first, then call shard_experts)")
    if hasattr(module, "base_layer"):
        raise Unsupported("it has an adapter (merge that into the weights first)")
    check_quantizable(module, group_size)
    for name, parameter in module.named_parameters(recurse=False):
        if not largest(parameter).isfinite():
            raise Unsupported(f"its {name} holds NaN or infinity")
    check_convertible(module, dtype)


def _quantize(model: nn.Module, name: str, group_size: int) -> None:
    module = model.get_submodule(name)
    convert(module, input_dtype(model, name))
    rounded = Int4Experts.from_module(module, group_size)
    guard_owners(model, name)  # first, so that no interrupt leaves 4-bit experts unguarded
    model.set_submodule(name, rounded)


def quantize_experts(model: nn.Module, group_size: int) -> None:
    """A refusal leaves the model as it was. After an interrupt it runs, refuses to save, and can be finished."""
    if not isinstance(group_size, int) or group_size not in GROUP_SIZES:
        raise ValueError(f"patch: group_size has value {group_size!r}, but needs 32, 64 or 128")
    names = [name for name, module in find_experts(model) if not isinstance(module, Int4Experts)]
    if not names and not any(isinstance(module, Int4Experts) for module in model.modules()):
        raise ValueError(f"patch: int4=True, but this {type(model).__name__} has no experts")
    for name in names:
        try:
            _check(model.get_submodule(name), input_dtype(model, name), group_size)
        except Unsupported as reason:
            raise ValueError(f"patch: cannot quantise {name}, because {reason}") from None
    for name in names:  # by name, so that each layer's 16-bit weights are freed before the next is read
        try:
            _quantize(model, name, group_size)
        except BaseException:
            logger.error("ex_kernels stopped at %s. The layers before it are in 4 bits; patch again to finish.", name)
            raise
