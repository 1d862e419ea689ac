"""A whole causal language model on our ops, from ids to logits, for our own decode loop."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ex_kernels.transformers.common import Unsupported, kernel_obstacle
from ex_kernels.transformers.families import FAMILIES, UNKNOWN_FAMILY, family_of
from ex_kernels.transformers.layers import angles
from ex_kernels.transformers.layers.batch import Residual
from ex_kernels.transformers.layers.binding import Binding, Stack
from ex_kernels.transformers.layers.forward import LayerForward, forward_of
from ex_kernels.transformers.layers.inspection import check_tensors, check_untouched, settings_of, tensors_of
from ex_kernels.transformers.layers.linear import QuantizedLinear
from ex_kernels.transformers.layers.norms import norm_before

_OUTPUT_SETTINGS = ("output_attentions", "output_hidden_states", "output_router_logits")


def _path_to_text_model(model: Any) -> list[Any]:
    """The models that a call with text alone goes through, from the outermost in."""
    path = [model, model._modules.get("model")]
    if path[1] is not None and "language_model" in path[1]._modules:
        path.append(path[1].language_model)
    family = family_of(getattr(path[-1], "config", None))
    if family is None or "lm_head" not in model._modules:
        raise Unsupported(UNKNOWN_FAMILY)
    if len(path) > 2 and model.config.model_type not in family.wrappers:
        raise Unsupported(f"its text model is part of a {model.config.model_type}, whose own steps are not known")
    return path


def _bindings(text: Any) -> list[Binding]:
    forwards = [forward_of(module) for module in text.layers]
    bindings = [forward.binding for forward in forwards if isinstance(forward, LayerForward)]
    expected = [(text, index) for index in range(text.config.num_hidden_layers)]
    if len(forwards) != len(expected) or [(binding.stack.model, binding.index) for binding in bindings] != expected:
        raise Unsupported("its layers are not those that patch found (call patch again)")
    return bindings


def _norm_beside_head(stack: Stack, norm: nn.Module, device: torch.device) -> nn.Module:
    """A head that is tied to the embeddings lies with them. The copy keeps its memory, which a graph may hold."""
    own = dict(norm.named_parameters())
    if all(tensor.device == device for tensor in own.values()):
        return norm
    held = {} if stack.norm_copy is None else dict(stack.norm_copy.named_parameters())
    double = stack.norm_copy = copy.copy(norm)
    with torch.inference_mode(False), torch.no_grad():
        if {(t.dtype, t.device) for t in held.values()} != {(t.dtype, device) for t in own.values()}:
            held = {name: nn.Parameter(torch.empty_like(t, device=device), False) for name, t in own.items()}
        vars(double)["_parameters"] = {name: held[name].copy_(tensor) for name, tensor in own.items()}
    return double


def _places(*modules: nn.Module) -> tuple[int, ...]:
    return tuple(tensor.data_ptr() for module in modules for tensor in tensors_of(module))


class Decoder:
    """Good for one call of `generate`: what may change between calls is checked when it is made."""

    def __init__(self, model: Any) -> None:
        path = _path_to_text_model(model)
        text, head = path[-1], model.lm_head
        self._text, self._config, self._family = text, text.config, FAMILIES[text.config.model_type]
        self._bindings = _bindings(text)
        with torch.no_grad():  # as `generate` runs
            self.layers = [binding.ready(module) for binding, module in zip(self._bindings, text.layers, strict=True)]
        for module in (*path, text.embed_tokens, text.rotary_emb, text.norm, head):
            check_untouched(module)
        if any(getattr(owner.config, name, False) for owner in path for name in _OUTPUT_SETTINGS):
            raise Unsupported("outputs other than the logits were asked for")
        if not getattr(self._config, "is_causal", True):
            raise Unsupported("the attention is not causal")
        if type(head) not in (nn.Linear, QuantizedLinear) or not isinstance(text.embed_tokens, nn.Embedding):
            raise Unsupported("the embeddings or the head are not plain layers")
        self.dtype: torch.dtype = self.layers[0].dtype
        self.vocab_size: int = head.weight.shape[0]
        self.embed_device: torch.device = text.embed_tokens.weight.device
        self.head_device: torch.device = head.weight.device
        self._check_ends(head)
        norm = _norm_beside_head(self._bindings[0].stack, text.norm, self.head_device)
        self._ends, self._head = (text.embed_tokens, norm, head), norm_before(norm, [head])
        self._rotary_names = sorted({name for layer in self.layers if (name := layer.mixer.rotary) is not None})
        self._embedding_scale = float(text.embedding_multiplier) if self._family.multipliers else 1.0
        self._logit_divisor = self._config.logits_scaling if self._family.multipliers else 1
        self._logit_cap = self._config.final_logit_softcapping if self._family.caps_logits else None

    def _check_ends(self, head: nn.Module) -> None:
        norm = self._text.norm
        if any(layer.dtype != self.dtype for layer in self.layers):
            raise Unsupported("its layers differ in dtype")
        check_tensors(self._text.embed_tokens, self.dtype, self.embed_device)
        check_tensors(norm, self.dtype, norm.weight.device)
        check_tensors(head, self.dtype, self.head_device)
        if reason := kernel_obstacle(self.head_device, self.dtype, False):
            raise Unsupported(reason)

    def embed(self, ids: Tensor) -> Residual:
        embedding = self._ends[0]
        return Residual(type(embedding).forward(embedding, ids), scale=self._embedding_scale)

    def logits(self, residual: Residual) -> Tensor:
        """`[T, V]` in the model's dtype. Its rows may be padded."""
        _, _, (logits,) = self._head(residual)
        if self._logit_divisor != 1:
            logits.div_(self._logit_divisor)
        return logits if self._logit_cap is None else logits.div_(self._logit_cap).tanh_().mul_(self._logit_cap)

    def angles_key(self, length: int, shortest: int) -> Hashable:
        """Of two tables with equal keys, the longer starts with the shorter."""
        return tuple(angles.is_extended(self._text.rotary_emb, name, length, shortest) for name in self._rotary_names)

    def angles(self, length: int, shortest: int, device: torch.device) -> dict[str, Tensor]:
        """`Batch.angles` for a call whose longest sequence grows from `shortest` to `length` tokens."""
        self.angles_key(length, shortest)
        rotary, family = self._text.rotary_emb, self._family
        positions = torch.arange(length, device=next(rotary.buffers()).device)[None]
        return {
            name: angles.angle_table(angles.position_embeddings(rotary, family, name, positions), family).to(device)
            for name in self._rotary_names
        }

    def _rotary_state(self) -> Hashable:
        rotary = self._text.rotary_emb
        if angles.depends_on_length(rotary):  # it replaces its own tensors as it runs
            return id(rotary), repr(rotary.config.rope_parameters)
        scalings = [value for name, value in settings_of(rotary).items() if name.endswith("scaling")]
        return _places(rotary), *scalings

    def fingerprint(self) -> Hashable:
        """Differs from an earlier decoder's if a graph that was captured from that one is stale."""
        eps = [value for value in settings_of(self._ends[1]).values() if isinstance(value, float)]
        settings = self.dtype, self._embedding_scale, self._logit_divisor, self._logit_cap, *eps
        layers = tuple(binding.fingerprint() for binding in self._bindings)
        return layers, settings, self._rotary_state(), _places(*self._ends)


def find_decoder(model: nn.Module) -> Decoder:
    """Raises `Unsupported` unless, right now, every layer is ours and running them alone would skip nothing."""
    return Decoder(model)
