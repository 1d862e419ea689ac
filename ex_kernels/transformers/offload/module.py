"""The module that stands in for experts that lie in host memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.experts import run_experts, run_routed_experts
from ex_kernels.transformers.layers.experts import PackedExperts, QuantizedExperts
from ex_kernels.transformers.layers.packed import Projection
from ex_kernels.transformers.offload.pool import ExpertPool

_TOPK_SOFTMAX = torch.ops.ex.topk_softmax.default


def refuse(action: str) -> NoReturn:
    raise RuntimeError(f"a model with experts in host memory cannot {action}; load it without expert_memory for that")


class HostExperts(PackedExperts):
    """Runs the module that it replaces, packed or not, after fetching the experts that the call needs.

    That module is no child of it, because its tensors hold whichever layer ran last.
    """

    def __init__(self, pool: ExpertPool, index: int, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.pool, self.index, self.layer, self.dtype = pool, index, pool.layers[index], dtype
        module = self.layer.module
        self.formats, self.num_experts, self._is_packed = {}, self.layer.count, isinstance(module, PackedExperts)
        self._gathers = any(part.name.endswith("_order") for part in self.layer.parts)
        self.routes = not self._is_packed or (isinstance(module, QuantizedExperts) and not self._gathers)

    def extra_repr(self) -> str:
        return f"{type(self.layer.module).__name__}, {len(self.layer.cache)} of {self.num_experts} experts cached"

    def _run(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if is_compiling():  # a compiled graph cannot hold the turn
            return torch.compiler.disable(self._run)(hidden, ids, weights)
        module: Any = self.layer.module
        with self.pool.turn():
            # Act-order reads the order of the nearest expert for an id that names none.
            self.pool.fetch(self.index, ids.clamp(0, self.num_experts - 1) if self._gathers else ids)
            return module(hidden, ids, weights) if self._is_packed else run_experts(module, hidden, ids, weights)

    def route_and_run(self, hidden: Tensor, logits: Tensor, topk: int, renormalize: bool) -> Tensor:
        """The experts' launch routes again, as it does for resident ones, so that it adds in the same order."""
        module: Any = self.layer.module
        with self.pool.turn():
            self.pool.fetch(self.index, _TOPK_SOFTMAX(logits, topk, renormalize)[1])
            if self._is_packed:
                return module.route_and_run(hidden, logits, topk, renormalize)
            return run_routed_experts(module, hidden, logits, topk, renormalize)

    def weight_at(self, prefix: str) -> NoReturn:
        raise Unsupported("its experts are in host memory")

    def projections(self) -> tuple[Projection, Projection, Projection]:
        if not self._is_packed:
            refuse("be saved while they are not packed")
        return self.layer.host_module().projections()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self.layer.host_tensors().items()})

    def check_state(self, state: dict[str, Any], prefix: str) -> None:
        if any(key.startswith(prefix) for key in state):
            refuse("load new values for them")

    def _load_from_state_dict(self, state: dict[str, Any], name: str, *rest: Any) -> None:
        self.check_state(state, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        probe = torch.empty(0, dtype=self.dtype, device=self.pool.device)
        if ((changed := fn(probe)).dtype, changed.device) != (probe.dtype, probe.device):
            refuse("change its device or dtype")
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse("be copied or pickled")
