"""Merges two attention results, each over a part of the keys."""

from __future__ import annotations

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, Call
from ex_kernels._registry import define
from ex_kernels.torch_tier import attention as torch_tier


def _check_merge(
    call: Call, out: Tensor, first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor, lse: Tensor | None
) -> None:
    tokens, heads, size = call.shape("first", first, "T", "Hq", "Dv")
    call.dtype("first", first, *FLOATS)
    call.limit("first", tokens * heads, "rows")
    call.limit("first", size, "columns")
    for name, values in (("second", second), ("out", out)):
        call.shape(name, values, tokens, heads, size)
        call.dtype(name, values, first.dtype)
    for name, log_sums in (("first_lse", first_lse), ("second_lse", second_lse), ("lse", lse)):
        if log_sums is not None:
            call.shape(name, log_sums, tokens, heads)
            call.dtype(name, log_sums, torch.float32)


_merge_attention = define(
    "merge_attention(Tensor(a!) out, Tensor first, Tensor first_lse, Tensor second, Tensor second_lse, "
    "Tensor(b!)? lse=None) -> ()",
    _check_merge,
    torch_tier.merge_attention,
)


def merge_attention(
    out: Tensor, first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor, lse: Tensor | None = None
) -> None:
    """Attention over two sets of keys together, from the same queries' attention over each.

    Args:
        out: `[T, Hq, Dv]`, written. It may be `first` or `second`.
        first: `[T, Hq, Dv]`, the `out` of an attention op.
        first_lse: `[T, Hq]` in float32, that call's `lse`. Where it is -inf, the row of `first` may hold anything.
        second: As `first`, for the other keys.
        second_lse: As `first_lse`.
        lse: `[T, Hq]` in float32, written if given, for a further merge. It may be `first_lse` or `second_lse`.
    """
    _merge_attention(out, first, first_lse, second, second_lse, lse)
