"""The portable tier's way in: after an op's usual check, its function here calls C entry points through ctypes."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ex_kernels.portable.library import PortableCall

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Support(NamedTuple):
    """How the tier serves an op. `limits` names the calls that go to torch's operations, as in "float32"."""

    family: str
    limits: str
    function: Callable[..., Any]


_SUPPORT: dict[str, Support] = {}


def serves(op: str, family: str, limits: str = "") -> Callable[[_Function], _Function]:
    """Declare the tier's function for `op`, which is a name such as "rms_norm" or "topk_softmax.out".

    The function gets a `PortableCall`, then every argument of the schema, checked. It returns what the op returns, or
    NotImplemented, before it has written anything, to leave the call to torch's operations.
    """

    def declare(function: _Function) -> _Function:
        _SUPPORT[op] = Support(family, limits, function)
        return function

    return declare


@functools.cache
def supported_ops() -> dict[str, Support]:
    """Every op that the tier has kernels for. Their modules load at the first use, which other tiers never make."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return _SUPPORT


def describe() -> dict[str, str]:
    """For each family of ops, one line on what serves it."""
    limits: dict[str, dict[str, None]] = {}
    for support in supported_ops().values():
        limits.setdefault(support.family, {}).update({support.limits: None} if support.limits else {})
    return {
        family: "kernels" + (f", but torch for {'; '.join(left)}" if left else "")
        for family, left in sorted(limits.items())
    }


def run_portable(op: str, device: torch.device, outputs: Any, arguments: Sequence[Any]) -> Any:
    """The op's result, or NotImplemented if the tier does not serve this call."""
    if (support := supported_ops().get(op)) is None:
        return NotImplemented
    return support.function(PortableCall(op.partition(".")[0], device, outputs), *arguments)
