"""Our layers under transformers' own forward pass. They hand each other the residual stream in float32."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ex_kernels.transformers import _compat, norms
from ex_kernels.transformers.attention import UNREAD_OPTIONS
from ex_kernels.transformers.common import NEEDS_GRADIENTS, Unsupported, forward_slot, note_fallback, obstacle
from ex_kernels.transformers.layers.batch import Batch, Residual
from ex_kernels.transformers.layers.binding import Binding, Stack
from ex_kernels.transformers.layers.inspection import has_hooks
from ex_kernels.transformers.layers.layer import Layer
from ex_kernels.transformers.layers.norms import add_up, layer_norm
from ex_kernels.transformers.layers.stock_cache import read_call

_UNREAD = frozenset({*UNREAD_OPTIONS, "s_aux", "softcap", "cu_seq_lens_q", "seq_idx", "per_layer_input"})
_EXTRA_OUTPUTS = ("output_attentions", "return_shared_kv_states")


@functools.cache
def _later_parameters(forward: Any) -> tuple[str, ...]:
    """Those after `self` and the hidden states."""
    return tuple(inspect.signature(forward).parameters)[2:]


def _check_options(options: dict[str, Any]) -> None:
    if _compat.is_recording() or any(map(options.get, _EXTRA_OUTPUTS)):
        raise Unsupported("outputs from inside the layers were asked for")
    if options.get("is_causal") is False:
        raise Unsupported("the attention is not causal")
    for name in _UNREAD.intersection(options):
        if options[name] is not None:
            raise Unsupported(f"it is given {name}")


def _needs_gradients(cache: Any) -> bool:
    """As a tuned prefix does."""
    held = (getattr(layer, name, None) for layer in getattr(cache, "layers", ()) for name in ("keys", "values"))
    return any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in held)


class StackForward:
    """The `forward` of a module that takes the stream in float32. It holds the module weakly, as `Stack` does."""

    __slots__ = ("_module", "stack")  # accelerate would copy a `__dict__` into its wrapper

    def __init__(self, module: nn.Module, stack: Stack) -> None:
        self._module, self.stack = weakref.ref(module), stack

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(), self.stack)

    def _own_dtype(self, hidden: Tensor) -> torch.dtype:
        """The dtype that `hidden` would have if none of our layers had run before."""
        if hidden.dtype != torch.float32 or torch.is_autocast_enabled(hidden.device.type) or self.stack.model is None:
            return hidden.dtype
        return self.stack.model.dtype


def forward_of(module: nn.Module) -> StackForward | None:
    forward = module.__dict__.get(forward_slot(module))
    return forward if isinstance(forward, StackForward) else None


class LayerForward(StackForward):
    __slots__ = ("binding", "logged")

    def __init__(self, module: nn.Module, stack: Stack, index: int) -> None:
        super().__init__(module, stack)
        self.binding = Binding(stack, index)
        self.logged = ""  # the reason that `patch` gave for leaving the layer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(), self.stack, self.binding.index)

    def _only_ours_follows(self, module: nn.Module) -> bool:
        """Whether no other code would see the layer's result."""
        parts, index = self.stack.model._modules, self.binding.index
        layers = parts["layers"]._modules
        follower = layers.get(str(index + 1), parts.get("norm"))
        if layers.get(str(index)) is not module or follower is None:
            return False
        forward = forward_of(follower)
        is_ours = forward is not None and forward.stack is self.stack
        return is_ours and follower._compiled_call_impl is None and not has_hooks(follower)

    def _read(self, module: nn.Module, hidden: Tensor, options: dict[str, Any]) -> tuple[Layer, Residual, Batch]:
        cache = next((options[name] for name in _compat.CACHE_ARGUMENTS if options.get(name) is not None), None)
        if torch.is_grad_enabled() and (hidden.requires_grad or _needs_gradients(cache)):
            raise Unsupported(NEEDS_GRADIENTS)
        layer, embeddings = self.binding.ready(module), options.get("position_embeddings")
        _check_options(options)
        is_plain = type(hidden) is Tensor and hidden.dim() == 3 and hidden.numel() and embeddings is not None
        if not is_plain or hidden.device != layer.device or hidden.dtype not in (layer.dtype, torch.float32):
            raise Unsupported("it is not given a plain batch of tokens with their positions, on its own device")
        return layer, *read_call(layer, hidden, embeddings, options.get("attention_mask"), cache)

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        own = type(module).forward
        if is_compiling():
            note_fallback("layers", "they are being compiled")
            return own(module, hidden_states, *args, **kwargs)
        options = dict(zip(_later_parameters(own), args, strict=False), **kwargs) if args else kwargs
        try:
            layer, residual, batch = self._read(module, hidden_states, options)
        except Unsupported as refusal:
            reason = str(refusal)
        else:
            total = add_up(layer(residual, batch)).view(hidden_states.shape)
            return total if self._only_ours_follows(module) else total.to(layer.dtype)
        if reason != self.logged:
            note_fallback("layers", reason)
        return own(module, hidden_states.to(self._own_dtype(hidden_states)), *args, **kwargs)


class FinalNormForward(StackForward):
    """Takes the stream back to the model's dtype once it is normed, and so fits."""

    __slots__ = ()

    def __call__(self, hidden_states: Tensor) -> Tensor:
        module: Any = self._module()
        is_rms = not isinstance(module, nn.LayerNorm)
        if not is_compiling() and (dtype := self._own_dtype(hidden_states)) != hidden_states.dtype:
            if not obstacle(hidden_states, module.weight):
                return (norms.normalize if is_rms else layer_norm)(module, hidden_states).to(dtype)
            hidden_states = hidden_states.to(dtype)
        return norms.forward(module, hidden_states) if is_rms else type(module).forward(module, hidden_states)
