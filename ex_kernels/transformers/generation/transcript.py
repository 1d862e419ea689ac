"""A call's tokens: where each sequence ends, and what the streamer and the caller get."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch import Tensor

from ex_kernels.transformers.generation.request import Request
from ex_kernels.transformers.generation.transfers import Download, upload

LAG = 2  # steps that are queued beyond the token that the host waits for; the same on every rank


class Transcript:
    """The device pads the sequences that have ended. The host learns of it `lag` steps later, and drops the surplus."""

    def __init__(
        self, request: Request, ids: Tensor, processors: Any, config: Any, device: torch.device, runs_ahead: bool
    ) -> None:
        self._stops = stops = request.stops
        self._ids, self._processors, self._streamer = ids, processors, request.streamer
        self._lag = LAG if runs_ahead and not stops.criteria else 0
        self._tokens: list[Tensor] = []
        self._ids_so_far = ids  # kept up only for transformers' processors and criteria
        self._downloads: deque[Download] = deque()
        self._open = set(range(len(ids)))  # as far as the host has seen
        self._ended = torch.zeros(len(ids), dtype=torch.bool, device=device)
        self._stop_tokens = upload(torch.tensor(stops.tokens, dtype=torch.int64, device="cpu"), device)
        self._pad = torch.full((), stops.pad or 0, device=device)
        returns = config.return_dict_in_generate
        self.logits: list[Tensor] | None = [] if returns and config.output_logits else None
        self.scores: list[Tensor] | None = [] if returns and config.output_scores else None

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def is_over(self) -> bool:
        return not self._open

    def all_ended(self) -> Tensor | None:
        """On the device, and so without the lag. None if no step can be a surplus one."""
        return self._ended.all() if self._lag and self._stops.tokens else None

    def sequences(self) -> Tensor:
        return torch.cat([self._ids, torch.stack(self._tokens, 1).to(self._ids.device)], 1)

    def add(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Takes copies of a step's results, and returns the tokens that the next step is fed."""
        stops = self._stops
        if self.logits is not None or self.scores is not None:
            self._add_logits(logits.to(self._ids.device, torch.float32, copy=True))
        tokens = tokens.clone() if stops.pad is None else torch.where(self._ended, self._pad, tokens)
        self._tokens.append(tokens)
        if stops.tokens:
            self._ended |= (tokens[:, None] == self._stop_tokens).any(1)
        if self.scores is not None or stops.criteria:
            self._ids_so_far = torch.cat([self._ids_so_far, tokens[:, None].to(self._ids.device)], 1)
        if stops.criteria:
            scores = None if self.scores is None else tuple(self.scores)
            self._ended |= stops.criteria(self._ids_so_far, scores).to(tokens.device)
            self._open = {sequence for sequence, ended in enumerate(self._ended.tolist()) if not ended}
        if stops.tokens or self._streamer is not None:
            self._downloads.append(Download(tokens))
            self._read(self._lag)
        return tokens

    def _add_logits(self, logits: Tensor) -> None:
        if self.logits is not None:
            self.logits.append(logits)
        if self.scores is not None:
            self.scores.append(self._processors(self._ids_so_far, logits))

    def _read(self, lag: int) -> None:
        while len(self._downloads) > lag:
            tokens = self._downloads.popleft().result()
            self._open -= {sequence for sequence, token in enumerate(tokens.tolist()) if token in self._stops.tokens}
            if self._streamer is not None:
                self._streamer.put(tokens)
            if self.is_over:
                length = len(self._tokens) - len(self._downloads)
                for results in (self._tokens, self.logits or [], self.scores or []):
                    del results[length:]
                self._downloads.clear()

    def finish(self) -> None:
        self._read(0)
