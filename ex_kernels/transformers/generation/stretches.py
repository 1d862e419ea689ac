"""Cuts a decoder into stretches of layers that lie on one device, and runs them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ex_kernels.transformers.layers.batch import Batch, Residual
from ex_kernels.transformers.layers.decoder import Decoder
from ex_kernels.transformers.layers.layer import Layer


class Stretch(NamedTuple):
    """The first one starts with the embedding, and the last is on the head's device. Either may have no layers."""

    device: torch.device
    layers: list[Layer]

    def run(self, decoder: Decoder, source: Tensor | Residual, batch: Batch) -> Residual:
        """The model's last layer returns a row for each sequence: of other tokens, only the cache is ever read."""
        residual = source if isinstance(source, Residual) else decoder.embed(source)
        for layer in self.layers:
            if layer is decoder.layers[-1] and batch.longest > 1:
                batch = batch._replace(last=batch.offsets[1:] - 1)
            residual = layer(residual, batch)
        return residual


def find_stretches(decoder: Decoder) -> list[Stretch]:
    stretches = [Stretch(device, list(layers)) for device, layers in groupby(decoder.layers, lambda x: x.device)]
    if stretches[0].device != decoder.embed_device:
        stretches.insert(0, Stretch(decoder.embed_device, []))
    if stretches[-1].device != decoder.head_device:
        stretches.append(Stretch(decoder.head_device, []))
    return stretches


def map_tensors(function: Callable[[Tensor], Tensor], residual: Residual) -> Residual:
    parts: list[Any] = [function(part) if isinstance(part, Tensor) else part for part in residual]
    return Residual(*parts)


def moved(residual: Residual, device: torch.device) -> Residual:
    return map_tensors(lambda tensor: tensor.to(device), residual)
