"""Turns what a model's rotary module returns into the table that our ops read."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.families import Family


def angle_table(embeddings: Any, family: Family) -> Tensor:
    """`[rows * positions, R]`, from `position_embeddings` of `[rows, positions, ...]`."""
    if family.angles == "complex":
        halves = [embeddings.real, embeddings.imag]
    else:
        halves = [part if family.angles == "once" else part[..., : part.shape[2] // 2] for part in embeddings]
    return torch.cat(halves, 2).flatten(0, 1)


def position_embeddings(rotary: Any, family: Family, name: str, positions: Tensor) -> Any:
    """The module's own result for `positions [rows, count]`, in float32. `name` is a mixer's `rotary`."""
    if family.position_axes > 1:
        positions = positions.expand(family.position_axes, -1, -1)
    like = positions.new_empty(0, dtype=torch.float32)
    return type(rotary).forward(rotary, like, positions, *([name] if name else []))


def depends_on_length(rotary: Any) -> bool:
    return any(kind in str(rotary.rope_type) for kind in ("dynamic", "longrope"))


def is_extended(rotary: Any, name: str, length: int, shortest: int) -> bool:
    """Whether the model uses its frequencies for long sequences. Raises `Unsupported` if they change on the way."""
    kind, settings = rotary.rope_type, rotary.config.rope_parameters
    if name:
        kind, settings = kind[name], settings[name]
    limit = math.inf
    if "dynamic" in kind:
        limit = rotary.original_max_seq_len
    elif kind == "longrope" or (kind != "default" and "long_mscale" in settings):
        limit = settings["original_max_position_embeddings"]
    if length > limit and (shortest <= limit or "dynamic" in kind):
        raise Unsupported(f"the rotary frequencies change once a sequence passes {limit} tokens")
    return length > limit
