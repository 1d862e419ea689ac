"""What concerns a whole model whose experts lie in host memory: its counts, its turns and its guards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ex_kernels.transformers.common import ModelMethod
from ex_kernels.transformers.generation.capture import Recorder, Result
from ex_kernels.transformers.generation.workspace import Workspace, Workspaces
from ex_kernels.transformers.offload.module import HostExperts
from ex_kernels.transformers.offload.pool import ExpertPool


class ExpertReads(NamedTuple):
    """An expert counts once for each call of its layer that uses it."""

    hits: int
    misses: int
    budget: int  # in bytes; the largest, if GPUs differ


def _host_experts(model: nn.Module, prefix: str = "") -> dict[str, HostExperts]:
    return {name: module for name, module in model.named_modules(prefix=prefix) if isinstance(module, HostExperts)}


def pools_of(model: nn.Module) -> list[ExpertPool]:
    return list(dict.fromkeys(module.pool for module in _host_experts(model).values()))


def expert_reads(model: nn.Module) -> ExpertReads | None:
    """How many reads of an expert, since `load`, found it on the GPU. None if no expert lies in host memory.

    It waits for the GPU.

    Args:
        model: A model from `load`, or a module that holds one.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expert_reads: model has type {type(model).__name__}, but needs a transformers model")
    if not (pools := pools_of(model)):
        return None
    hits, misses = map(sum, zip(*(pool.counts.tolist() for pool in pools), strict=True))
    return ExpertReads(hits, misses, max(pool.budget for pool in pools))


class _RecorderInTurn:
    """A `Recorder` whose graphs wait for their turn, as the layers' own code does."""

    def __init__(self, pool: ExpertPool) -> None:
        self._pool = pool
        self._recorder: Recorder | None = None  # making one is a capture, whose failure only its caller can handle

    def capture(self, call: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        self._recorder = self._recorder or Recorder(self._pool.device)
        replay, result = self._recorder.capture(call)
        return partial(self._pool.replay, replay), result

    def forget(self) -> None:
        if self._recorder is not None:
            self._recorder.forget()


class _WorkspacesInTurn(Workspaces):
    def __init__(self, pools: list[ExpertPool]) -> None:
        super().__init__()
        self._pools = pools

    @contextlib.contextmanager
    def borrow(self, *args: Any, **kwargs: Any) -> Iterator[Workspace]:
        with super().borrow(*args, **kwargs) as workspace:
            recorders: dict[Any, Any] = workspace.recorders
            for pool in self._pools:
                recorders.setdefault(pool.device, _RecorderInTurn(pool))
            yield workspace


def take_turns(model: nn.Module) -> None:
    """Keeps the graphs of our decode loop from overwriting a stage that another thread is about to read."""
    for owner in model.modules():
        if (loop := vars(owner).get("_ex_loop")) and (pools := pools_of(owner)):
            loop.workspaces = _WorkspacesInTurn(pools)


class _Apply(ModelMethod):
    """Stands in for `_apply`, so that `to` is refused before it has changed the layers ahead of the experts."""

    def __call__(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        model = self.model
        for module in _host_experts(model).values():
            module._apply(fn)
        return type(model)._apply(model, fn, *args, **kwargs)


def _check_state(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, module in _host_experts(model, prefix.removesuffix(".")).items():
        module.check_state(state, f"{name}.")


def guard_host_experts(model: nn.Module) -> None:
    if _host_experts(model):
        vars(model)["_apply"] = _Apply(model)
        model.register_load_state_dict_pre_hook(_check_state)
