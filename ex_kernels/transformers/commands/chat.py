"""`python -m ex_kernels chat`: a conversation in the terminal."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import sys
import time
from typing import Any

import torch
from transformers import TextStreamer

from ex_kernels.transformers.commands.conversation import ContextFull, Conversation
from ex_kernels.transformers.commands.opening import context_length, open_model, open_tokenizer, say
from ex_kernels.transformers.commands.settings import Settings


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._start = time.perf_counter()
        self._times: list[float] = []

    def put(self, value: Any) -> None:
        if not self.next_tokens_are_prompt:
            self._times.append(time.perf_counter())
        super().put(value)

    def report(self, cached_tokens: int) -> str:
        first, last, count = self._times[0], self._times[-1], len(self._times)
        rate = f", {(count - 1) / (last - first):.1f} tokens/s" if last > first else ""
        return f"[{count} tokens{rate}; the first after {first - self._start:.2f} s; {cached_tokens} from the cache]"


def _ask() -> str:
    try:
        return input("> ").strip()
    except EOFError:
        print()
        return ""


def converse(model: Any, tokenizer: Any, settings: Settings, length: int | None = None, system: str = "") -> None:
    """Answers each line of standard input, up to an empty one."""
    conversation = Conversation(model, tokenizer, context_length(model, length), system)
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` its editing keys
        say("An empty line ends the chat, /clear starts a new one, and Ctrl-C stops an answer.")
    while line := _ask():
        if line == "/clear":
            conversation.clear()
            continue
        streamer = _TimedStreamer(tokenizer)
        try:
            conversation.answer(line, settings, streamer)
            say(streamer.report(conversation.cached_tokens))
        except KeyboardInterrupt:
            say("\n[Stopped. This turn is left out of the conversation.]")
        except (ContextFull, torch.cuda.OutOfMemoryError) as error:
            cause = error if isinstance(error, ContextFull) else "the GPU's memory is full"
            say(f"[No answer: {cause}. /clear starts a new conversation.]")


def run(options: argparse.Namespace) -> None:
    tokenizer = open_tokenizer(options)
    if not tokenizer.chat_template:
        raise ValueError(f"{options.model} has no chat template; take a model that is tuned for chat")
    settings = Settings(options.max_new_tokens or sys.maxsize, options.temperature, options.top_p)
    converse(open_model(options), tokenizer, settings, options.context_length, options.system or "")
