"""Reads a checkpoint's weights, packed or not, and keeps account of the tensors that the model has claimed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ex_kernels._checks import ANY_FLOATS, dtype_name
from ex_kernels.quant import QuantizedWeight
from ex_kernels.transformers.checkpoint.errors import CheckpointError
from ex_kernels.transformers.checkpoint.layouts import (
    CheckpointCall,
    Layout,
    Parts,
    expected_key,
    find_layout,
    group_by_weight,
)
from ex_kernels.transformers.checkpoint.ranges import check_underflow, narrow_tensor, narrow_weight
from ex_kernels.transformers.checkpoint.schemes import Scheme
from ex_kernels.transformers.checkpoint.tensors import Header, Tensors
from ex_kernels.transformers.common import logger
from ex_kernels.transformers.layers.building import join_experts
from ex_kernels.transformers.layers.packed import Projection

_BATCH_VALUES = 2**26  # converted at once; the scratch is about four bytes for each
_HARMLESS = (
    r"\.inv_freq$",  # the model computes it
    r"[._](input|output|activation|[qkv]|kv|prob)_(global_)?(scale|scale_ub|zero_point)$",  # these stay in 16 bits
    r"(^|\.)(visual|(vision|audio)_(tower|model)|embed_(vision|audio)|multi_modal_projector)\.",
)


class _Packed(NamedTuple):
    parts: Parts
    layout: Layout
    blank: QuantizedWeight  # one matrix, on the meta device
    stack: int  # the matrices in each of its tensors, or 0 for a single one
    shared: set[str]  # the roles that a stack has only once


def _has_entry_for_each(role: str, shape: Sequence[int], stack: int) -> bool:
    """Stacked experts may share one scale, or one order."""
    return len(shape) > (role == "group_index") and shape[0] == stack


class Reader:
    """A weight goes by the key that it would have in 16 bits: `LAYER.weight` also stands for `LAYER.qweight` and so on.

    Each weight is claimed before any is read, so that a missing or misshapen tensor shows at once.
    """

    def __init__(self, name: str, tensors: Tensors, scheme: Scheme | None) -> None:
        self.name, self.tensors, self.scheme = name, tensors, scheme
        self.weights = group_by_weight(tensors.entries)
        self._claimed: set[str] = set()
        self._packed: dict[str, _Packed] = {}
        self._layouts: dict[Any, tuple[Layout, QuantizedWeight]] = {}  # thousands of weights share a few

    def is_packed(self, key: str) -> bool:
        parts = self.weights.get(key, {})
        if "codes" in parts or "values" not in parts:
            return bool(parts)
        return "scales" in parts and self.tensors.header(key).dtype.itemsize == 1

    def lacks(self, key: str, why: str = "") -> CheckpointError:
        return CheckpointError(f"{self.name} lacks the tensor {key}{why}")

    def claim(self, key: str, blank: Tensor, transposed: bool = False) -> None:
        """`blank` has the model's shape and dtype. A `transposed` one is stored with its last two sizes swapped."""
        if self.is_packed(key):
            return self.claim_packed(key, blank.shape, transposed)
        if key not in self.tensors:
            raise self.lacks(key)
        (dtype, shape), needed = self.tensors.header(key), (blank.mT if transposed else blank).shape
        if blank.is_floating_point() and dtype not in ANY_FLOATS:
            needs = f"16-bit or 32-bit floats, or the tensor {key}_scale"
            raise CheckpointError(f"{key} has dtype {dtype_name(dtype)}, but needs {needs}")
        if shape != needed:
            raise CheckpointError(f"{key} has shape {list(shape)}, but needs {list(needed)}, by config.json")
        self._claimed.add(key)

    def _require(self, key: str, parts: Parts, roles: Iterable[str]) -> None:
        for role in roles:
            if role not in parts:
                raise self.lacks(expected_key(key, parts, role))

    def claim_packed(self, key: str, shape: Sequence[int], transposed: bool = False) -> None:
        parts = dict(self.weights[key])
        if self.scheme is None:
            raise CheckpointError(f"{self.name} has {min(parts.values())}, but no quantization_config in config.json")
        if len(shape) not in (2, 3):
            raise CheckpointError(f"{key} is packed, but only matrices can be: it has shape {list(shape)}")
        if "values" in parts:
            parts.setdefault("codes", parts.pop("values"))
        self._require(key, parts, ("codes", "scales"))
        stack = shape[0] if len(shape) == 3 else 0
        headers = {role: self.tensors.header(part) for role, part in parts.items() if role != "shape"}
        shared: set[str] = set()
        if stack:
            if (found := headers["codes"].shape)[:1] != (stack,):
                raise CheckpointError(f"{parts['codes']} has shape {list(found)}, but needs {stack} experts first")
            shared = {role for role, (_, sizes) in headers.items() if not _has_entry_for_each(role, sizes, stack)}
            headers |= {
                role: Header(dtype, sizes[1:]) for role, (dtype, sizes) in headers.items() if role not in shared
            }
        matrix, said = (shape[-2], shape[-1]), self.scheme.settings(key.removesuffix(".weight"))
        signature = (frozenset(headers.items()), parts["codes"].rpartition(".")[2], matrix, said, transposed)
        if signature not in self._layouts:
            layout = find_layout(key, parts, headers, matrix, self.scheme, said, transposed)
            self._require(key, parts, layout.needs)
            blanks = {role: torch.empty(sizes, dtype=dtype, device="meta") for role, (dtype, sizes) in layout.headers}
            self._layouts[signature] = layout, layout.convert(CheckpointCall(parts), blanks).weight
        layout, blank = self._layouts[signature]
        self._packed[key] = _Packed(parts, layout, blank, stack, shared)
        self._claimed.update(parts[role] for role, _ in layout.headers)
        self._claimed.add(parts.get("shape", parts["codes"]))

    def blank(self, key: str) -> QuantizedWeight:
        """One of a claimed weight's matrices, on the meta device."""
        return self._packed[key].blank

    def may_reorder(self, key: str) -> bool:
        """Whether a claimed weight lists its inputs' groups, so that it may be in act-order."""
        return key in self._packed and "group_index" in self._packed[key].parts

    def check_leftovers(self, whole_modules: Iterable[str], ignored: Iterable[str]) -> None:
        """Refuse a tensor that would change a layer we use, or one of `whole_modules`. Warn of the others."""
        layers, prefixes = {key.rpartition(".")[0] for key in self._claimed}, tuple(f"{m}." for m in whole_modules)
        harmless, unused = re.compile("|".join([*_HARMLESS, *ignored])), []
        for key in self.tensors.entries:
            if key in self._claimed or harmless.search(key):
                continue
            layer, _, leaf = key.rpartition(".")
            scales_an_activation = leaf == "scales" and f"{layer}.qweight" not in self.tensors  # AWQ, after a GELU
            if layer not in layers and not key.startswith(prefixes) and not scales_an_activation:
                unused.append(key)
            # AutoGPTQ gives every layer a bias of zeros, and some writers give float formats such zero points.
            elif not key.endswith((".bias", "_zero_point")) or self.tensors.read(key).float().any():
                raise CheckpointError(f"{self.name} has the tensor {key}, which the model of config.json cannot use")
        if unused:
            logger.warning("ex_kernels did not use %d tensors of %s, such as %s.", len(unused), self.name, unused[0])

    def _pieces(self, batch: Sequence[tuple[_Packed, int]], role: str) -> list[tuple[str, int]]:
        return [(packed.parts[role], 0 if role in packed.shared else index) for packed, index in batch]

    def _convert(self, batch: Sequence[tuple[_Packed, int]], device: torch.device) -> Projection:
        first, _ = batch[0]
        tensors = {
            role: self.tensors.read_batch(self._pieces(batch, role), header, device)
            for role, header in first.layout.headers
        }
        try:
            return Projection(*first.layout.convert(CheckpointCall(first.parts), tensors))
        except CheckpointError:
            for matrix in batch if len(batch) > 1 else ():  # to name the one at fault
                self._convert([matrix], device)
            raise

    def read_packed(self, keys: Sequence[str], device: torch.device) -> tuple[Projection, list[str]]:
        """The matrices of these weights, joined and in float32, and the key of each one's scales."""
        matrices = [(self._packed[key], index) for key in keys for index in range(self._packed[key].stack or 1)]
        step, batches = max(1, _BATCH_VALUES // matrices[0][0].blank.shape.numel()), []
        for _, alike in groupby(matrices, lambda matrix: matrix[0].layout):
            run = list(alike)
            batches += [self._convert(run[start : start + step], device) for start in range(0, len(run), step)]
        return join_experts(batches), [packed.parts["scales"] for packed, _ in matrices]

    def read_linear(self, key: str, dtype: torch.dtype, device: torch.device) -> Projection:
        wide, scale_keys = self.read_packed([key], device)
        weight, ranges = narrow_weight(scale_keys, wide.weight, dtype)
        check_underflow(ranges)
        return wide._replace(weight=weight)

    def read(self, key: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A packed weight is unpacked."""
        if key not in self._packed:
            return narrow_tensor(key, self.tensors.read(key).to(device, copy=True), dtype)
        wide, scale_keys = self.read_packed([key], device)
        check_underflow(narrow_weight(scale_keys, wide.weight, dtype)[1])
        values = wide.dequantize().to(dtype)  # from float32, so that each is rounded once
        return values if self._packed[key].stack else values[0]

    def read_into(self, key: str, place: Tensor) -> None:
        """A 16-bit weight. Stacked experts go one by one, so that no second copy of them is made."""
        stored = self.tensors.read(key)
        for source, target in zip(stored, place, strict=True) if stored.dim() == 3 else [(stored, place)]:
            target.copy_(narrow_tensor(key, source.to(place.device), place.dtype))
