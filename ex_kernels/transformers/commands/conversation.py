"""A conversation that keeps its cache from one turn to the next."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from ex_kernels.transformers import _compat
from ex_kernels.transformers.commands.settings import Settings


class ContextFull(ValueError):
    pass


class _Prefix(NamedTuple):
    tokens: list[int]
    cache: Any


def _fork(cache: Any) -> Any:
    """Recurrent states are written in place, so they are copied. Keys and values never are, so they are shared."""
    shared = (getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values"))
    return copy.deepcopy(cache, {id(tensor): tensor for tensor in shared if tensor is not None})


class Conversation:
    """Many templates rewrite a past answer, as by dropping its reasoning, and a sliding window or a recurrent state
    cannot be rewound. So the cache is kept from before the last answer as well as from after it.
    """

    def __init__(self, model: Any, tokenizer: Any, context_length: int, system: str | None = None) -> None:
        self._model, self._tokenizer, self._context_length = model, tokenizer, context_length
        self._opening = [{"role": "system", "content": system}] if system else []
        self.clear()

    def clear(self) -> None:
        self.messages = list(self._opening)
        self.cached_tokens = 0  # of the last prompt
        self._prefixes: list[_Prefix] = []

    def answer(self, text: str, settings: Settings, streamer: Any = None) -> list[int]:
        """The answer's tokens. If this raises, the conversation is as it was."""
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = self._render(messages, add_generation_prompt=True)
        if (room := self._context_length - len(prompt)) < 1:
            raise ContextFull(f"that makes {len(prompt)} tokens, but the context length is {self._context_length}")
        history = self._render(messages, add_generation_prompt=False)
        settled = next((i for i, (a, b) in enumerate(zip(prompt, history, strict=False)) if a != b), len(history))
        before = self._read(prompt[: min(settled, len(prompt) - 1)])

        cache = _fork(before.cache)
        settings = settings._replace(max_new_tokens=min(settings.max_new_tokens, room))
        tokens = self._generate(prompt, cache, settings, streamer)
        self._prefixes.append(_Prefix(tokens[:-1], cache))  # the last token was never fed
        answer = tokens[len(prompt) :]
        self.messages = [*messages, {"role": "assistant", "content": self._content(prompt, answer)}]
        return answer

    def _render(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> list[int]:
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)["input_ids"]

    def _read(self, tokens: list[int]) -> _Prefix:
        """Extends the longest kept prefix to all of `tokens`, and drops the others."""
        self._prefixes = [kept for kept in self._prefixes if tokens[: len(kept.tokens)] == kept.tokens][-1:]
        (start,) = self._prefixes or [_Prefix([], DynamicCache(config=self._model.config))]
        self.cached_tokens = len(start.tokens)
        if len(tokens) > len(start.tokens):
            start = _Prefix(tokens, _fork(start.cache))
            self._generate(tokens, start.cache, Settings(max_new_tokens=1, temperature=0))
            self._prefixes = [start]
        return start

    def _generate(self, prompt: list[int], cache: Any, settings: Settings, streamer: Any = None) -> list[int]:
        ids = torch.tensor([prompt], device=self._model.device)
        arguments = settings.for_generate(self._model) | {_compat.cache_argument(): cache, "cache_implementation": None}
        return self._model.generate(
            ids, attention_mask=torch.ones_like(ids), streamer=streamer, use_cache=True, **arguments
        )[0].tolist()

    def _content(self, prompt: list[int], answer: list[int]) -> str:
        """Without the reasoning, if the tokenizer can tell it apart."""
        if template := getattr(self._tokenizer, "response_template", None):
            try:
                message = self._tokenizer.parse_response(answer, template, prefix=self._tokenizer.decode(prompt))
                return message.get("content") or ""
            except ValueError:  # the model broke its own format
                pass
        return self._tokenizer.decode(answer, skip_special_tokens=True)
