"""`load(expert_memory=...)`: decides which devices' experts wait in host memory, and reads them there."""

from __future__ import annotations

from collections import Counter, defaultdict

import torch
from torch import nn
from transformers import PreTrainedModel

from ex_kernels.transformers.checkpoint.devices import ArgumentError, Budget, DeviceMap, Placement, planned_gpus
from ex_kernels.transformers.checkpoint.experts import ExpertLayer
from ex_kernels.transformers.checkpoint.linears import Reservation
from ex_kernels.transformers.common import Unsupported, logger
from ex_kernels.transformers.expert_storage import lay_out_rows
from ex_kernels.transformers.experts import find_experts, is_experts, read_experts
from ex_kernels.transformers.offload import budget as memory
from ex_kernels.transformers.offload.budget import ExpertMemory, size_text
from ex_kernels.transformers.offload.layer import HostLayer
from ex_kernels.transformers.offload.module import HostExperts
from ex_kernels.transformers.offload.pool import ExpertPool

_CPU = torch.device("cpu")
_KEPT_BYTES = 32  # for each packed expert: its global scales and the marks of its formats never leave the device
_COPIES, _CONVERSION_BYTES = 4, 2**30  # bound what converting a layer holds at once, beside any 16-bit weights


def _nbytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


class Offloading:
    """For a model whose packed layers are placeholders. Making one reads no tensor, and refuses what cannot fit."""

    def __init__(
        self,
        model: PreTrainedModel,
        layers: dict[str, ExpertLayer],
        asked: ExpertMemory,
        device_map: DeviceMap,
        max_memory: Budget,
    ) -> None:
        self._model, self._layers, self._asked, self._max_memory = model, layers, asked, max_memory or {}
        if others := [name for name, _ in find_experts(model) if name not in layers]:
            self._cannot_offload(others[0], "it does not use transformers' ExpertsInterface")
        self._sizes = {name: _nbytes(model.get_submodule(name)) for name in layers}
        self.placement = self._place(device_map, max_memory)
        self._names: dict[torch.device, list[str]] = defaultdict(list)
        for name in layers:
            self._names[self.placement.device_of(name)].append(name)
        budgets = {device: self._budget(device) for device in self._names}
        self._budgets = {device: budget for device, budget in budgets.items() if budget is not None}
        self._read: dict[torch.device, list[HostLayer]] = defaultdict(list)
        needed = sum(self._sizes[name] for device in self._budgets for name in self._names[device])
        if needed and (free := memory.free_host_bytes()) is not None and free < needed:
            raise ArgumentError(f"the experts need {size_text(needed)} of host memory, but {size_text(free)} are free")

    def _cannot_offload(self, name: str, reason: object) -> None:
        if self._asked != "auto":
            raise ArgumentError(f"cannot keep {name} in host memory, because {reason}")
        logger.warning("ex_kernels cannot keep %s in host memory, because %s.", name, reason)

    def _room(self, device: torch.device) -> int:
        """For all weights."""
        free = memory.free_gpu_bytes(device)
        limit = self._max_memory.get(device.index or 0)
        room = free - memory.working_bytes(free) if self._asked == "auto" else free
        return room if limit is None else min(room, memory.read_size("max_memory", limit))

    def _place(self, device_map: DeviceMap, max_memory: Budget) -> Placement:
        """A plan counts only the share of each layer's experts that the GPUs will hold."""
        model, gpus, total = self._model, planned_gpus(device_map, max_memory), sum(self._sizes.values())
        if not gpus or not total:
            return Placement(model, device_map, max_memory)
        if len(gpus) == 1:
            return Placement(model, gpus[0], None)
        spare = (sum(map(self._room, gpus)) - (_nbytes(model) - total)) * 3 // 4  # layers do not fill a GPU exactly
        share = max(0, min(total, spare, total if self._asked == "auto" else self._asked * len(gpus)))
        placeholders = {name: model.get_submodule(name) for name in self._layers}
        for name, size in self._sizes.items():
            model.set_submodule(name, Reservation(size * share // total))
        placement = Placement(model, device_map, max_memory)
        for name, placeholder in placeholders.items():
            model.set_submodule(name, placeholder)
        return placement

    def _other_bytes(self, device: torch.device) -> int:
        sizes: Counter[torch.device] = Counter()
        for name, tensor in self._model.state_dict().items():
            if name.rpartition(".")[0] not in self._layers:
                sizes[self.placement.device_of(name)] += tensor.nbytes
        return sizes[device]

    def _budget(self, device: torch.device) -> int | None:
        """None if the device holds all its experts."""
        if device.type == "cpu" and (self._asked == "auto" or self.placement.is_spread):
            return None
        names = self._names[device]
        total = sum(self._sizes[name] for name in names)
        room = self._room(device) - self._other_bytes(device) if device.type == "cuda" else total
        budget = room if self._asked == "auto" else self._asked
        if min(budget, total) > room:
            left = f"{device} has {size_text(max(room, 0))} left beside the other weights"
            raise ArgumentError(f"expert_memory has {size_text(budget)}, but {left}")
        if budget >= total:
            return None
        for name in names:
            try:
                read_experts(self._layers[name].module)
            except Unsupported as reason:
                self._cannot_offload(name, reason)
                return None
        largest = max(self._sizes[name] + self._layers[name].order_bytes for name in names)
        packed = [layer for name in names if (layer := self._layers[name]).is_packed or layer.rounding]
        self._check_budget(device, budget, min(total, largest + _KEPT_BYTES * sum(layer.count for layer in packed)))
        logger.info(
            "ex_kernels keeps %s of experts in host memory, and gives them %s on %s.",
            size_text(total), size_text(budget), device,
        )  # fmt: skip
        return budget

    def _check_budget(self, device: torch.device, budget: int, least: int) -> None:
        if budget >= least:
            return
        has = f"expert_memory has {budget} bytes"
        if self._asked == "auto":
            has = f"{device} has {size_text(max(budget, 0))} left beside the other weights, a cache and scratch"
        raise ArgumentError(f"{has}, but a step needs {least} bytes ({size_text(least)}), for one layer's experts")

    def takes(self, name: str) -> bool:
        return name in self._layers and self.placement.device_of(name) in self._budgets

    def _read_layer(self, name: str, device: torch.device) -> HostLayer:
        """A GPU converts faster, and can use its budget for that until its last layer is read."""
        layer = self._layers[name]
        scratch = _COPIES * self._sizes[name] + _CONVERSION_BYTES + (_nbytes(layer.module) if layer.rounding else 0)
        converts_there = (layer.is_packed or layer.rounding) and scratch <= self._budgets[device]
        module = layer.load(device if converts_there else _CPU)
        if is_experts(module):
            lay_out_rows(module)
        return HostLayer(module, layer.count, device)

    def load(self, name: str) -> None:
        """A device's layers enter the model with the last of them."""
        device = self.placement.device_of(name)
        names, read, budget = self._names[device], self._read[device], self._budgets[device]
        with torch.inference_mode(False), torch.no_grad():  # the pool is written in either mode
            read.append(self._read_layer(name, device))
            if len(read) < len(names):
                return
            least = max(layer.count * layer.size for layer in read) + sum(layer.kept_bytes for layer in read)
            self._check_budget(device, budget, least)  # joining two formats or group sizes makes a layer grow
            if device.type == "cuda":
                torch.cuda.empty_cache()
            pool = ExpertPool(read, budget)
        for index, each in enumerate(names):
            self._model.set_submodule(each, HostExperts(pool, index, self._layers[each].dtype))
