"""The check of the next token's choice."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

import ex_kernels
from ex_kernels.verify.common import Check, Inputs, exact

VOCABULARY, TEMPERATURE, TOP_K, TOP_P = 20011, 1.5, 40, 0.8


def _kept_probabilities(scores: list[float]) -> Tensor:
    falling = sorted(range(len(scores)), key=lambda token: (scores[token], token), reverse=True)
    tokens = [token for token in falling if scores[token] >= scores[falling[TOP_K - 1]]]
    shares = (torch.tensor([scores[token] for token in tokens], dtype=torch.float64) / TEMPERATURE).softmax(0)
    probabilities = torch.zeros(len(scores), dtype=torch.float64)
    probabilities[tokens] = shares * (shares.cumsum(0) - shares < TOP_P)
    return probabilities / probabilities.sum()


def _sample(inputs: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
    logits = inputs.normal(3, VOCABULARY, scale=2)
    yield ex_kernels.sample(logits), exact(logits).argmax(1)

    probabilities = _kept_probabilities(exact(logits[0]).tolist())
    kept = probabilities.nonzero()[:, 0]
    middles = (probabilities.cumsum(0) - probabilities / 2)[kept].float().to(inputs.device)
    tokens = ex_kernels.sample(
        logits[0].expand(len(kept), -1),
        middles,
        temperature=torch.full_like(middles, TEMPERATURE),
        top_k=inputs.ints([TOP_K] * len(kept)),
        top_p=torch.full_like(middles, TOP_P),
    )
    yield tokens, kept


CHECKS: dict[str, Check] = {"sample": _sample}
