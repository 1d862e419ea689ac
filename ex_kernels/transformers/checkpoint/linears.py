"""Builds one packed linear layer, from packed tensors or by rounding 16-bit ones."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ex_kernels.quant import QuantizedWeight, quantize
from ex_kernels.transformers.checkpoint.errors import CheckpointError
from ex_kernels.transformers.checkpoint.reader import Reader
from ex_kernels.transformers.expert_storage import largest
from ex_kernels.transformers.layers.linear import QuantizedLinear


class Rounding(NamedTuple):
    """What `quantize=` asks for."""

    format: str
    group_size: int | None

    def blank(self, weight: Tensor) -> QuantizedWeight:
        return quantize(weight.detach().to("meta"), *self)


class Reservation(nn.Module):
    """A module on the meta device of a packed one's size, to plan a device map with."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("room", torch.empty(size, dtype=torch.uint8, device="meta"))


def packed_bytes(blank: QuantizedWeight, dtype: torch.dtype) -> int:
    """An integer blank's scales are in float32 until they are narrowed."""
    return blank.nbytes - (0 if blank.scale_dtype else blank.scales.numel() * (blank.dtype.itemsize - dtype.itemsize))


def check_finite(key: str, values: Tensor) -> None:
    if not largest(values).isfinite():
        raise CheckpointError(f"{key} has NaN or infinity, so it cannot be quantised")


class LinearLayer:
    """Claims the tensors of `module`, an `nn.Linear` on the meta device. `keys` has them by their own names."""

    def __init__(
        self, reader: Reader, keys: dict[str, str], module: nn.Linear, dtype: torch.dtype, rounding: Rounding | None
    ) -> None:
        self.reader, self.keys, self.module, self.dtype = reader, keys, module, dtype
        self.rounding = None if reader.is_packed(keys["weight"]) else rounding
        for name, key in keys.items():
            reader.claim(key, getattr(module, name))

    def placeholder(self) -> nn.Module:
        weight = self.module.weight
        blank = self.rounding.blank(weight) if self.rounding else self.reader.blank(self.keys["weight"])
        return Reservation(packed_bytes(blank, self.dtype))

    def load(self, device: torch.device) -> nn.Module:
        key, dtype = self.keys["weight"], self.dtype
        bias = self.reader.read(self.keys["bias"], dtype, device) if "bias" in self.keys else None
        if self.rounding is None:
            weight, order, _ = self.reader.read_linear(key, dtype, device)
            return QuantizedLinear(weight, bias, order)
        check_finite(key, values := self.reader.read(key, dtype, device))
        return QuantizedLinear(quantize(values, *self.rounding), bias)
