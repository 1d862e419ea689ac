"""The engine that takes requests in turn, through `generate`."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ex_kernels.transformers.commands.settings import Settings


class _Abandoned(Exception):
    pass


class _Relay:
    """A streamer that hands tokens to the event loop."""

    def __init__(self) -> None:
        self.tokens: asyncio.Queue[int | None] = asyncio.Queue()
        self.abandoned = threading.Event()
        self._loop = asyncio.get_running_loop()
        self._has_prompt = False

    def put(self, tokens: torch.Tensor) -> None:
        if self.abandoned.is_set():
            raise _Abandoned
        if self._has_prompt:
            self._loop.call_soon_threadsafe(self.tokens.put_nowait, int(tokens))
        self._has_prompt = True

    def end(self) -> None:
        pass


class Turns:
    def __init__(self, model: Any, context_length: int) -> None:
        self.context_length = context_length
        self._model = model
        self._thread = ThreadPoolExecutor(1, "generate")

    async def generate(self, prompt: list[int], settings: Settings) -> AsyncGenerator[int, None]:
        relay = _Relay()
        turn = asyncio.get_running_loop().run_in_executor(self._thread, self._run, prompt, settings, relay)
        turn.add_done_callback(lambda _: relay.tokens.put_nowait(None))
        try:
            while (token := await relay.tokens.get()) is not None:
                yield token
            await turn
        finally:
            relay.abandoned.set()
            turn.cancel()

    def _run(self, prompt: list[int], settings: Settings, relay: _Relay) -> None:
        if settings.seed is not None:
            torch.manual_seed(settings.seed)
        ids = torch.tensor([prompt], device=self._model.device)
        arguments = settings.for_generate(self._model)
        self._model.generate(ids, attention_mask=torch.ones_like(ids), streamer=relay, **arguments)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
