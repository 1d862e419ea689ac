"""Keeps a decoder layer's `Layer` true to the module as it is now, and says when there can be none."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from ex_kernels.transformers import _compat
from ex_kernels.transformers.common import NAME, NEEDS_GRADIENTS, Unsupported, kernel_obstacle
from ex_kernels.transformers.families import FAMILIES
from ex_kernels.transformers.layers.inspection import Snapshot, check_alike, check_tensors, check_untouched
from ex_kernels.transformers.layers.layer import Layer
from ex_kernels.transformers.layers.trial import kind_of, try_layer

Result = TypeVar("Result")
_SERIALS = itertools.count()


class Stack:
    """What the layers of one text model share. It holds the model weakly, so `del model` frees the GPU."""

    def __init__(self) -> None:
        self.reference: weakref.ref[nn.Module] | None = None
        self.verdicts: dict[Hashable, str | None] = {}  # by kind of layer: why its trial failed, if it did
        self.norm_copy: nn.Module | None = None  # the final norm, on the device of a head that lies on another

    @property
    def model(self) -> Any:
        return None if self.reference is None else self.reference()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of one layer must not copy its model. A copy is tried anew: it may meet another release."""
        return type(self), ()


class StackLink:
    """Lies in a text model, and ties the stack to that model; a copy of it does the same in the model's copy."""

    def __init__(self, model: nn.Module, stack: Stack) -> None:
        self.stack, stack.reference = stack, weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stack.model, self.stack)


def _attempt(function: Callable[..., Result], *arguments: Any) -> Result | str:
    """The result, or why there is none. Code that is not as we know it may fail in any way."""
    try:
        return function(*arguments)
    except Unsupported as reason:
        return str(reason)
    except Exception as error:
        return f"it is not built as its family is ({type(error).__name__}: {error})"


class Binding:
    """One decoder layer's state. `serial` changes whenever its `Layer` does."""

    def __init__(self, stack: Stack, index: int) -> None:
        self.stack, self.index = stack, index
        self.state: tuple[Snapshot, Layer | str] | None = None
        self.serial = -1

    def _bind(self, module: Any, model: Any) -> Layer:
        config, family, verdicts = model.config, FAMILIES[model.config.model_type], self.stack.verdicts
        with torch.device("meta"):
            reference = type(module)(config, self.index)
        check_alike(module, reference)
        for part in module.modules():
            check_untouched(part)
        layer = Layer(module, self.index, family)
        check_tensors(module, layer.dtype, layer.device)
        if _compat.attention_implementation(config) != NAME:
            raise Unsupported("the model's attention is switched to another implementation")
        kind = kind_of(reference, layer)
        if kind not in verdicts:
            verdicts[kind] = _attempt(try_layer, type(module), type(model.rotary_emb), config, self.index, family)
        if verdicts[kind]:
            raise Unsupported(verdicts[kind])
        return layer

    def layer(self, module: nn.Module) -> Layer:
        """Raises `Unsupported` unless our layer computes what the module does. Only a change makes it look closely."""
        if (model := self.stack.model) is None:
            raise Unsupported("it is a copy, or has outlived its model")
        state = self.state
        if state is None or not state[0].holds(module):
            with _disable_current_modes():  # a tracer or a counter of operations must not see the trial
                outcome = _attempt(self._bind, module, model)
            state = self.state = Snapshot(module, model.config), outcome
            self.serial = next(_SERIALS)
        if isinstance(state[1], str):
            raise Unsupported(state[1])
        return state[1]

    def fingerprint(self) -> Hashable:
        """Of the last `layer`, and of where its tensors lie."""
        assert self.state is not None
        return self.serial, *map(Tensor.data_ptr, self.state[0].tensors())

    def ready(self, module: nn.Module) -> Layer:
        """`layer`, for a call that is made now."""
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()):
            raise Unsupported(NEEDS_GRADIENTS)
        if module.training:
            raise Unsupported("the model is in training mode (call model.eval())")
        if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
            raise Unsupported("a global hook is registered")
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            raise Unsupported("autocast is on")
        layer = self.layer(module)
        if reason := kernel_obstacle(layer.device, layer.dtype, False):
            raise Unsupported(reason)
        return layer
