"""What the prefill and the steps of one call share."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.generation.pages import PagedCache, power_of_two
from ex_kernels.transformers.generation.sampler import Sampler
from ex_kernels.transformers.generation.stretches import Stretch
from ex_kernels.transformers.generation.workspace import Workspace
from ex_kernels.transformers.layers.decoder import Decoder

MIN_BOUND = 1024


def length_bound(length: int) -> int:
    """What a graph takes for the longest length. A much looser one would give decode attention a slower schedule."""
    return max(power_of_two(length), MIN_BOUND)


class Angles:
    """The rotary tables of a call whose longest sequence grows from `shortest` to `longest` tokens."""

    def __init__(self, decoder: Decoder, shortest: int, longest: int) -> None:
        self._decoder, self._shortest, self._longest = decoder, shortest, longest
        self._key = decoder.angles_key(longest, shortest)

    def name(self, bound: int) -> tuple[Any, int]:
        """The tables for lengths up to `bound`. They end with the call if the frequencies change soon after."""
        with contextlib.suppress(Unsupported):
            if bound <= self._longest or self._decoder.angles_key(bound, self._shortest) == self._key:
                return self._key, bound
        return self._key, self._longest

    def of_prompts(self, device: torch.device) -> dict[str, Tensor]:
        return self._decoder.angles(self._shortest, self._shortest, device)

    def kept(self, bound: int, device: torch.device, workspace: Workspace) -> dict[str, Tensor]:
        name = self.name(bound)
        if (name, device) not in workspace.angles:
            workspace.angles[name, device] = self._decoder.angles(name[1], self._shortest, device)
        return workspace.angles[name, device]


class Context(NamedTuple):
    decoder: Decoder
    stretches: list[Stretch]
    angles: Angles
    workspace: Workspace
    cache: PagedCache
    sampler: Sampler

    @property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys(stretch.device for stretch in self.stretches))
