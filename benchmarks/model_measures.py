"""What is timed on a whole model, and the record of it."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from model_engines import Engine, Tokens

PROMPT, LONG_PROMPT, ANSWER, FIRST_TOKENS = 512, 8192, 128, 8
REQUESTS, REQUEST_LENGTHS = 64, range(64, 1024)
TOKEN_IDS = range(1000, 100_000)  # ordinary tokens of every model


@dataclass
class Result:
    """Of one model in one engine. `ms` and `failed` are by measure."""

    model: str
    engine: str
    version: str
    setup: str
    weights_gib: float | None
    load_seconds: float
    first_tokens: list[int] = field(default_factory=list)
    ms: dict[str, float] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


class Measure(NamedTuple):
    title: str
    decimals: int
    take: Callable[[Engine], float]


def _prompts(lengths: Sequence[int]) -> Tokens:
    """The same in every process."""
    chooser = random.Random(0)
    return [[chooser.choice(TOKEN_IDS) for _ in range(length)] for length in lengths]


def first_tokens(engine: Engine) -> list[int]:
    return engine.generate(_prompts([PROMPT]), FIRST_TOKENS)[0]


def _call(engine: Engine, lengths: Sequence[int], new: int, repeats: int = 3) -> float:
    """The best of the repeats, since the first may capture or compile."""
    prompts, times = _prompts(lengths), []
    for _ in range(repeats):
        start = time.perf_counter()
        answers = engine.generate(prompts, new)
        times.append(1e3 * (time.perf_counter() - start))
        if (whole := sum(len(answer) == new for answer in answers)) != len(prompts):
            raise RuntimeError(f"only {whole} of {len(prompts)} prompts got their {new} tokens")
    return min(times)


def _step(engine: Engine, sequences: int) -> float:
    longer, shorter = (_call(engine, [PROMPT] * sequences, FIRST_TOKENS + new) for new in (ANSWER, 0))
    return (longer - shorter) / ANSWER


def _requests(engine: Engine) -> float:
    return _call(engine, random.Random(1).sample(REQUEST_LENGTHS, REQUESTS), ANSWER, repeats=2)


MEASURES = {
    "step": Measure("Step", 2, lambda engine: _step(engine, 1)),
    "step8": Measure("Step of 8", 2, lambda engine: _step(engine, 8)),
    "prompt": Measure(f"Prompt of {LONG_PROMPT}", 0, lambda engine: _call(engine, [LONG_PROMPT], 1)),
    "answer": Measure("Answer", 0, lambda engine: _call(engine, [PROMPT], ANSWER)),
    "requests": Measure(f"{REQUESTS} requests", 0, _requests),
}
