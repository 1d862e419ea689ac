"""Reads a checkpoint's weights, packed or not, and keeps account of the tensors that the model has claimed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ex_kernels._checks import ANY_FLOATS, dtype_name
from ex_kernels.int4 import Int4Weight
from ex_kernels.transformers.checkpoint.files import CheckpointError, Tensors
from ex_kernels.transformers.checkpoint.schemes import Scheme, check_settings
from ex_kernels.transformers.common import logger

_HARMLESS = (r"\.inv_freq$", r"attn\.[qkv]_(scale|zero_point)$")  # the model computes one; its cache stays in 16 bits


def _narrowed(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    result = tensor.to(dtype)
    if dtype == torch.float16 != tensor.dtype and (result.isinf() & tensor.isfinite()).any():
        raise CheckpointError(f"{name} has values beyond the range of float16; load it in bfloat16")
    return result


class Reader:
    """A weight goes by the key that it would have in 16 bits: `LAYER.weight` also stands for `LAYER.qweight` and so on.

    Each weight is claimed before any is read, so that a missing or misshapen tensor shows at once.
    """

    def __init__(self, name: str, tensors: Tensors, scheme: Scheme) -> None:
        self.name, self.tensors, self.scheme = name, tensors, scheme
        self._parts = scheme.required + scheme.optional
        self._claimed: set[str] = set()

    def weight_keys(self) -> list[str]:
        split = (key.rpartition(".") for key in self.tensors.shards)
        return list({f"{layer}{dot}{'weight' if part in self._parts else part}": None for layer, dot, part in split})

    def is_packed(self, key: str) -> bool:
        layer, _, part = key.rpartition(".")
        if part != "weight":
            return False
        evidence = self._parts[:1] if key in self.tensors else self._parts
        return any(f"{layer}.{name}" in self.tensors for name in evidence)

    def _claim_tensor(self, key: str, shape: Sequence[int] | None = None, needs: str = "") -> None:
        if key not in self.tensors:
            raise CheckpointError(f"{self.name} lacks the tensor {key}")
        if shape is not None and (found := self.tensors.shape(key)) != list(shape):
            raise CheckpointError(f"{key} has shape {found}, but needs {list(shape)}{needs}, by config.json")
        self._claimed.add(key)

    def claim(self, key: str, shape: Sequence[int]) -> None:
        if not self.is_packed(key):
            self._claim_tensor(key, shape)
            return
        layer = key.removesuffix(".weight")
        if len(shape) != 2:
            raise CheckpointError(f"{layer} is packed, but only linear layers can be: it has shape {list(shape)}")
        settings = check_settings(self.scheme.settings(layer), f" for {layer}")
        codes_shape = self.scheme.codes_shape(*shape)
        self._claim_tensor(f"{layer}.{self._parts[0]}", codes_shape, f" for 4-bit weights {list(shape)}")
        for part in self._parts:
            if part in self.scheme.required + settings.needs or f"{layer}.{part}" in self.tensors:
                self._claim_tensor(f"{layer}.{part}")

    def check_leftovers(self, whole_modules: Iterable[str], ignored: Iterable[str]) -> None:
        """Refuse a tensor that would change a layer we use, or one of `whole_modules`. Warn of the others."""
        layers, prefixes = {key.rpartition(".")[0] for key in self._claimed}, tuple(f"{m}." for m in whole_modules)
        harmless, unused = re.compile("|".join([*_HARMLESS, *ignored])), []
        for key in self.tensors.shards:
            layer, _, part = key.rpartition(".")
            if key in self._claimed or harmless.search(key):
                continue
            if layer not in layers and not key.startswith(prefixes):
                unused.append(key)
            elif part != "bias" or self.tensors.read(key).any():  # AutoGPTQ gives every layer a bias of zeros
                raise CheckpointError(f"{self.name} has the tensor {key}, which the model of config.json cannot use")
        if unused:
            logger.warning("ex_kernels did not use %d tensors of %s, such as %s.", len(unused), self.name, unused[0])

    def _convert(self, key: str, device: torch.device) -> Int4Weight:
        layer = key.removesuffix(".weight")
        present = [part for part in self._parts if part != "weight_shape" and f"{layer}.{part}" in self.tensors]
        parts = {part: self.tensors.read(f"{layer}.{part}").to(device) for part in present}
        try:
            return self.scheme.convert(parts, self.scheme.settings(layer).group_size)
        except RuntimeError as error:
            if not str(error).startswith("from_"):  # not a converter's refusal: out of memory, for one
                raise
            raise CheckpointError(f"{layer}.{str(error).partition(': ')[2]}") from None

    def read_int4(self, key: str, dtype: torch.dtype, device: torch.device) -> Int4Weight:
        weight = self._convert(key, device)
        return Int4Weight(weight.codes, _narrowed(key, weight.scales, dtype), weight.zeros)

    def read(self, key: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A packed weight is unpacked."""
        if self.is_packed(key):
            weight = self._convert(key, device)
            exact = weight if weight.dtype == dtype else weight.to(torch.float32)  # so that it is rounded once
            return _narrowed(key, exact.dequantize()[0], dtype)
        tensor = self.tensors.read(key)
        if dtype.is_floating_point and tensor.dtype not in ANY_FLOATS:
            found = dtype_name(tensor.dtype)
            raise CheckpointError(
                f"{key} has dtype {found}, but needs 16-bit or 32-bit floats, or packed 4-bit weights"
            )
        return _narrowed(key, tensor.to(device, copy=True), dtype)
