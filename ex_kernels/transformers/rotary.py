"""Rotary embedding, for which transformers has no hook.

An attention module calls its file's global `apply_rotary_pos_emb`. A patched module runs the same code over a copy of
those globals, in which that one name is ours. The cosines and sines stay the model's, so any scaling of them holds.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ex_kernels.transformers.common import Unsupported, agree, noise, note_fallback, obstacle, replace_forward

_ROTARY_EMBEDDING = torch.ops.ex.rotary_embedding.default
_GLOBAL = "apply_rotary_pos_emb"


def _table(cos: Tensor, sin: Tensor, batch: int, copies: int) -> tuple[Tensor, Tensor]:
    """Positions and a cache with one row for each token. All layers get the same `cos`, so it carries them."""
    made = getattr(cos, "_ex_table", None)
    if made is None or made[0] is not sin or made[1].shape[0] != batch:
        rows, length, width = cos.shape
        cache = torch.cat([cos[..., : width // copies], sin[..., : width // copies]], dim=2).flatten(0, 1)
        positions = torch.arange(rows * length, device=cos.device).view(rows, length).expand(batch, length)
        made = vars(cos)["_ex_table"] = (sin, positions, cache)
    return made[1:]


def _rotate(
    own: Callable[..., Any], copies: int, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any
) -> tuple[Tensor, Tensor]:
    """Turns `query` and `key`, `[B, heads, S, D]`, in place. `cos` and `sin` hold each angle `copies` times."""
    if more or named or cos.dim() != 3 or cos.shape[1] != query.shape[2]:
        reason = "its arguments are not just a row of angles for each token"
    elif not query.dtype == key.dtype == cos.dtype:  # the model's own code would promote
        reason = "the heads and the angles differ in dtype"
    else:
        reason = obstacle(query, key, cos, sin)
    if reason:
        note_fallback("rotary", reason)
        return own(query, key, cos, sin, *more, **named)
    positions, cache = _table(cos, sin, query.shape[0], copies)
    _ROTARY_EMBEDDING(positions, query.transpose(1, 2), key.transpose(1, 2), query.shape[3], cache, True)
    return query, key


def _matches(own: Callable[..., Any], copies: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    query, key = noise(generator, 2, 4, 3, 16), noise(generator, 2, 2, 3, 16)
    cos, sin = (noise(generator, 2, 3, 8).repeat(1, 1, copies) for _ in range(2))
    try:
        theirs = own(query.clone(), key.clone(), cos, sin)
    except (RuntimeError, TypeError):
        return False
    return all(map(agree, _rotate(own, copies, query, key, cos, sin), theirs))


def _count_copies(own: Callable[..., Any]) -> int:
    copies = next((copies for copies in (2, 1) if _matches(own, copies)), None)
    if copies is None:
        raise Unsupported("it does not pair the two halves of a head")
    return copies


def _clone(function: Any, names: dict[str, Any], closure: tuple[CellType, ...] | None) -> Callable[..., Any]:
    clone = FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


def _rewrapped(wrapper: Any) -> Callable[..., Any]:
    """A decorator's wrapper, around our copy of the function that it closes over."""
    inner, cells = wrapper.__wrapped__, getattr(wrapper, "__closure__", None) or ()
    held = CellType(inner)  # cells compare by their contents, and may be empty
    if held not in cells:
        raise Unsupported("its forward has a decorator that cannot be applied to a copy")
    ours = CellType(_with_our_rotary(inner))
    return _clone(wrapper, wrapper.__globals__, tuple(ours if cell == held else cell for cell in cells))


@functools.cache
def _with_our_rotary(function: Any) -> Callable[..., Any]:
    if hasattr(function, "__wrapped__"):
        return _rewrapped(function)
    if _GLOBAL not in function.__code__.co_names:
        raise Unsupported(f"its code does not call {_GLOBAL}")
    own = function.__globals__[_GLOBAL]
    names = {**function.__globals__, _GLOBAL: functools.partial(_rotate, own, _count_copies(own))}
    return _clone(function, names, function.__closure__)


def _is_watched(attention: nn.Module) -> bool:
    """Whether a hook may have kept a projection's output, which turning it in place would change."""
    children = attention._modules.values()
    return bool(nn.modules.module._global_forward_hooks) or any(c is not None and c._forward_hooks for c in children)


def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    own = type(self).forward
    # Inductor fuses the model's own rotary with the norm before it and the write to the cache.
    if not is_compiling():
        if not _is_watched(self):
            return _with_our_rotary(own)(self, *args, **kwargs)
        note_fallback("rotary", "a hook may hold the queries or keys, which ours turns in place")
    return own(self, *args, **kwargs)


def replace_rotary(attention: nn.Module) -> None:
    own = type(attention).forward
    _with_our_rotary(own)
    _count_copies(inspect.unwrap(own).__globals__[_GLOBAL])  # it may have changed since the copy was made
    replace_forward(attention, forward, None)
