"""The choice of tokens. Its settings lie on the device, so that one graph serves every value of them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ex_kernels.transformers.generation.transfers import upload

_SAMPLE = torch.ops.ex.sample.default


class Sampling(NamedTuple):
    """What a call asks for. The defaults change nothing."""

    draws: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seen: Tensor | None = None  # what the penalty starts with, as indices into a flat [B, V]
    banned: tuple[int, ...] = ()
    banned_steps: int = 0  # the first new tokens, which may not be banned ones

    @property
    def kind(self) -> tuple[bool, bool, bool]:
        """Calls of one kind launch the same kernels."""
        return self.draws, self.repetition_penalty != 1, self.banned_steps > 0


class Sampler:
    """Serves one kind of sampling, for up to `rows` sequences."""

    def __init__(self, sampling: Sampling, rows: int, vocab_size: int, device: torch.device) -> None:
        self._device = device
        self._draws, penalizes, bans = sampling.kind
        names = ["temperature", "top_k", "top_p", "min_p"] * self._draws + ["repetition_penalty"] * penalizes
        dtypes = {name: torch.int32 if name == "top_k" else torch.float32 for name in names}
        self._settings = {name: torch.empty(rows, dtype=dtype, device=device) for name, dtype in dtypes.items()}
        self._seen = torch.empty(rows, vocab_size, dtype=torch.bool, device=device) if penalizes else None
        self._banned = torch.empty(vocab_size, dtype=torch.bool, device=device) if bans else None
        self._banned_steps = 0

    def begin(self, sampling: Sampling) -> None:
        for name, setting in self._settings.items():
            setting.fill_(getattr(sampling, name))
        if self._seen is not None and sampling.seen is not None:
            self._seen.zero_().view(-1).index_fill_(0, upload(sampling.seen, self._device), True)
        if self._banned is not None:
            banned = torch.tensor(sampling.banned, dtype=torch.int64, device="cpu")
            self._banned.zero_().index_fill_(0, upload(banned, self._device), True)
        self._banned_steps = sampling.banned_steps

    def draw(self, *shape: int) -> Tensor:
        """Uniform numbers on the host. The CPU's generator is never part of a capture, on any thread."""
        return (torch.rand if self._draws else torch.zeros)(shape, dtype=torch.float32, device="cpu")

    def choose(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """The only part that a graph holds."""
        rows = len(logits)
        if self._banned is not None:
            logits = logits.masked_fill(self._banned, -torch.inf)
        settings = {name: setting[:rows] for name, setting in self._settings.items()}
        seen = None if self._seen is None else self._seen[:rows]
        return _SAMPLE(logits, uniform if self._draws else None, **settings, seen=seen)

    def accept(self, tokens: Tensor) -> None:
        if self._seen is not None:
            self._seen.scatter_(1, tokens[:, None], True)
        self._banned_steps -= 1
        if self._banned is not None and self._banned_steps == 0:
            self._banned.zero_()
