"""Decides how a model's batches run, and starts each without waiting for the tokens of the one before."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ex_kernels.transformers.batching import room
from ex_kernels.transformers.batching.choice import Chooser
from ex_kernels.transformers.batching.forward import ForwardRunner
from ex_kernels.transformers.batching.paged import PagedRunner
from ex_kernels.transformers.batching.seats import Seats, Span
from ex_kernels.transformers.cache_dtype import note_if_narrowed
from ex_kernels.transformers.common import Unsupported, note
from ex_kernels.transformers.generation import capture, pages, steps
from ex_kernels.transformers.generation.context import Angles
from ex_kernels.transformers.generation.request import ENDLESS
from ex_kernels.transformers.generation.stretches import find_stretches
from ex_kernels.transformers.generation.transfers import Download, upload
from ex_kernels.transformers.layers.batch import Recurrence
from ex_kernels.transformers.layers.decoder import find_decoder

USUAL_SEATS = 256


class Options(NamedTuple):
    """None leaves it to us."""

    seats: int | None
    batch_tokens: int | None
    cache_tokens: int | None
    cache_share: float | None
    expected_length: int | None  # of the longest sequence, with its answer
    captures: bool
    has_peers: bool
    process: Callable[[Tensor], Tensor] | None
    gives_logprobs: bool


class Chosen:
    """A batch's new tokens, on their way to the host."""

    def __init__(self, tokens: Tensor, logprobs: Tensor | None) -> None:
        self._tokens, self._logprobs = Download(tokens), None if logprobs is None else Download(logprobs)

    def result(self) -> list[tuple[int, float | None]]:
        tokens = self._tokens.result().tolist()
        logprobs = [None] * len(tokens) if self._logprobs is None else self._logprobs.result().tolist()
        return list(zip(tokens, logprobs, strict=True))


def _can_capture(name: str, devices: list[torch.device], dtype: torch.dtype) -> bool:
    try:
        capture.check_devices(devices, dtype)
    except Unsupported as reason:
        if any(device.type == "cuda" for device in devices):
            note(f"ex_kernels decodes {name} without CUDA graphs, because {reason}.")
        return False
    return True


def _note_turns(model: Any, reason: object) -> None:
    note(f"ex_kernels has {type(model).__name__} take the requests of continuous batching in turn, because {reason}.")


def _paged(model: Any, options: Options) -> tuple[PagedRunner, Seats, int]:
    if options.has_peers or any("_ex_group" in vars(module) for module in model.modules()):
        raise Unsupported("it is spread over ranks, which must all run the same batches")
    decoder, workspaces = find_decoder(model), vars(model)["_ex_loop"].workspaces
    try:
        longest, angles = ENDLESS, Angles(decoder, 1, ENDLESS)
    except Unsupported:  # the rotary frequencies change at some length, which the requests may stay below
        longest = options.expected_length or model.config.get_text_config().max_position_embeddings
        angles = Angles(decoder, 1, longest)
    count = options.seats or USUAL_SEATS
    if any(isinstance(layer.memory, Recurrence) for layer in decoder.layers):
        _note_turns(model, "transformers' scheduler has no state for linear attention")
        count = 1
    devices = list(dict.fromkeys(stretch.device for stretch in find_stretches(decoder)))
    if options.cache_tokens is None:
        room_pages = room.fitting_pages(decoder, workspaces, options.cache_share or room.CACHE_SHARE)
    else:
        room_pages = pages.count_pages(options.cache_tokens)
    tokens = options.batch_tokens or room.fitting_tokens(model.get_input_embeddings().weight.shape[1], devices)
    captures = options.captures and _can_capture(type(model).__name__, devices, decoder.dtype)
    seats = Seats(count, max(room_pages, 1), min(longest, room_pages * pages.PAGE_SIZE))
    return PagedRunner(decoder, angles, workspaces, count, captures), seats, tokens


class Engine:
    """One thread runs it, in inference mode."""

    def __init__(self, model: Any, options: Options) -> None:
        self._runner: PagedRunner | ForwardRunner
        try:
            self._runner, self.seats, self.batch_tokens = _paged(model, options)
        except Unsupported as reason:
            _note_turns(model, reason)
            note_if_narrowed(model)
            self._runner, self.seats = ForwardRunner(model), Seats(1, ENDLESS, ENDLESS)
            self.batch_tokens = options.batch_tokens or ENDLESS
        self.vocab_size: int = model.config.get_text_config().vocab_size
        self.chooser = Chooser(self.seats.count, options.process, options.gives_logprobs)
        self._last_tokens: Tensor | None = None  # by seat

    def begin(self, requests: Sequence[tuple[int, int | None]]) -> None:
        """Before a batch that finds the cache empty. Each request is a prompt's length and its most new tokens."""
        lengths, left = [], self.seats.pages
        for prompt, new in requests[: self.seats.count]:
            count = min(pages.count_pages(prompt + min(new or ENDLESS, steps.BLOCK_STEPS)), left)
            lengths.append(count * pages.PAGE_SIZE)
            left -= count
        self._runner.begin(lengths, self.batch_tokens)

    def release(self, request: str) -> None:
        if (seat := self.seats.release(request)) is not None:
            self._runner.release(seat)

    def close(self, failed: bool = False) -> None:
        """Gives back the cache. After a failure the model keeps none of it."""
        self._runner.close(failed)

    def launch(self, spans: Sequence[Span]) -> Chosen | None:
        """The spans without ids come first. The result has a token for each span that chooses."""
        device, choosing = self._runner.device, [span for span in spans if span.chooses]
        if self._last_tokens is None:
            self._last_tokens = torch.zeros(self.seats.count, dtype=torch.int64, device=device)
        seats = upload(torch.tensor([span.seat for span in choosing], dtype=torch.int64, device="cpu"), device)
        carried = self._last_tokens.index_select(0, seats[: sum(span.ids is None for span in spans)])
        logits, largest = self._runner(spans, carried)
        if logits is None:
            return None
        tokens, logprobs = self.chooser(choosing, logits, largest)
        self._last_tokens.index_copy_(0, seats, tokens.to(device))
        return Chosen(tokens, logprobs)
