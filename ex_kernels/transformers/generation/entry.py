"""The way in. transformers' `generate` resolves a call as ever, and its decoding method then offers it to our loop.

A stand-in for `generate` on the model itself would not do. If it held the model, `del model` would free nothing, and
if it did not, the model of `load(name).generate(...)` would die before the call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ex_kernels.transformers import _compat, _compat_batching
from ex_kernels.transformers.cache_dtype import note_if_narrowed
from ex_kernels.transformers.common import Unsupported, note
from ex_kernels.transformers.generation.loop import Generation
from ex_kernels.transformers.generation.workspace import Workspaces
from ex_kernels.transformers.layers.decoder import find_decoder

_RESOLVED = ("logits_processor", "stopping_criteria", "generation_config")


class DecodeLoop:
    """Marks a model, and holds what it keeps between calls. A copy, or a pickled one, starts empty."""

    def __init__(self) -> None:
        _wrap_decoding_methods()
        self.workspaces = Workspaces()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def _admit(model: Any, search: str | None, args: tuple[Any, ...], arguments: dict[str, Any]) -> Generation | None:
    processors, criteria, config = (arguments.pop(name, None) for name in _RESOLVED)
    if config is not None and config.compile_config is not None and not config.disable_compile:
        note_if_narrowed(model)
        return None  # the caller asks for torch.compile
    decoder = None
    try:
        if len(args) != 1 or processors is None or criteria is None or config is None:
            raise Unsupported("its decoding method is called in a way that we do not know")
        decoder = find_decoder(model)
        if search is not None:
            raise Unsupported(f"the call is {search}")
        return Generation(model, decoder, args[0], processors, criteria, config, arguments)
    except Unsupported as reason:
        note(f"ex_kernels leaves generate of {type(model).__name__} to transformers' loop, because {reason}.")
    note_if_narrowed(model)
    if decoder is not None:
        config.disable_compile = True  # our layers need no compiler; the config is this call's own copy
    return None


def _offering(method: Callable[..., Any], search: str | None) -> Callable[..., Any]:
    @functools.wraps(method)
    def decode(model: Any, *args: Any, **kwargs: Any) -> Any:
        loop = vars(model).get("_ex_loop")
        if loop is not None and (generation := _admit(model, search, args, kwargs.copy())):
            return generation.run(loop.workspaces)
        return method(model, *args, **kwargs)

    return decode


@functools.cache
def _wrap_decoding_methods() -> None:
    """Once in a process. A model that is not marked goes straight through."""
    _compat.wrap_decoding_methods(_offering)
    _compat_batching.wrap_manager_factory()


def install(model: nn.Module) -> None:
    """Gives our loop to each model in `model` that can generate."""
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel) and owner.can_generate():
            vars(owner)["_ex_loop"] = DecodeLoop()


def release_memory(model: nn.Module) -> None:
    """Free the caches and CUDA graphs that `generate` keeps between calls. The next call makes new ones.

    Args:
        model: A patched model, or a module that holds one.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"release_memory: model has type {type(model).__name__}, but needs a transformers model")
    for owner in model.modules():
        if loop := vars(owner).get("_ex_loop"):
            loop.workspaces.release()
