"""The choice of the next token. Nothing is read on the host, and masses are integers, whose sums have no order."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ex_kernels._checks import Call

WHOLE_MASS = 2.0**40  # of a row's best token


def _scores(logits: Tensor, penalty: Tensor | None, seen: Tensor | None) -> Tensor:
    scores = logits.float()
    if penalty is not None and seen is not None:
        penalty = penalty.where((penalty > 0) & penalty.isfinite(), 1.0)[:, None]
        scores = (scores * penalty).where(scores < 0, scores / penalty).where(seen, scores)
    return scores.masked_fill(scores.isnan(), -math.inf) + 0.0  # a GPU's sort tells -0 from 0


def _masses(scores: Tensor, best: Tensor, temperature: Tensor | None) -> Tensor:
    gaps = scores - best
    weights = (gaps if temperature is None else gaps / temperature[:, None]).exp().nan_to_num(0.0).clamp(max=1)
    return (weights.masked_fill(scores == best, 1.0) * WHOLE_MASS).long()


def _filtered(scores: Tensor, masses: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """The masses, with zero for the tokens that top-k and then top-p drop."""
    size = scores.shape[1]
    scores, order = (part.flip(1) for part in scores.sort(dim=1, stable=True))  # the highest id leads its ties
    masses = masses.gather(1, order)
    if top_k is not None:
        count = top_k.long().where(top_k > 0, size).clamp(max=size)[:, None]
        masses = masses * (scores >= scores.gather(1, count - 1))
    if top_p is not None:
        sums, share = masses.cumsum(1), top_p[:, None]
        enough = (share.double().nan_to_num(1.0).clamp(0, 1) * sums[:, -1:]).ceil().long().clamp(min=1)
        masses = masses * ((sums - masses < enough) | ~(share < 1))
    return torch.empty_like(masses).scatter_(1, order, masses)


def sample(
    call: Call,
    logits: Tensor,
    uniform: Tensor | None,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    repetition_penalty: Tensor | None,
    seen: Tensor | None,
) -> Tensor:
    scores = _scores(logits, repetition_penalty, seen)
    best, largest = scores.max(dim=1, keepdim=True)
    if uniform is None:
        return largest[:, 0]
    masses = _masses(scores, best, temperature)
    if top_k is not None or top_p is not None:
        masses = _filtered(scores, masses, top_k, top_p)
    if min_p is not None:
        masses = masses * (masses >= (min_p.nan_to_num(0.0).clamp(0, 1) * WHOLE_MASS).long()[:, None])
    sums = masses.cumsum(1)
    total = sums[:, -1:]
    passed = (uniform.double().nan_to_num(0.0).clamp(0, 1)[:, None] * total).long().minimum(total - 1)
    draws = best[:, 0] > -math.inf
    if temperature is not None:
        draws &= temperature > 0
    return (sums <= passed).sum(1).where(draws, largest[:, 0])
