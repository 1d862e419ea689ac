"""`patch(quantize=...)`: checks every layer that is to be packed, then rounds them one at a time."""

from __future__ import annotations

from torch import nn

from ex_kernels.quant.layout import GROUP_SIZES, K_MULTIPLE
from ex_kernels.transformers.common import Unsupported, logger
from ex_kernels.transformers.expert_storage import check_convertible, convert, input_dtype, largest
from ex_kernels.transformers.experts import find_experts, is_sharded
from ex_kernels.transformers.guards import guard_owners
from ex_kernels.transformers.layers import building
from ex_kernels.transformers.layers.experts import PackedExperts
from ex_kernels.transformers.layers.packed import PackedModule


def _check(model: nn.Module, name: str, multiple: int) -> None:
    module = model.get_submodule(name)
    if is_sharded(module):
        raise Unsupported("it is sharded (quantise first, then call shard_experts)")
    if hasattr(module, "base_layer") or name.endswith(".base_layer"):
        raise Unsupported("it has an adapter (merge that into the weights first)")
    if not isinstance(module, nn.Linear):
        building.check_expert_sizes(module, multiple)
    for part, parameter in module.named_parameters(recurse=False):
        if parameter.is_meta:
            raise Unsupported("its weights are not in memory")
        if not largest(parameter).isfinite():
            raise Unsupported(f"its {part} holds NaN or infinity")
    if not isinstance(module, nn.Linear):
        check_convertible(module, input_dtype(model, name))


def _quantize(model: nn.Module, name: str, format: str, group_size: int | None) -> None:
    module = model.get_submodule(name)
    rounded: nn.Module
    if isinstance(module, nn.Linear):
        rounded = building.round_linear(module, format, group_size)
    else:
        convert(module, input_dtype(model, name))
        rounded = building.round_experts(module, format, group_size)
    guard_owners(model, name)  # first, so that no interrupt leaves a packed layer unguarded
    model.set_submodule(name, rounded)


def _quantize_all(model: nn.Module, names: list[str], format: str, group_size: int | None, multiple: int) -> None:
    """A refusal leaves the model as it was. After an interrupt it runs, saves what it holds, and can be finished."""
    for name in names:
        try:
            _check(model, name, multiple)
        except Unsupported as reason:
            raise ValueError(f"patch: cannot quantise {name}, because {reason}") from None
    for name in names:  # by name, so that each layer's 16-bit weights are freed before the next is read
        try:
            _quantize(model, name, format, group_size)
        except BaseException:
            logger.error("ex_kernels stopped at %s. The layers before it are packed; patch again to finish.", name)
            raise


def _plain_experts(model: nn.Module) -> list[str]:
    return [name for name, module in find_experts(model) if not isinstance(module, PackedExperts)]


def quantize_experts(model: nn.Module, group_size: int) -> None:
    """`patch(int4=True)`."""
    if not isinstance(group_size, int) or group_size not in GROUP_SIZES:
        raise ValueError(f"patch: group_size has value {group_size!r}, but needs 32, 64 or 128")
    if not any(find_experts(model)):
        raise ValueError(f"patch: int4=True, but this {type(model).__name__} has no experts")
    _quantize_all(model, _plain_experts(model), "int4", group_size, group_size)


def quantize_layers(model: nn.Module, format: str, group_size: int | None) -> None:
    building.check_rounding("patch", format, group_size)
    names = _plain_experts(model) + building.roundable_linears(model)
    if not names and not any(isinstance(module, PackedModule) for module in model.modules()):
        raise ValueError(f"patch: quantize={format!r}, but this {type(model).__name__} has no layer to quantise")
    _quantize_all(model, names, format, group_size, K_MULTIPLE)
