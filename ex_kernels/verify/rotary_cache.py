"""The check of the heads' norms, their rotation and the cache write in one call."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

import ex_kernels
from ex_kernels.verify.common import Check, Inputs, exact

TOKENS, HEAD_SIZE, EPS = 32, 96, 1e-6


def _rotary_and_cache(inputs: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
    backwards = inputs.ints(range(TOKENS - 1, -1, -1))
    for width in (64, 24):
        angles, weight = inputs.normal(TOKENS, width // 2, dtype=torch.float32), inputs.normal(HEAD_SIZE)
        heads, caches = inputs.normal(TOKENS, 8, HEAD_SIZE), inputs.normal(2, 1, 2, TOKENS, HEAD_SIZE)
        answer = exact(heads)
        changed = answer[:, :6]
        changed *= (changed.square().mean(-1, keepdim=True) + EPS).rsqrt() * exact(weight)
        turn = torch.exp(1j * exact(angles).flip(0))[:, None]
        turned = torch.complex(*changed[..., :width].chunk(2, dim=-1)) * turn
        changed[..., :width] = torch.cat([turned.real, turned.imag], dim=-1)
        ex_kernels.rotary_and_cache(
            heads[:, :4], heads[:, 4:6], heads[:, 6:], backwards, torch.cat([angles.cos(), angles.sin()], dim=1),
            query_weight=weight, key_weight=weight, eps=EPS, key_cache=caches[0], value_cache=caches[1],
            slot_mapping=backwards,
        )  # fmt: skip
        yield heads, answer
        yield caches.flatten(0, 2), answer[:, 4:].flip(0).transpose(0, 1)


CHECKS: dict[str, Check] = {"rotary_and_cache": _rotary_and_cache}
