"""Builds one layer's experts from the linear layers that a checkpoint has for each expert."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ex_kernels.int4 import Int4Weight
from ex_kernels.int4.layout import CODES_PER_WORD, GROUP_SIZES, RUN
from ex_kernels.transformers.checkpoint.files import CheckpointError
from ex_kernels.transformers.checkpoint.names import ExpertKeys
from ex_kernels.transformers.checkpoint.reader import Reader
from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.experts import read_experts
from ex_kernels.transformers.int4_experts import Int4Experts


class ExpertLayer:
    """Claims the tensors of `module`, a stock experts module on the meta device."""

    def __init__(self, reader: Reader, keys: ExpertKeys, module: nn.Module) -> None:
        self.reader, self.keys, self.module = reader, keys, module
        try:
            self.stock = read_experts(module)
        except Unsupported as reason:
            raise CheckpointError(f"{keys.prefix} cannot run on our ops, because {reason}") from None
        self.count, hidden, inner = self.stock.w2.shape
        weights = [key for expert in range(self.count) for key in keys.of(expert)]
        packed = [key for key in weights if reader.is_packed(key)]
        self.is_packed = bool(packed)
        if packed and (hidden % RUN or inner % RUN):
            raise CheckpointError(f"{keys.prefix} has sizes {hidden} and {inner}, but needs multiples of 32")
        for key, shape in zip(weights, [(inner, hidden), (inner, hidden), (hidden, inner)] * self.count, strict=True):
            if packed and not reader.is_packed(key):
                codes = f"{key.removesuffix('weight')}{reader.scheme.required[0]}"
                why = ": a layer's experts are all packed, or none is" if key in reader.tensors else ""
                raise CheckpointError(f"{reader.name} lacks the tensor {codes}{why}")
            reader.claim(key, shape)
            if self.stock.w2_bias is not None:
                reader.claim(key.removesuffix("weight") + "bias", shape[:1])

    def _build(self, w13: Int4Weight, w2: Int4Weight, **biases: Any) -> Int4Experts:
        gating = {name: getattr(self.stock, name) for name in ("activation", "alpha", "limit", "up_offset")}
        return Int4Experts(w13, w2, **gating, **biases)

    def placeholder(self) -> nn.Module:
        """A module on the meta device of about the final size, to plan a device map with."""
        if not self.is_packed:
            return self.module
        theirs = self.reader.scheme.settings(self.keys.of(0)[0].removesuffix(".weight")).group_size

        def like(weight: Tensor) -> Int4Weight:
            experts, rows, depth = weight.shape
            size = max(size for size in GROUP_SIZES if depth % size == 0 and (theirs == -1 or theirs % size == 0))
            scales = weight.new_empty(experts, depth // size, rows)
            codes = weight.new_empty(experts, rows, depth // CODES_PER_WORD, dtype=torch.int32)
            return Int4Weight(codes, scales, scales.to(torch.uint8))

        return self._build(like(self.stock.w13), like(self.stock.w2))

    def load(self, device: torch.device) -> nn.Module:
        return self._load_packed(device) if self.is_packed else self._load_plain(device)

    def _load_packed(self, device: torch.device) -> Int4Experts:
        dtype, experts = self.stock.w2.dtype, range(self.count)
        trios = [[self.reader.read_int4(key, dtype, device) for key in self.keys.of(expert)] for expert in experts]
        for expert, trio in enumerate(trios):
            for key, weight, peer in zip(self.keys.of(expert), trio, (trios[0][0], *trios[0][::2]), strict=True):
                if weight.group_size != peer.group_size:
                    needs = f"{peer.group_size}, like the layer's first expert"
                    raise CheckpointError(f"{key} has groups of {weight.group_size}, but needs {needs}")
        w13 = Int4Weight.cat([Int4Weight.cat(trio[:2], 1) for trio in trios])
        w2 = Int4Weight.cat([trio[2] for trio in trios])
        if self.stock.w2_bias is None:
            return self._build(w13, w2)
        biases = [[self.reader.read(key, dtype, device) for key in self.keys.of(expert, "bias")] for expert in experts]
        gate, up, down = (torch.stack(column) for column in zip(*biases, strict=True))
        return self._build(w13, w2, w13_bias=torch.cat([gate, up], 1), w2_bias=down)

    def _load_plain(self, device: torch.device) -> nn.Module:
        stock = read_experts(self.module.to_empty(device=device))  # views of the module's own parameters
        inner = stock.w2.shape[2]
        gate, up = (slice(0, None, 2), slice(1, None, 2)) if stock.interleaved else (slice(inner), slice(inner, None))
        for part, first, second in (("weight", stock.w13, stock.w2), ("bias", stock.w13_bias, stock.w2_bias)):
            if first is None or second is None:
                continue
            for expert in range(self.count):
                places = first[expert, gate], first[expert, up], second[expert]
                for key, place in zip(self.keys.of(expert, part), places, strict=True):
                    place.copy_(self.reader.read(key, place.dtype, device))
        return self.module
