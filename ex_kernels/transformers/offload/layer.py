"""One layer's experts in host memory, as a row of bytes for each."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ex_kernels.host_memory import map_host_memory
from ex_kernels.torch_tier.expert_cache import PART_MULTIPLE


class _Part(NamedTuple):
    """A dense tensor `[E, ...]` of the module, and where an expert's share of it lies in a row."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    start: int
    size: int

    def view_of(self, rows: Tensor) -> Tensor:
        """`rows` is uint8 `[E, size]`."""
        values = rows.view(self.dtype)
        return values.as_strided(self.shape, (values.stride(0), *self.strides[1:]))


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: t.detach() for name, t in (module._parameters | module._buffers).items() if t is not None}


def _replace(module: Any, tensors: dict[str, Any]) -> None:
    for name, tensor in tensors.items():
        (module._parameters if name in module._parameters else module._buffers)[name] = tensor


def _rows_of(tensor: Tensor) -> Tensor:
    """The bytes of each expert, in the order in which they lie."""
    in_order = tensor if tensor.is_contiguous() else tensor.mT
    return in_order.view(len(tensor), -1).view(torch.uint8)


class HostLayer:
    """Takes the tensors out of `module`, a stock or packed experts module. `settle` gives it others to run on.

    A tensor that cannot be copied in whole units, such as one number for each expert, stays on the device.
    """

    cache: Tensor
    table: Tensor
    out: Tensor

    def __init__(self, module: nn.Module, count: int, device: torch.device) -> None:
        self.module, self.count, self.device = module, count, device
        tensors = {
            name: tensor if tensor.dim() == 3 and tensor.mT.is_contiguous() else tensor.contiguous()
            for name, tensor in _tensors(module).items()
        }
        self.parts: list[_Part] = []
        self.size = 0  # of one expert
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].nbytes):  # so the codes are best aligned
            if tensor.shape[:1] == (count,) and (size := tensor.nbytes // count) % PART_MULTIPLE == 0:
                self.parts.append(_Part(name, tensor.dtype, tensor.shape, tensor.stride(), self.size, size))
                self.size += size
        self.host, self.store = (memory.view(count, self.size) for memory in map_host_memory(count * self.size, device))
        for part in self.parts:
            self.host[:, part.start : part.start + part.size] = _rows_of(tensors.pop(part.name)).cpu()
        self.kept = {name: tensor.cpu() for name, tensor in tensors.items()}
        _replace(module, dict.fromkeys(_tensors(module)))

    @property
    def kept_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.kept.values())

    def settle(self, stage: Tensor, cache: Tensor, table: Tensor) -> None:
        """From now on the module's tensors are views of `stage`. The cache starts with the first experts."""
        self.out, self.cache, self.table = stage[: self.count * self.size], cache.view(-1, self.size), table
        self.part_sizes = torch.tensor([part.size for part in self.parts], device=self.device)
        self.cache.copy_(self.host[: len(self.cache)])
        table[0], table[1] = torch.arange(len(self.cache), device=self.device), 0
        blocks = self.out.split([self.count * part.size for part in self.parts])
        views = {p.name: p.view_of(block.view(self.count, -1)) for p, block in zip(self.parts, blocks, strict=True)}
        _replace(self.module, views | {name: tensor.to(self.device) for name, tensor in self.kept.items()})

    def host_tensors(self) -> dict[str, Tensor]:
        """By the module's names. Nothing is copied."""
        return {p.name: p.view_of(self.host[:, p.start : p.start + p.size]) for p in self.parts} | self.kept

    def host_module(self) -> Any:
        """A whole module, on the CPU."""
        double = copy.copy(self.module)
        vars(double).update(_parameters=dict(double._parameters), _buffers=dict(double._buffers))
        _replace(double, {name: tensor.contiguous() for name, tensor in self.host_tensors().items()})
        return double
