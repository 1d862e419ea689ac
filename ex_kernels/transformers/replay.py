"""Decode steps of `generate` over a static cache, replayed as a plain CUDA graph of the patched model.

transformers would compile them. That takes a minute and needs Triton, and its guards then cost the host about as much
as a step of our kernels costs the GPU. A graph here lives for one call of `generate`, so little can change under it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ex_kernels.transformers.capture import Recorder
from ex_kernels.transformers.common import ModelMethod, Unsupported, note
from ex_kernels.transformers.replayable import cache_argument, check_attention, check_cache, check_model, step_tensors

_MAX_ROWS = 8  # up to here, hgemm streams the weight
_MAX_WEIGHT = 2**25  # elements; beyond, the time is all bandwidth, and cuBLAS is as quick


class _StreamedLinears(TorchFunctionMode):
    """Gives small projections of few rows to `hgemm`, which starts sooner than cuBLAS."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and not kwargs and (len(args) == 2 or args[2] is None):
            x, weight = args[:2]
            columns, depth = weight.shape
            small = x.numel() <= _MAX_ROWS * depth and weight.numel() <= _MAX_WEIGHT
            aligned = weight.is_contiguous() and columns % 8 == depth % 8 == weight.data_ptr() % 16 == 0
            if small and aligned and weight.element_size() == 2:
                return torch.ops.ex.hgemm(x.reshape(-1, depth), weight.T).view(*x.shape[:-1], columns)
        return func(*args, **kwargs or {})


def _run_step(model: Any, inputs: dict[str, Any]) -> Any:
    """The model's forward pass, with one kernel for each layer's write to the cache where its own code has five."""
    argument = cache_argument(inputs)
    cache, lengths = inputs[argument], []
    numbers, _, ends = step_tensors(inputs)[2].flatten(1)
    slots = torch.add(ends - 1, numbers, alpha=cache.layers[0].max_cache_len)

    def update(key: Tensor, value: Tensor, index: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        layer = cache.layers[index]
        torch.ops.ex.reshape_and_cache(key[:, :, 0], value[:, :, 0], layer.keys, layer.values, slots)
        lengths.append(layer.cumulative_length)  # a layer that is written in another way counts for itself
        return layer.keys, layer.values

    writer = copy.copy(cache)
    writer.update = update
    with _StreamedLinears():
        output = model(**inputs | {argument: writer, "return_dict": True})
    if lengths:
        torch._foreach_add_(lengths, 1)
    for name in [name for name, value in output.items() if value is writer]:
        output[name] = cache
    return output


def _compiled(model: Any, reason: Unsupported) -> Callable[..., Any]:
    note(f"ex_kernels leaves the steps of {type(model).__name__} to torch.compile, because {reason}.")
    return type(model).get_compiled_call(model, None)


class _Steps:
    """What `generate` calls for each token. The first step warms up, the second captures, and the rest replay."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.recorder: Recorder | None = None
        self.replay: Callable[[], None] | None = None
        self.compiled: Callable[..., Any] | None = None
        self.room = 0

    def __call__(self, **inputs: Any) -> Any:
        if self.compiled is None:
            try:
                tensors = self._admit(inputs)
            except Unsupported as reason:
                self.compiled = _compiled(self.model, reason)
            else:
                return self._step(inputs, tensors)
        return self.compiled(**inputs)

    def _admit(self, inputs: dict[str, Any]) -> tuple[Tensor, ...]:
        tensors = step_tensors(inputs)
        cache = inputs[cache_argument(inputs)]
        shapes = [tensor.shape for tensor in tensors]
        if self.recorder is None:
            check_cache(cache)
            check_model(self.model)
            self.cache, self.keys, self.shapes = cache, cache.layers[0].keys, shapes
        elif cache is not self.cache or cache.layers[0].keys is not self.keys or shapes != self.shapes:
            raise Unsupported("the cache or the batch has changed")
        return tensors

    def _take_slot(self) -> None:
        """A write past a sequence's end would land in its neighbour."""
        if self.room == 0:
            layer = self.cache.layers[0]
            self.room = max(layer.max_cache_len - int(layer.cumulative_length), 0)
            if self.room == 0:
                raise RuntimeError(f"generate: the static cache is full, at {layer.max_cache_len} tokens")
        self.room -= 1

    def _step(self, inputs: dict[str, Any], tensors: tuple[Tensor, ...]) -> Any:
        self._take_slot()
        if self.recorder is None:
            self.recorder = Recorder(self.keys.device)
            return self.recorder.warm_up(lambda: _run_step(self.model, inputs))
        if self.replay is None:
            self.buffers = ids, positions, spans = [tensor.clone() for tensor in tensors]
            mask = inputs["attention_mask"]
            mask = dict.fromkeys(mask, spans) if isinstance(mask, dict) else spans
            fixed = inputs | {"input_ids": ids, "position_ids": positions, "attention_mask": mask}
            self.replay, self.output = self.recorder.capture(lambda: _run_step(self.model, fixed))
        else:
            for buffer, tensor in zip(self.buffers, tensors, strict=True):
                buffer.copy_(tensor)
        self.replay()
        return self.output


class StepChooser(ModelMethod):
    """Stands in for `get_compiled_call`."""

    def __call__(self, compile_config: Any) -> Callable[..., Any]:
        model = self.model
        if compile_config is not None:
            return type(model).get_compiled_call(model, compile_config)
        try:
            check_attention(model)
        except Unsupported as reason:
            return _compiled(model, reason)
        return _Steps(model)
