"""How codes and groups lie in memory, in every format and on every device.

A run is 4 words: 32 codes of 4 bits, or 16 of 8. Its code k is in word `k // 2 % 4`, in field
`k // 8 + 16 // bits * (k % 2)`. So one mask lifts two neighbours into the halves of a register, and a word holds what
one lane gives the tensor cores.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

K_MULTIPLE = 32
GROUP_SIZES = (32, 64, 128)
_WORD_BITS = 32
_CPU_PIECE, _GPU_PIECE = 2**20, 2**23  # values: what stays in a cache, and what hides the launches


def codes_per_word(bits: int) -> int:
    return _WORD_BITS // bits


def pack(values: Tensor, bits: int) -> Tensor:
    """`[..., K]` codes of 4 or 8 bits as int32 `[..., K * bits / 32]`."""
    shape = (*values.shape[:-1], values.shape[-1] // codes_per_word(bits))
    if values.numel() == 0:
        return values.new_empty(shape, dtype=torch.int32)
    fields = values.to(torch.uint8)
    if bits == 4:
        low, high = fields.reshape(-1, 2, 8).unbind(1)
        fields = low | high << 4
    return fields.reshape(-1, 2, 8).transpose(1, 2).reshape(-1).view(torch.int32).view(shape)


def unpack(codes: Tensor, bits: int) -> Tensor:
    """The inverse of `pack`, as uint8."""
    shape = (*codes.shape[:-1], codes.shape[-1] * codes_per_word(bits))
    if codes.numel() == 0:
        return codes.new_empty(shape, dtype=torch.uint8)
    fields = codes.contiguous().view(torch.uint8).view(-1, 8, 2).transpose(1, 2)
    return (torch.stack([fields & 15, fields >> 4], 2) if bits == 4 else fields).reshape(shape)


def count_groups(k: int, group_size: int) -> int:
    return (k + group_size - 1) // group_size


def group_size_of(k: int, groups: int) -> int | None:
    """The smallest size that cuts K into this many groups, the last of which may be short."""
    for size in GROUP_SIZES:
        if count_groups(k, size) == groups:
            return size
    return None


def in_groups(values: Tensor, group_size: int) -> Tensor:
    """`[..., K]` as `[..., G, group_size]`. Zeros fill a short last group."""
    missing = -values.shape[-1] % group_size
    return (functional.pad(values, (0, missing)) if missing else values).unflatten(-1, (-1, group_size))


def row_pieces(rows: int, k: int, device: torch.device) -> Iterator[slice]:
    """Ranges of a matrix's rows, each small enough to work on in float32."""
    step = max(1, (_CPU_PIECE if device.type == "cpu" else _GPU_PIECE) // max(k, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def pieces(experts: int, rows: int, k: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
    """Ranges of experts and of rows that cover `[E, N, K]`. A GPU takes several small experts at once."""
    if rows * k == 0 or device.type == "meta":
        return
    step = 1 if device.type == "cpu" else max(1, _GPU_PIECE // (rows * k))
    for start in range(0, experts, step):
        for row_range in row_pieces(rows, k, device):
            yield slice(start, start + step), row_range
