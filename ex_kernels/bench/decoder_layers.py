"""A decode step through layers like Qwen3-MoE's: in the launches of a patched model, and in PyTorch's own ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import ex_kernels
from ex_kernels.bench import torch_moe
from ex_kernels.bench.attention import DenseDecode
from ex_kernels.quant import QuantizedWeight

EPS = 1e-6
PAGE_SIZE = 64  # as in a patched model's cache


class Matrix(NamedTuple):
    ours: Tensor | QuantizedWeight
    values: Tensor  # the same in 16 bits


class Cache(NamedTuple):
    paged: Tensor
    dense: Tensor


class Places(NamedTuple):
    """Where each sequence's new token goes. It is the last of `length`."""

    length: int
    lengths: Tensor
    tables: Tensor
    slots: Tensor
    positions: Tensor  # rows of `angles`
    angles: Tensor  # cosines, then sines


class AttentionBlock(NamedTuple):
    norm: Tensor
    qkv: Sequence[Matrix]
    query_norm: Tensor
    key_norm: Tensor
    keys: Cache
    values: Cache
    output: Matrix


class ExpertBlock(NamedTuple):
    norm: Tensor
    router: Tensor
    w13: Matrix
    w2: Matrix
    topk: int
    counts: list[int]  # as in `torch_moe.Batch`


class Step(NamedTuple):
    embeddings: Tensor
    places: Places
    layers: Sequence[tuple[AttentionBlock, ExpertBlock]]
    last_norm: Tensor


def _our_attention(projected: Sequence[Tensor], block: AttentionBlock, places: Places) -> Tensor:
    keys, values = block.keys.paged, block.values.paged
    _, kv_heads, _, size = keys.shape
    query, key, value = (rows.view(len(rows), -1, size) for rows in projected)
    ex_kernels.rotary_and_cache(
        query, key, value, places.positions, places.angles, query_weight=block.query_norm, key_weight=block.key_norm,
        eps=EPS, key_cache=keys, value_cache=values, slot_mapping=places.slots,
    )  # fmt: skip
    out = query.new_empty(query.shape)
    ex_kernels.paged_attention(
        out, query, keys, values, kv_heads, size**-0.5, places.tables, places.lengths, PAGE_SIZE, places.length
    )
    return ex_kernels.linear(out.flatten(1), block.output.ours, weights_ready=True)


def our_step(step: Step) -> Tensor:
    update, total = step.embeddings, None
    for attention, experts in step.layers:
        qkv = [matrix.ours for matrix in attention.qkv]
        _, total, projected = ex_kernels.norm_linear(update, total, attention.norm, EPS, qkv, weights_ready=True)
        update = _our_attention(projected, attention, step.places)
        normed, total, (logits,) = ex_kernels.norm_linear(
            update, total, experts.norm, EPS, [experts.router], weights_ready=True
        )
        update = ex_kernels.moe_forward(normed, logits, experts.w13.ours, experts.w2.ours, experts.topk)
    return ex_kernels.residual_norm(update, total, step.last_norm, EPS)[0]


def torch_norm(x: Tensor, weight: Tensor) -> Tensor:
    if hasattr(functional, "rms_norm"):  # from torch 2.4
        return functional.rms_norm(x, weight.shape, weight, EPS)
    return (x * (x.float().square().mean(-1, keepdim=True) + EPS).rsqrt() * weight).to(x.dtype)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    (first, second), (cos, sin) = heads.chunk(2, -1), angles.unsqueeze(1).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


def torch_attention(total: Tensor, block: AttentionBlock, places: Places, attend: DenseDecode) -> Tensor:
    normed, keys, values = torch_norm(total, block.norm), block.keys.dense, block.values.dense
    query, key, value = (functional.linear(normed, m.values).unflatten(1, (-1, keys.shape[3])) for m in block.qkv)
    query = _rotated(torch_norm(query, block.query_norm), places.angles)
    keys[:, :, -1], values[:, :, -1] = _rotated(torch_norm(key, block.key_norm), places.angles), value
    return functional.linear(attend(query, keys, values).flatten(1), block.output.values)


def torch_experts(total: Tensor, block: ExpertBlock, run: torch_moe.Experts) -> Tensor:
    normed = torch_norm(total, block.norm)
    logits = functional.linear(normed, block.router)
    return run(torch_moe.Batch(normed, logits, block.w13.values, block.w2.values, block.topk, block.counts))


def torch_step(step: Step, attend: DenseDecode, run: torch_moe.Experts) -> Tensor:
    """The stream is in 16 bits, as in a stock model."""
    total = step.embeddings
    for attention, experts in step.layers:
        total = total + torch_attention(total, attention, step.places, attend)
        total = total + torch_experts(total, experts, run)
    return torch_norm(total, step.last_norm)
