"""The choice of tokens in a batch whose requests each have settings of their own."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ex_kernels.transformers.batching.seats import Span
from ex_kernels.transformers.generation.transfers import upload

_SAMPLE = torch.ops.ex.sample.default
_RANGES = {
    "temperature": (float, 0, math.inf),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 1e-30, math.inf),
    "seed": (int, -math.inf, math.inf),
}
SETTING_TYPES = {name: kind for name, (kind, _, _) in _RANGES.items()}


class Choice(NamedTuple):
    """One request's settings. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0

    @property
    def draws(self) -> bool:
        return self.temperature > 0 and self.top_k != 1

    def uniform(self, position: int) -> float:
        """It does not depend on the other requests, nor on how often this one was started afresh."""
        return random.Random((self.seed % 2**64) << 32 | position).getrandbits(24) / 2**24 if self.draws else 0.0


def check_settings(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if name not in _RANGES:
            raise ValueError(f"{name} is not a setting of a request; those are {', '.join(_RANGES)}")
        kind, least, most = _RANGES[name]
        if not issubclass(type(value), (int, kind)):
            raise ValueError(f"{name} has type {type(value).__name__}, but needs {kind.__name__}")
        if not least <= value <= most or (kind is float and value > torch.finfo(torch.float32).max):
            raise ValueError(f"{name} is {value}, but needs a finite number from {least} to {most}")


class Chooser:
    """`process`, if given, turns float32 logits into the scores to choose from."""

    def __init__(self, seats: int, process: Callable[[Tensor], Tensor] | None, gives_logprobs: bool) -> None:
        self._choices, self._process, self._gives_logprobs = [Choice()] * seats, process, gives_logprobs
        self._prompts: dict[int, Sequence[int]] = {}  # by seat, those that `_seen` still lacks
        self._seen: Tensor | None = None

    def seat(self, seat: int, choice: Choice, prompt: Sequence[int]) -> None:
        self._choices[seat] = choice
        self._prompts.pop(seat, None)
        if choice.repetition_penalty != 1:
            self._prompts[seat] = prompt

    def _seen_tokens(self, spans: Sequence[Span], logits: Tensor) -> Tensor:
        if self._seen is None:
            self._seen = logits.new_zeros(len(self._choices), logits.shape[1], dtype=torch.bool)
        for span in spans:
            if prompt := self._prompts.pop(span.seat, None):
                ids = upload(torch.tensor(prompt, device="cpu"), logits.device)
                self._seen[span.seat].zero_().index_fill_(0, ids, True)
        return self._seen

    def _sample(self, spans: Sequence[Span], choices: Sequence[Choice], logits: Tensor) -> Tensor:
        device, vocab_size = logits.device, logits.shape[1]
        rows = [
            (each.uniform(span.end), each.temperature * each.draws, each.top_p, each.min_p, each.repetition_penalty)
            for span, each in zip(spans, choices, strict=True)
        ]
        floats = upload(torch.tensor(rows, dtype=torch.float32, device="cpu").T.contiguous(), device)
        integers = [min(each.top_k, vocab_size) for each in choices], [span.seat for span in spans]
        top_k, seats = upload(torch.tensor(integers, device="cpu"), device)
        uniform, temperature, top_p, min_p, penalty = floats
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        if all(each.repetition_penalty == 1 for each in choices):
            return _SAMPLE(logits, uniform, **settings)
        seen = self._seen_tokens(spans, logits)
        tokens = _SAMPLE(logits, uniform, **settings, repetition_penalty=penalty, seen=seen.index_select(0, seats))
        seen.view(-1).index_fill_(0, tokens.add(seats, alpha=vocab_size), True)
        return tokens

    def __call__(self, spans: Sequence[Span], logits: Tensor, largest: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The tokens and their log-probabilities. `largest` is the greedy choice, if that is known."""
        if self._process is not None:
            logits, largest = self._process(logits.float()), None
        choices = [self._choices[span.seat] for span in spans]
        if any(each.draws or each.repetition_penalty != 1 for each in choices):
            tokens = self._sample(spans, choices, logits)
        else:
            tokens = _SAMPLE(logits) if largest is None else largest
        if not self._gives_logprobs:
            return tokens, None
        return tokens, logits.float().log_softmax(1).gather(1, tokens[:, None])[:, 0]
