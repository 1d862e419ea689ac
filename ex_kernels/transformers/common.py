"""What the replacements share: whether our ops can take a call, and how a module gets a new `forward`."""

from __future__ import annotations

import copy
import functools
import logging
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ex_kernels._checks import FLOATS, dtype_name
from ex_kernels._extension import Tier, device_tier

NAME = "ex"  # in transformers' interfaces
PLAIN_TENSORS = (Tensor, nn.Parameter)
OTHER_DTYPE = "its tensors differ in dtype (give the whole model one, with model.to)"
NEEDS_GRADIENTS = "gradients are needed (run the model under torch.inference_mode())"
NOT_PLAIN = "a tensor is not a plain one in float16, bfloat16 or float32"
logger = logging.getLogger("ex_kernels.transformers")


class Unsupported(Exception):
    """Our ops cannot compute this module exactly. The text says why."""


@functools.cache
def _tier(device: torch.device) -> Tier:
    return device_tier(device)


@torch.compiler.assume_constant_result
def kernel_obstacle(device: torch.device, dtype: torch.dtype, compiling: bool) -> str:
    tier = _tier(device)
    if tier.name == "torch":
        captured = compiling and device.type == "cuda"
        return "this GPU has no compiled kernels, and the torch tier cannot be in a CUDA graph" if captured else ""
    if tier.name == "portable" and dtype == torch.float32 and compiling and device.type == "cuda":
        return "the portable tier leaves float32 to torch's operations, which cannot be in a CUDA graph"
    if tier.multiplies(dtype):
        return ""
    return f"the {tier.name} kernels do not take {dtype_name(dtype)} (load the model with dtype=torch.float16)"


@torch.compiler.assume_constant_result
def prefill_obstacle(device: torch.device, compiling: bool) -> str:
    captured = compiling and device.type == "cuda" and _tier(device).name == "portable"
    return "the portable tier's prefill cannot be in a CUDA graph" if captured else ""


def obstacle(x: Tensor, *others: Tensor | None, matrix: bool = False) -> str:
    """Why our ops cannot take these tensors, or "". With `matrix`, the op is one that runs on tensor cores."""
    wants_grad = torch.is_grad_enabled()
    for tensor in (x, *others):
        if tensor is None:
            continue
        if wants_grad and tensor.requires_grad:
            return NEEDS_GRADIENTS
        if type(tensor) not in PLAIN_TENSORS or tensor.dtype not in FLOATS:
            return NOT_PLAIN
        if matrix and tensor.dtype != x.dtype:
            return "autocast is on" if torch.is_autocast_enabled(x.device.type) else OTHER_DTYPE
    if not (x.is_cuda or x.is_cpu):
        return "the device is neither a CUDA GPU nor the CPU"
    return kernel_obstacle(x.device, x.dtype, is_compiling()) if matrix else ""


@functools.cache
def note(message: str) -> None:
    """Warns once in a process."""
    logger.warning("%s", message)


@torch.compiler.assume_constant_result  # so that it runs while a graph is traced, and leaves nothing in it
def note_fallback(part: str, reason: str) -> None:
    note(f"ex_kernels runs the model's own {part}, because {reason}.")


def child(module: nn.Module, *names: str) -> Any:
    """The first of these parts that the module has, or None."""
    return next((part for name in names if (part := module._modules.get(name)) is not None), None)


def forward_slot(module: nn.Module) -> str:
    """Where a replaced `forward` goes: accelerate's hook takes that name, and calls what it finds under another."""
    return "_old_forward" if "_old_forward" in module.__dict__ else "forward"


def forward_function(module: nn.Module, slot: str = "forward") -> object:
    """The function that is called with the module first: its class's, one of ours, or a wrapper's."""
    forward = getattr(module, slot)
    return forward.func if isinstance(forward, functools.partial) else getattr(forward, "__func__", None)


def replace_forward(module: nn.Module, forward: Callable[..., Any], plan: object) -> None:
    """Give this one module `forward`, which finds `plan` in `module._ex_plan`. Its class and parameters stay."""
    slot = forward_slot(module)
    if forward_function(module, slot) not in (type(module).forward, forward):
        raise Unsupported("its forward is wrapped, as by a parallel plan")
    # A bound method would be pickled by its name, and come back as the class's.
    vars(module).update({"_ex_plan": plan, slot: functools.partial(forward, module)})


class ModelMethod:
    """Stands in for a method of one model, and of its copies. It holds it weakly, so `del model` frees the GPU."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    @property
    def model(self) -> Any:
        return self._model()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,)


def stand_in(module: nn.Module, generator: torch.Generator) -> Any:
    """A copy of a module that has no children, with random float32 values on the CPU, to try its code on."""
    if module._modules:
        raise Unsupported("it has modules of its own")
    double = copy.copy(module)
    for store in ("_parameters", "_buffers"):
        tensors = getattr(module, store).items()
        vars(double)[store] = {name: None if t is None else noise(generator, *t.shape) for name, t in tensors}
    return double


def noise(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def agree(ours: Tensor, theirs: object) -> bool:
    return (
        isinstance(theirs, Tensor) and ours.shape == theirs.shape and torch.allclose(ours, theirs.float(), 1e-4, 1e-5)
    )
