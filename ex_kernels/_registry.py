"""`define`, which gives an op all that every op needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ex_kernels._checks import Call, refuse_grad
from ex_kernels._extension import device_tier, load, warn_of_torch_tier
from ex_kernels._written_views import protect_written_views
from ex_kernels.portable import run_portable

_OPS = torch.library.Library("ex", "DEF")
_TWINS = torch.library.Library("ex_torch_tier", "DEF")  # called by _C for a GPU that it has no code for
_EVERY_DEVICE = "CompositeExplicitAutograd"  # a compiled CUDA kernel takes precedence over this key
_TAGS = {"tags": (torch.Tag.pt2_compliant_tag,)} if hasattr(torch.Tag, "pt2_compliant_tag") else {}


class Op:
    """An op as its documented function calls it: a missing tensor, or one that needs a gradient, is refused.

    `overload` is the bare `torch.ops.ex.NAME`, which does not spend that time.
    """

    def __init__(self, overload: Any) -> None:
        self.overload = overload
        self.call = Call(overload._schema.name.removeprefix("ex::"))
        self.tensors = tuple(
            (place, parameter.name, isinstance(parameter.type, torch.OptionalType))
            for place, parameter in enumerate(overload._schema.arguments)
            if parameter.type.isSubtypeOf(torch.OptionalType.ofTensor())
        )

    def _check_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for place, name, optional in self.tensors:
            value = args[place] if place < len(args) else kwargs.get(name)
            if isinstance(value, Tensor):
                if value.requires_grad:
                    refuse_grad(self.call.op, **{name: value})
            elif value is not None or not optional:
                self.call.refuse_type(name, value, "a tensor or None" if optional else "a tensor")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._check_tensors(args, kwargs)
        try:
            return self.overload(*args, **kwargs)
        except RuntimeError:  # the dispatcher refuses other types too, so a good call need not pay for our words
            self._check_tensors(args, kwargs)
            raise


class _Kernels:
    """What the dispatcher calls in Python: the fake, the portable and torch tiers, and the compiled module's twin."""

    def __init__(self, op: Op, check: Callable[..., Any], torch_tier: Callable[..., Any]) -> None:
        self.call = op.call
        self.name = ".".join(filter(None, (op.call.op, op.overload._schema.overload_name)))
        self.parameters = op.overload._schema.arguments
        self.required = [name for _, name, optional in op.tensors if not optional]
        self.written = [p.name for p in self.parameters if p.alias_info is not None and p.alias_info.is_write]
        self.check = check
        self.torch_tier = torch_tier

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], torch.device]:
        """All arguments in the schema's order (the dispatcher drops defaults), after the checks that all ops share."""
        named = {
            parameter.name: args[i] if i < len(args) else kwargs.get(parameter.name, parameter.default_value)
            for i, parameter in enumerate(self.parameters)
        }
        self.call.tensors(**{name: named[name] for name in self.required})  # the dispatcher lets None through
        tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
        device = self.call.same_device(tensors)
        for name in self.written:
            if name in tensors:
                self.call.writable(name, tensors[name])
        return list(named.values()), device

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        return self.check(self.call, *self._bind(args, kwargs)[0])

    def run(self, *args: Any, **kwargs: Any) -> Any:
        arguments, device = self._bind(args, kwargs)
        outputs = self.check(self.call, *arguments)
        tier = device_tier(device)
        if device.type == "cuda" and tier.name == "torch":
            warn_of_torch_tier(tier.reason)
        # Autocast would narrow the fp32 sums.
        with torch.no_grad(), torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False):
            if tier.name == "portable":
                results = run_portable(self.name, device, outputs, arguments)
                if results is not NotImplemented:
                    return results
            results = self.torch_tier(self.call, *arguments)
            if isinstance(outputs, tuple):
                return tuple(output.copy_(result) for output, result in zip(outputs, results, strict=True))
            return None if outputs is None else outputs.copy_(results)

    def run_as_twin(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.run(*args, **kwargs)
        except Exception as error:
            if module := load().module:
                module.note_failure(str(error))  # torch's stable interface drops the text on the way back to _C
            raise


def define(
    schema: str,
    check: Callable[..., Any],
    torch_tier: Callable[..., Any],
    *,
    in_steps: Callable[..., None] | None = None,
) -> Op:
    """Define `torch.ops.ex.NAME`, and return what the documented function calls.

    Both functions get a `Call`, then every argument of the schema by position, with defaults filled in. By then the
    tensors are all there and share a device, and no written one overlaps itself.

    `check` refuses bad arguments without reading values, and returns the op's outputs, empty (None if it has none).
    That makes it the fake too. `torch_tier` returns the results, in any dtype and layout: they are copied into those
    outputs. It writes the arguments that the schema marks as written itself.

    If two written arguments share a storage, torch.compile gets copies of them, which are copied back. Where that costs
    too much, as for a cache, `in_steps` takes the op's arguments and does its work by calls that write one tensor each.
    """
    full_name = schema.partition("(")[0]
    name, _, overload_name = full_name.partition(".")
    _OPS.define(schema, **_TAGS)
    _TWINS.define(schema)
    if overload_name and overload_name not in getattr(torch.ops.ex, name).overloads():
        delattr(torch.ops.ex, name)  # old torch caches a name's overloads at its first use
    overload = getattr(getattr(torch.ops.ex, name), overload_name or "default")
    op = Op(overload)
    kernels = _Kernels(op, check, torch_tier)
    _OPS.impl(full_name, kernels.run, _EVERY_DEVICE)
    _TWINS.impl(full_name, kernels.run_as_twin, _EVERY_DEVICE)
    if hasattr(torch.library, "register_fake"):
        torch.library.register_fake(f"ex::{full_name}", kernels.fake, lib=_OPS)
    else:
        _OPS.impl(full_name, kernels.fake, "Meta")
    if kernels.written:
        protect_written_views(overload, in_steps, _OPS)
    return op
