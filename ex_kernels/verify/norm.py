"""The norms, the rotary embedding and the cache writes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import ex_kernels
from ex_kernels.verify.common import Inputs, exact

TOKENS, WIDTHS, EPS = 37, (128, 4096, 1001), 1e-6
Pairs = Iterator[tuple[Tensor, Tensor]]


def _normed(x: Tensor, weight: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * exact(weight)


def _rms_norm(inputs: Inputs) -> Pairs:
    for width in WIDTHS:
        x, weight = inputs.normal(TOKENS, width, scale=3), inputs.normal(width)
        out = torch.full_like(x, torch.nan)
        ex_kernels.rms_norm(out, x, weight, EPS)
        yield out, _normed(exact(x), weight)


def _gated_rms_norm(inputs: Inputs) -> Pairs:
    for width in WIDTHS:
        x, gate, weight = inputs.normal(TOKENS, width), inputs.normal(TOKENS, width), inputs.normal(width)
        out = torch.full_like(x, torch.nan)
        ex_kernels.gated_rms_norm(out, x, gate, weight, EPS)
        yield out, _normed(exact(x), weight) * exact(gate) * exact(gate).sigmoid()


def _fused_add_rms_norm(inputs: Inputs) -> Pairs:
    for width in WIDTHS:
        x, residual, weight = inputs.normal(TOKENS, width), inputs.normal(TOKENS, width), inputs.normal(width)
        total = exact(x) + exact(residual)
        ex_kernels.fused_add_rms_norm(x, residual, weight, EPS)
        yield from ((residual, total), (x, _normed(total, weight)))


def _rotary_embedding(inputs: Inputs) -> Pairs:
    angles, positions = inputs.normal(TOKENS, 32, dtype=torch.float32), inputs.ints(range(TOKENS - 1, -1, -1))
    turn = torch.exp(1j * exact(angles).flip(0))[:, None]
    for is_neox, axis in ((True, -2), (False, -1)):
        heads = inputs.normal(TOKENS, 6, 64)
        turned = torch.complex(*exact(heads).unflatten(-1, (2, 32) if is_neox else (32, 2)).unbind(axis)) * turn
        cache = torch.cat([angles.cos(), angles.sin()], dim=1)
        ex_kernels.rotary_embedding(positions, heads[:, :4], heads[:, 4:], 64, cache, is_neox)
        yield heads, torch.stack([turned.real, turned.imag], dim=axis).flatten(-2)


def _multimodal_rotary_embedding(inputs: Inputs) -> Pairs:
    angles = inputs.normal(TOKENS, 32, dtype=torch.float32)
    positions = torch.randint(TOKENS, (3, TOKENS), generator=inputs.generator)
    cache = torch.cat([angles.cos(), angles.sin()], dim=1)
    for interleaved, axes in ((False, [0] * 14 + [1] * 9 + [2] * 9), (True, [0, 1, 2] * 9 + [0] * 5)):
        heads = inputs.normal(TOKENS, 6, 64)
        turn = torch.exp(1j * exact(angles).gather(0, positions[axes].T))[:, None]
        turned = torch.complex(*exact(heads).chunk(2, dim=-1)) * turn
        ex_kernels.multimodal_rotary_embedding(
            inputs.ints(positions), heads[:, :4], heads[:, 4:], 64, cache, True, 14, 9, 9, interleaved=interleaved
        )
        yield heads, torch.cat([turned.real, turned.imag], dim=-1)


def _cache(inputs: Inputs, together: bool) -> Pairs:
    rows, caches = inputs.normal(2, TOKENS, 2, 64), inputs.normal(2, 4, 2, 16, 64)
    slots, answer = torch.randperm(64, generator=inputs.generator)[:TOKENS], exact(caches)
    slots[3] = -1
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            answer[:, slot // 16, :, slot % 16] = exact(rows[:, token])
    if together:
        ex_kernels.reshape_and_cache(rows[0], rows[1], caches[0], caches[1], inputs.ints(slots))
    else:
        for half in range(2):
            ex_kernels.write_cache(rows[half], caches[half], inputs.ints(slots))
    yield caches, answer

    codes = rows.to(torch.float8_e4m3fn)  # whose doubles are exact, and give them back under a scale of 2
    doubles, narrow = codes.to(rows.dtype) * 2, torch.zeros(2, TOKENS, 2, 1, 64).to(codes)
    in_order = inputs.ints(range(TOKENS))
    if together:
        ex_kernels.reshape_and_cache(doubles[0], doubles[1], narrow[0], narrow[1], in_order, 2.0, 2.0)
    else:
        for half in range(2):
            ex_kernels.write_cache(doubles[half], narrow[half], in_order, 2.0)
    yield narrow[:, :, :, 0].float(), exact(codes)


CHECKS = {
    "rms_norm": _rms_norm,
    "fused_add_rms_norm": _fused_add_rms_norm,
    "gated_rms_norm": _gated_rms_norm,
    "rotary_embedding": _rotary_embedding,
    "multimodal_rotary_embedding": _multimodal_rotary_embedding,
    "reshape_and_cache": partial(_cache, together=True),
    "write_cache": partial(_cache, together=False),
}
