"""Builds one layer's experts, from a checkpoint that has them one by one or stacked."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ex_kernels.transformers.checkpoint.errors import CheckpointError
from ex_kernels.transformers.checkpoint.linears import Reservation, Rounding, check_finite, packed_bytes
from ex_kernels.transformers.checkpoint.names import ExpertKeys
from ex_kernels.transformers.checkpoint.ranges import check_underflow, narrow_weight
from ex_kernels.transformers.checkpoint.reader import Reader
from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.experts import read_experts
from ex_kernels.transformers.layers import building
from ex_kernels.transformers.layers.packed import Projection

_GATE, _UP, _DOWN = range(3)


class _Source(NamedTuple):
    """Where some rows of one of the stock module's parameters come from: a key for each expert, or one for all."""

    parameter: str
    rows: slice
    keys: list[str]


class ExpertLayer:
    """Claims the tensors of `module`, a stock experts module on the meta device.

    `keys` names the experts one by one, or is the checkpoint's key for each of the module's own tensors.
    """

    def __init__(
        self, reader: Reader, keys: ExpertKeys | dict[str, str], module: Any, rounding: Rounding | None
    ) -> None:
        self.reader, self.module = reader, module
        self.is_stacked = not isinstance(keys, ExpertKeys)
        self.count, self.dtype = len(module.down_proj), module.down_proj.dtype
        self.prefix = keys.prefix if isinstance(keys, ExpertKeys) else keys["down_proj"].rpartition(".")[0]
        self.sources = self._find_sources(keys)
        self.matrices = [source for source in self.sources if not source.parameter.endswith("_bias")]
        packed = [key for source in self.matrices for key in source.keys if reader.is_packed(key)]
        self.is_packed, self.rounding = bool(packed), None if packed else rounding
        if packed or rounding:
            try:
                building.check_expert_sizes(module)
            except Unsupported as reason:
                raise CheckpointError(f"{self.prefix} cannot run on our ops, because {reason}") from None
        self.transposed = self.is_stacked and any(map(self._is_stored_transposed, self.matrices))
        for source in self.sources:
            is_matrix, blank = source in self.matrices, self._place(module, source)
            blank = blank if self.is_stacked else blank[0]
            for key in source.keys:
                if packed and is_matrix and not reader.is_packed(key):
                    raise self._not_packed(key, packed[0])
                reader.claim(key, blank, self.transposed and is_matrix)
        for source in self.matrices if packed else ():
            blanks = {reader.blank(key).format: (key, reader.blank(key)) for key in source.keys}
            if not building.can_join([blank for _, blank in blanks.values()]):
                found = " and ".join(f"{key} is in {format}" for format, (key, _) in blanks.items())
                raise CheckpointError(f"{found}, but a layer's experts need one format for each projection")

    def _halves(self) -> tuple[slice, slice]:
        if not self.module.is_concatenated:
            return slice(0, None, 2), slice(1, None, 2)
        width = self._place(self.module, _Source("down_proj", slice(None), [])).shape[2]
        return slice(width), slice(width, None)

    def _find_sources(self, keys: ExpertKeys | dict[str, str]) -> list[_Source]:
        whole, (gate, up) = slice(None), self._halves()
        first = {_GATE: ("gate_up_proj", gate), _UP: ("gate_up_proj", up)}
        places = (first if self.module.has_gate else {_UP: ("up_proj", whole)}) | {_DOWN: ("down_proj", whole)}
        parts = {"weight": ""} | ({"bias": "_bias"} if self.module.has_bias else {})
        if not isinstance(keys, ExpertKeys):
            names = dict.fromkeys(name + suffix for suffix in parts.values() for name, _ in places.values())
            return [_Source(name, whole, [keys[name]]) for name in names]
        return [
            _Source(name + suffix, rows, keys.of(projection, self.count, part))
            for part, suffix in parts.items()
            for projection, (name, rows) in places.items()
        ]

    @staticmethod
    def _place(module: Any, source: _Source) -> Tensor:
        """A view `[E, N, K]`, or `[E, N]` of a bias."""
        parameter = getattr(module, source.parameter)
        return (parameter.mT if module.is_transposed and parameter.dim() == 3 else parameter)[:, source.rows]

    def _is_stored_transposed(self, source: _Source) -> bool:
        """One of the two matrices is not square, and tells for both."""
        experts, rows, k = self._place(self.module, source).shape
        (key,), tensors = source.keys, self.reader.tensors
        return rows != k and key in tensors and tensors.header(key).shape == (experts, k, rows)

    def _not_packed(self, key: str, peer: str) -> CheckpointError:
        codes = self.reader.weights[peer].get("codes", peer)
        like_peer = key.rpartition(".")[0] + codes[codes.rindex(".") :]
        if key not in self.reader.tensors:
            return self.reader.lacks(key if self.is_stacked else like_peer)
        if self.reader.tensors.header(key).dtype.itemsize == 1:
            return self.reader.lacks(f"{key}_scale")
        return CheckpointError(f"{key} is in 16 bits and {peer} is not: a layer's experts are all packed, or none is")

    @property
    def parameters(self) -> set[str]:
        """Those of the module that this class loads."""
        return {source.parameter for source in self.sources}

    @property
    def order_bytes(self) -> int:
        """The most that act-order adds to the placeholder's size: an index of each input, for gate and for up."""
        hidden = self._place(self.module, _Source("down_proj", slice(None), [])).shape[1]
        may_reorder = any(self.reader.may_reorder(source.keys[0]) for source in self.matrices)
        return 2 * self.count * hidden * torch.int64.itemsize if may_reorder else 0

    def placeholder(self) -> nn.Module:
        if not self.is_packed and self.rounding is None:
            return self.module
        size = sum(self._place(self.module, source).nbytes for source in self.sources if source not in self.matrices)
        for source in self.matrices:
            first = self._place(self.module, source)[0]
            blank = self.rounding.blank(first) if self.rounding else self.reader.blank(source.keys[0])
            size += packed_bytes(blank, self.dtype) * self.count
        return Reservation(size)

    def load(self, device: torch.device) -> nn.Module:
        if self.is_packed:
            return self._load_packed(device)
        if self.rounding is None:
            return self._fill(self.module, device)
        scratch = copy.copy(self.module)  # its 16-bit weights die with it
        scratch._parameters = dict(scratch._parameters)
        return building.round_experts(self._fill(scratch, device), *self.rounding)

    def _fill(self, module: nn.Module, device: torch.device) -> nn.Module:
        for name in self.parameters:
            setattr(module, name, nn.Parameter(torch.empty_like(getattr(module, name), device=device), False))
        for source in self.sources:
            place, is_matrix = self._place(module, source), source in self.matrices
            for key, part in zip(source.keys, [place] if self.is_stacked else place, strict=True):
                self.reader.read_into(key, part.mT if self.transposed and is_matrix else part)
                if self.rounding:
                    check_finite(key, part)
        return module

    def _read_packed(self, source: _Source, device: torch.device) -> list[tuple[Projection, list[str]]]:
        projection, scale_keys = self.reader.read_packed(source.keys, device)
        for other in self.sources:
            if (other.parameter, other.rows) == (f"{source.parameter}_bias", source.rows):
                biases = torch.stack([self.reader.read(key, self.dtype, torch.device("cpu")) for key in other.keys])
                projection = projection._replace(bias=biases.view(self.count, -1).to(device))
        if self.is_stacked and source.parameter == "gate_up_proj":
            return [(projection.select(1, rows), scale_keys) for rows in self._halves()]
        return [(projection, scale_keys)]

    def _load_packed(self, device: torch.device) -> nn.Module:
        projections, ranges = [], []
        for source in self.matrices:
            for wide, scale_keys in self._read_packed(source, device):
                weight, its_ranges = narrow_weight(scale_keys, wide.weight, self.dtype)
                projections.append(wide._replace(weight=weight))
                ranges.append(its_ranges)
        check_underflow(*ranges)
        return building.build_experts(*projections, **building.gating_of(read_experts(self.module)))
