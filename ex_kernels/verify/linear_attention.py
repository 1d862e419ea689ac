"""The gated delta rule and the causal convolution, on one batch of prefill, decode and padding."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

import ex_kernels
from ex_kernels.verify.common import Inputs, exact

LENGTHS, SLOTS = (1, 150, 0, 3, 5), (2, 0, 4, -1, 1)
TOKENS, POOL = sum(LENGTHS), 5
Pairs = Iterator[tuple[Tensor, Tensor]]


def _batch(inputs: Inputs) -> tuple[Tensor, Tensor]:
    return inputs.ints(SLOTS), inputs.ints([0, *accumulate(LENGTHS)])


def _tokens_and_slots() -> list[tuple[int, int]]:
    slots = [slot for slot, length in zip(SLOTS, LENGTHS, strict=True) for _ in range(length)]
    return [(token, slot) for token, slot in enumerate(slots) if slot >= 0]


def _gated_delta_rule(inputs: Inputs) -> Pairs:
    query, key, value = inputs.normal(TOKENS, 4, 128).split([1, 1, 2], dim=1)
    log_decay, beta = -inputs.normal(TOKENS, 2, scale=0.05).abs(), inputs.normal(TOKENS, 2).sigmoid()
    state = inputs.normal(POOL, 2, 128, 128, dtype=torch.float32)
    q, k = (torch.nn.functional.normalize(exact(heads)[:, 0], dim=-1) for heads in (query, key))
    v, decay, strength = exact(value), exact(log_decay).exp(), exact(beta)
    answer, states = torch.zeros_like(v), exact(state)
    for t, slot in _tokens_and_slots():
        states[slot] *= decay[t, :, None, None]
        states[slot] += k[t, :, None] * (strength[t, :, None] * (v[t] - k[t] @ states[slot]))[:, None]
        answer[t] = 0.5 * q[t] @ states[slot]
    out = torch.full_like(value, torch.nan)
    ex_kernels.gated_delta_rule(out, query, key, value, log_decay, beta, state, *_batch(inputs), max(LENGTHS), 0.5)
    yield from ((out, answer), (state, states))


def _causal_conv1d(inputs: Inputs) -> Pairs:
    x, weight, bias = inputs.normal(TOKENS, 264), inputs.normal(264, 4), inputs.normal(264)
    state = inputs.normal(POOL, 264, 4)
    rows, taps, offset, states = map(exact, (x, weight, bias, state))
    answer = torch.zeros_like(rows)
    for t, slot in _tokens_and_slots():
        states[slot] = torch.cat([states[slot, :, 1:], rows[t, :, None]], dim=1)
        answer[t] = (states[slot] * taps).sum(1) + offset
    out = torch.full_like(x, torch.nan)
    ex_kernels.causal_conv1d(out, x, weight, bias, state, *_batch(inputs))
    yield from ((out, answer * answer.sigmoid()), (state, states))


CHECKS = {"gated_delta_rule": _gated_delta_rule, "causal_conv1d": _causal_conv1d}
