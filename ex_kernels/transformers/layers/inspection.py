"""Whether skipping a module's own code would skip anything that the user put there."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ex_kernels._checks import FLOATS
from ex_kernels.transformers import _compat
from ex_kernels.transformers.common import NOT_PLAIN, OTHER_DTYPE, PLAIN_TENSORS, Unsupported, forward_slot
from ex_kernels.transformers.experts import is_experts
from ex_kernels.transformers.layers.experts import PackedExperts
from ex_kernels.transformers.layers.linear import QuantizedLinear
from ex_kernels.transformers.layers.packed import PackedModule

_OURS = "ex_kernels."
_KNOWN_CODE = ("transformers.", "torch.", "kernels.", _OURS)  # where the third is installed, transformers applies it
_MODULE_STATE = {*vars(nn.Module()), "gradient_checkpointing"}
_DESCRIBE = attrgetter("__class__", "dtype", "device")
_SLOTS = ("forward", "_old_forward")


def _is_ours(function: Any) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith(_OURS)


def _has_known_forward(kind: type[nn.Module]) -> bool:
    """A decorator copies a function's name and module, but not its globals."""
    function: Any = kind.forward
    while getattr(function, "__globals__", {}).get("__name__", "").startswith(_KNOWN_CODE):
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True
    return False


def has_hooks(module: nn.Module) -> bool:
    """Those that transformers installs to record outputs do not count, nor do those of `shard_experts`."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return not all(_compat.is_output_recorder(hook) or _is_ours(hook) for hook in hooks)


def _only_moves_inputs(hook: Any) -> bool:
    """As accelerate's does in a model that lies on several devices."""
    return type(hook).__name__ == "AlignDevicesHook" and not hook.offload


def check_untouched(module: nn.Module) -> None:
    """Raises `Unsupported` unless calling the module does what its class, as published, does."""
    own, name = vars(module), type(module).__name__
    if has_hooks(module):
        raise Unsupported(f"a {name} has a hook")
    if "_hf_hook" in own and not _only_moves_inputs(own["_hf_hook"]):
        raise Unsupported("weights are offloaded, or accelerate has another hook on them")
    forward = own.get(forward_slot(module))
    is_own = forward is None or _is_ours(forward) or getattr(forward, "__func__", None) is type(module).forward
    if not is_own or module._compiled_call_impl is not None:
        raise Unsupported(f"a {name} is wrapped or compiled")
    if not _has_known_forward(type(module)):
        raise Unsupported(f"the forward of a {name} is not the one that transformers has")


def tensors_of(module: nn.Module) -> list[Tensor]:
    return [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]


def check_tensors(owner: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Matrices must have the model's dtype. Norms, routers and the like may be held in another."""
    for name, module in owner.named_modules():
        for tensor in tensors_of(module):
            if type(tensor) not in PLAIN_TENSORS or (tensor.is_floating_point() and tensor.dtype not in FLOATS):
                raise Unsupported(NOT_PLAIN)
            if tensor.device != device or device.type not in ("cpu", "cuda"):
                raise Unsupported("its tensors are not all on one CUDA GPU, or all on the CPU")
        if isinstance(module, PackedModule):
            dtypes = {module.dtype}
        elif is_experts(module) or (type(module) in (nn.Linear, nn.Embedding) and not name.endswith("gate.wg")):
            dtypes = {tensor.dtype for tensor in module.parameters(recurse=False)}
        else:
            continue
        if dtypes != {dtype}:
            raise Unsupported(OTHER_DTYPE)


def _shapes(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, QuantizedLinear):
        bias = {} if module.bias is None else {"bias": module.bias.shape}
        return {"weight": (module.out_features, module.in_features), **bias}
    tensors = (*module._parameters.items(), *module._buffers.items())
    return {name: tensor.shape for name, tensor in tensors if tensor is not None}


def settings_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _MODULE_STATE}


def _is_same(setting: object, other: object) -> bool:
    """Partial functions and bound methods are equal only in print."""
    return setting is other or setting == other or repr(setting) == repr(other)


def check_alike(module: Any, reference: Any) -> None:
    """Raises `Unsupported` unless the module is built like `reference`, apart from packing and sharding."""
    kind, own = type(module), vars(module)
    if is_experts(reference) and (kind is type(reference) or isinstance(module, PackedExperts)):
        return  # our ops read their current sizes and settings
    if kind is not type(reference) and (kind, type(reference)) != (QuantizedLinear, nn.Linear):
        raise Unsupported(f"a {type(reference).__name__} is replaced by a {kind.__module__}.{kind.__name__}")
    if module._modules.keys() != reference._modules.keys() or _shapes(module) != _shapes(reference):
        raise Unsupported(f"the parts of a {kind.__name__} are not those that the config describes")
    changed = [name for name, value in settings_of(reference).items() if not _is_same(own.get(name), value)]
    changed += [name for name in own if name != "forward" and callable(getattr(kind, name, None))]
    if changed:
        raise Unsupported(f"the {changed[0]} of a {kind.__name__} was changed")
    for name, part in reference._modules.items():
        if part is not None:
            check_alike(module._modules[name], part)


class Snapshot:
    """Tells quickly whether anything about a module has changed, other than the values of its tensors.

    It holds the module's parts, but not the module or its forward, which can therefore hold it.
    """

    def __init__(self, module: nn.Module, config: object) -> None:
        everything = list(module.modules())
        self.parts, self.kinds = everything[1:], {type(part) for part in everything}
        self.stores = [store for part in everything for store in (part._parameters, part._buffers) if store]
        self.tables: list[Any] = [vars(config), *map(vars, self.parts)]
        for part in everything:
            self.tables += (part._modules, part._forward_hooks, part._forward_pre_hooks)
        self.copies, self.seen = list(map(dict, self.tables)), self._observe(module)

    def tensors(self) -> list[Tensor]:
        return [tensor for store in self.stores for tensor in store.values() if tensor is not None]

    def _observe(self, module: nn.Module) -> tuple[Any, ...]:
        own = module.__dict__.copy()
        forwards = [id(own.pop(slot, None)) for slot in _SLOTS] + [kind.forward for kind in self.kinds]
        return own, forwards, type(module), list(map(type, self.parts)), list(map(_DESCRIBE, self.tensors()))

    def holds(self, module: nn.Module) -> bool:
        try:
            return self.tables == self.copies and self._observe(module) == self.seen
        except (RuntimeError, ValueError):  # an attribute is an array, and another than before
            return False
