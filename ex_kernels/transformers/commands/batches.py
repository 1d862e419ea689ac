"""The engine that runs requests together, in transformers' continuous batches."""

from __future__ import annotations

import asyncio
import copy
import itertools
from collections.abc import AsyncGenerator
from typing import Any

from transformers import GenerationConfig

from ex_kernels.transformers import _compat_server
from ex_kernels.transformers.commands.settings import Settings

_LATE_SECONDS = 60  # for which a cancelled request's last outputs may still come


class Batches:
    def __init__(self, model: Any, context_length: int) -> None:
        self._model = model
        self._ids = map(str, itertools.count())  # a client's own ids may collide
        self._manager, capacity = self._start(context_length)
        self.context_length = min(context_length, capacity)

    def _start(self, context_length: int) -> tuple[Any, int]:
        """Each request brings its own sampling, so the manager is given none."""
        config = GenerationConfig(eos_token_id=copy.copy(self._model.generation_config.eos_token_id))
        manager, capacity = _compat_server.batching_manager(self._model, config, context_length)
        manager.start()
        return manager, capacity

    def _add(self, request: str, prompt: list[int], settings: Settings, outputs: asyncio.Queue[Any]) -> Any:
        """Returns the manager that took it. One that has failed is replaced."""
        arguments = settings.for_batching(self._model)
        for _ in range(2):
            self._manager.register_result_handler(request, outputs.put_nowait)
            if self._manager.add_request(prompt, request, streaming=True, **arguments) is not None:
                return self._manager
            self.close()
            self._manager = self._start(self.context_length)[0]
        raise RuntimeError("continuous batching does not start again")

    async def generate(self, prompt: list[int], settings: Settings) -> AsyncGenerator[int, None]:
        request, count, is_finished = next(self._ids), 0, False
        outputs: asyncio.Queue[Any] = asyncio.Queue()
        manager = self._add(request, prompt, settings, outputs)
        try:
            while not is_finished:
                output = await outputs.get()
                is_finished = output.is_finished()
                if output.error is not None:
                    raise RuntimeError(output.error)
                for token in output.generated_tokens[count:]:
                    count += 1
                    yield token
        finally:
            if not is_finished:
                manager.cancel_request(request)
                asyncio.get_running_loop().call_later(_LATE_SECONDS, _compat_server.forget_request, manager, request)

    def close(self) -> None:
        self._manager.stop(block=True, hard_stop=True)
