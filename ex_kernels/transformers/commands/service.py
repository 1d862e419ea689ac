"""The one model that a server holds, and the answers that it gives."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ex_kernels.transformers.commands.gate import request_over
from ex_kernels.transformers.commands.requests import Refusal
from ex_kernels.transformers.commands.settings import Settings
from ex_kernels.transformers.commands.stops import StopFilter
from ex_kernels.transformers.common import logger


class Engine(Protocol):
    context_length: int

    def generate(self, prompt: list[int], settings: Settings) -> AsyncGenerator[int, None]:
        """The answer's tokens. To close or cancel the generator frees the request's place."""

    def close(self) -> None: ...


def _still_works(device: torch.device) -> bool:
    """After some CUDA errors, every later call in the process fails."""
    try:
        if device.type == "cuda":
            torch.cuda.mem_get_info(device)
    except RuntimeError:
        return False
    return True


@dataclass
class Service:
    name: str
    model: Any
    tokenizer: Any
    engine: Engine
    is_healthy: bool = True

    def start_answer(
        self, prompt: list[int], settings: Settings, stops: list[str], take: Callable[[int], None]
    ) -> asyncio.Task[Refusal | None]:
        """Calls `take` with each token. The task gives what went wrong, and is cancelled if the client hangs up."""
        task = asyncio.create_task(self._answer(prompt, settings, StopFilter(self.tokenizer, stops), take))
        request_over.get().add_done_callback(lambda _: task.cancel())
        return task

    async def _answer(
        self, prompt: list[int], settings: Settings, stops: StopFilter, take: Callable[[int], None]
    ) -> Refusal | None:
        try:
            async with aclosing(self.engine.generate(prompt, settings)) as tokens:
                async for token in tokens:
                    for passed in stops.feed(token):
                        take(passed)
                    if stops.has_stopped:
                        break
            for passed in stops.flush():
                take(passed)
        except Exception as error:
            logger.exception("A request failed.")
            self.is_healthy = _still_works(self.model.device)
            return Refusal(f"the answer failed with {type(error).__name__}: {error}", 500)
        return None
