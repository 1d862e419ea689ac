"""Rotary position embedding."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from ex_kernels._checks import FLOATS, INDICES, MAX_SIZE, Call
from ex_kernels._registry import define
from ex_kernels.cache import MAX_TOKEN_COLUMNS
from ex_kernels.torch_tier import norm as torch_tier


def _check_heads(call: Call, name: str, tensor: Tensor, positions: Tensor, head_size: int) -> None:
    tokens, heads = tensor.shape[: positions.dim()], tensor.shape[positions.dim() :]
    whole_heads = heads[0] % head_size == 0 if len(heads) == 1 else len(heads) == 2 and heads[1] == head_size
    if not whole_heads or tokens != positions.shape:
        start = ", ".join(map(str, positions.shape))
        call.refuse_shape(name, tensor, f"shape [{start}, heads, {head_size}] or [{start}, heads * {head_size}]")
    call.limit(name, math.prod(heads), "columns", MAX_TOKEN_COLUMNS)


def check_cos_sin_cache(call: Call, cache: Tensor, head_size: int) -> None:
    call.dtype("cos_sin_cache", cache, *FLOATS)
    _, width = call.shape("cos_sin_cache", cache, "positions", "width")
    if isinstance(width, int) and (width % 2 or width > head_size):
        call.refuse("cos_sin_cache", f"width {width}", f"an even width up to {head_size}")


def _check_operands(
    call: Call, positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cache: Tensor
) -> None:
    """`positions` has one entry for each token."""
    call.limit("positions", positions.numel(), "tokens")
    call.between("head_size", head_size, 1, MAX_SIZE)
    call.dtype("query", query, *FLOATS)
    _check_heads(call, "query", query, positions, head_size)
    if key is not None:
        call.dtype("key", key, query.dtype)
        _check_heads(call, "key", key, positions, head_size)
    check_cos_sin_cache(call, cache, head_size)


def _check(
    call: Call, positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cache: Tensor, is_neox: bool
) -> None:
    call.dtype("positions", positions, *INDICES)
    if positions.dim() not in (1, 2):
        call.refuse_shape("positions", positions, "shape [T] or [B, S]")
    _check_operands(call, positions, query, key, head_size, cache)


def _check_multimodal(
    call: Call,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cache: Tensor,
    is_neox: bool,
    time_pairs: int,
    height_pairs: int,
    width_pairs: int,
    interleaved: bool,
) -> None:
    call.dtype("positions", positions, *INDICES)
    if positions.dim() not in (2, 3) or positions.shape[0] != 3:
        call.refuse_shape("positions", positions, "shape [3, T] or [3, B, S]")
    _check_operands(call, positions[0], query, key, head_size, cache)
    for name, pairs in (("time_pairs", time_pairs), ("height_pairs", height_pairs), ("width_pairs", width_pairs)):
        call.between(name, pairs, 0, MAX_SIZE)
    if cache.shape[1] != (width := 2 * (time_pairs + height_pairs + width_pairs)):
        call.refuse("cos_sin_cache", f"width {cache.shape[1]}", f"width {width}, twice the sections' pairs")


def _in_steps(positions: Tensor, query: Tensor, key: Tensor, head_size: int, cache: Tensor, is_neox: bool) -> None:
    for heads in (query, key):
        _rotary_embedding.overload(positions, heads, None, head_size, cache, is_neox)


def _multimodal_in_steps(positions: Tensor, query: Tensor, key: Tensor, *rest: Any, **named: Any) -> None:
    for heads in (query, key):
        _multimodal_rotary_embedding.overload(positions, heads, None, *rest, **named)


_rotary_embedding = define(
    "rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, Tensor cos_sin_cache, "
    "bool is_neox) -> ()",
    _check,
    torch_tier.rotary_embedding,
    in_steps=_in_steps,
)
_multimodal_rotary_embedding = define(
    "multimodal_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, "
    "Tensor cos_sin_cache, bool is_neox, int time_pairs, int height_pairs, int width_pairs, *, "
    "bool interleaved=False) -> ()",
    _check_multimodal,
    torch_tier.multimodal_rotary_embedding,
    in_steps=_multimodal_in_steps,
)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> None:
    """Rotate each head of `query` and `key` by its token's position, in place, in float32 and rounded once.

    Args:
        positions: `[T]` or `[B, S]`, rows of `cos_sin_cache`.
        query: The shape of `positions`, then `[heads, head_size]` or `[heads * head_size]`.
        key: The same with its own number of heads, or None.
        head_size: Elements in a head.
        cos_sin_cache: `[positions, width]`: `width / 2` cosines, then as many sines. Elements of a head past `width`
            are left alone. It may be float32 beside 16-bit heads.
        is_neox: True pairs element i with `i + width / 2`; False pairs neighbours (GPT-J).
    """
    _rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox)


def multimodal_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    time_pairs: int,
    height_pairs: int,
    width_pairs: int,
    *,
    interleaved: bool = False,
) -> None:
    """`rotary_embedding` for tokens that have a time, a height and a width. Each pair turns by one of the three.

    Args:
        positions: `[3, T]` or `[3, B, S]`: the times, heights and widths, as rows of `cos_sin_cache`.
        query: As in `rotary_embedding`, like the next four.
        time_pairs: With `height_pairs` and `width_pairs`, a model's `mrope_section`. They add up to half the width of
            `cos_sin_cache`.
        interleaved: False lays the three sections end to end (Qwen2-VL, GLM-4.5V). True (Qwen3-VL, Qwen3.5) gives the
            height pairs 1, 4, 7 and so on, the width pairs 2, 5, 8 and so on, and the time the rest.
    """
    _multimodal_rotary_embedding(
        positions, query, key, head_size, cos_sin_cache, is_neox, time_pairs, height_pairs, width_pairs,
        interleaved=interleaved,
    )  # fmt: skip
