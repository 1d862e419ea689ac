"""Runs one request at a time through the model's own forward pass, for a model that our layers cannot serve whole."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ex_kernels.transformers import _compat
from ex_kernels.transformers.batching.seats import Span


class ForwardRunner:
    """It has the methods of `PagedRunner`, and one seat."""

    def __init__(self, model: Any) -> None:
        self._model, self._cache = model, dict[str, Any]()
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        self.device: torch.device = model.device

    def begin(self, lengths: Sequence[int], growth: int) -> None:
        self._cache = {}

    def release(self, seat: int) -> None:
        self._cache = {}

    def close(self, failed: bool) -> None:
        self._cache = {}

    def __call__(self, spans: Sequence[Span], carried: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (span,) = spans
        ids = carried if span.ids is None else torch.tensor(span.ids, device=self.device)
        output = self._model(ids[None], use_cache=True, return_dict=True, **self._cache, **self._options)
        name = next(name for name in _compat.CACHE_ARGUMENTS if name in output)
        self._cache = {name: output[name]}
        return output.logits[:, -1] if span.chooses else None, None
