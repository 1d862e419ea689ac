"""Ends an answer just before its first stop string, as the OpenAI API does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream


class StopFilter:
    """Passes tokens on, but holds back those that may be the start of a stop string."""

    def __init__(self, tokenizer: Any, stops: Sequence[str]) -> None:
        self.has_stopped = False
        self._tokenizer, self._stops = tokenizer, stops
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._pieces: list[tuple[list[int], str]] = []
        self._unfinished: list[int] = []  # the first bytes of a character

    def feed(self, token: int) -> list[int]:
        if not self._stops:
            return [token]
        self._unfinished.append(token)
        if (piece := self._decoder.step(self._tokenizer.backend_tokenizer, token)) is None:
            return []
        self._pieces.append((self._unfinished, piece))
        self._unfinished = []
        text = "".join(piece for _, piece in self._pieces)
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped = True
            tokens, rest = self._release(min(starts))
            self._pieces = []
            return tokens + self._tokenizer.encode(rest, add_special_tokens=False)
        start = next(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in self._stops))
        return self._release(start)[0]

    def flush(self) -> list[int]:
        return [token for tokens, _ in self._pieces for token in tokens] + self._unfinished

    def _release(self, characters: int) -> tuple[list[int], str]:
        """The tokens that lie within the first characters, and those characters that belong to the next token."""
        released: list[int] = []
        while self._pieces and len(self._pieces[0][1]) <= characters:
            tokens, piece = self._pieces.pop(0)
            released += tokens
            characters -= len(piece)
        return released, self._pieces[0][1][:characters] if self._pieces else ""
