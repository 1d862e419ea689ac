"""Keeps torch.compile right when an op writes views. Eager calls never come here.

Inductor (seen in torch 2.13) has two faults, and both silently put the writes in the wrong place:

- If an op writes two graph inputs that share a storage, it clones the second without its offset. So such a call is
  traced on copies, or as steps that write one tensor each.
- It takes the offset of a view cut inside the graph, such as `kv[1]`, to be 0 if that offset is symbolic, for want of
  a lowering (https://github.com/pytorch/pytorch/issues/198068). So that lowering is added where it is missing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

# Inductor would drop a copy that it can see through, and so bring back the first fault.
_VIEWS = torch.library.Library("ex_views", "DEF")
_VIEWS.define("copy(Tensor view) -> Tensor")
_VIEWS.impl("copy", lambda view: view.clone(memory_format=torch.contiguous_format), "CompositeExplicitAutograd")


def _share_storage(first: Any, second: Any) -> bool:
    # The wrappers of graph inputs each have a storage of their own; the fake tensors inside them know the truth.
    one, other = (torch._from_functional_tensor(tensor.elem).untyped_storage() for tensor in (first, second))
    return bool(one._cdata == other._cdata)


def _lower_symbolic_offsets() -> None:
    from torch._inductor import lowering  # takes seconds, so only a compilation that needs it pays
    from torch._inductor.virtualized import V

    def traced_offset(view: object) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    op = torch.ops.aten.sym_storage_offset.default
    if op not in lowering.lowerings or op in lowering.fallbacks:
        lowering.fallbacks.discard(op)
        lowering.register_lowering(op)(traced_offset)


def protect_written_views(overload: Any, in_steps: Callable[..., None] | None, library: torch.library.Library) -> None:
    """For an op that writes its arguments. `in_steps` is as in `define`."""
    if not hasattr(torch.library, "register_torch_dispatch"):  # before torch 2.5
        return
    from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

    parameters = overload._schema.arguments
    names, written_names = [p.name for p in parameters], [p.name for p in parameters if p.alias_info is not None]

    def functionalize(mode: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = dict(zip(names, args, strict=False)) | kwargs
        written = {name: named[name] for name in written_names if isinstance(named.get(name), FunctionalTensor)}
        if any(isinstance(tensor.storage_offset(), torch.SymInt) for tensor in written.values()):
            _lower_symbolic_offsets()
        if not any(_share_storage(*pair) for pair in itertools.combinations(written.values(), 2)):
            return mode.__torch_dispatch__(op, types, args, kwargs)
        with mode:
            if in_steps:
                return in_steps(*args, **kwargs)
            copies = {name: torch.ops.ex_views.copy(tensor) for name, tensor in written.items()}
            returned = overload(**named | copies)
            for name, tensor in written.items():
                tensor.copy_(copies[name])
            return returned

    torch.library.register_torch_dispatch(overload, FunctionalTensorMode, functionalize, lib=library)
