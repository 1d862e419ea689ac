"""Latent attention over one ragged batch, with a head count for each of its kernels."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

import ex_kernels
from ex_kernels.verify.common import Inputs, exact

RANK, WIDTH, SCALE, BLOCK_SIZE, PAGES = 512, 576, 192**-0.5, 64, 18
LENGTHS = (1100, 37, 150)


def _latent_attention(inputs: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
    cache = inputs.normal(len(LENGTHS) * PAGES, BLOCK_SIZE, WIDTH)
    tables = torch.randperm(len(cache), generator=inputs.generator).view(-1, PAGES)
    sequences = [exact(cache[table]).flatten(0, 1)[:length] for table, length in zip(tables, LENGTHS, strict=True)]
    for heads in (16, 20, 128):
        query = inputs.normal(len(LENGTHS), heads, WIDTH)
        out = query.new_full((len(LENGTHS), heads, RANK), torch.nan)
        ex_kernels.latent_attention(out, query, cache, inputs.ints(tables), inputs.ints(LENGTHS), max(LENGTHS), SCALE)
        pairs = zip(exact(query), sequences, strict=True)
        yield out, torch.stack([(q @ rows.T * SCALE).softmax(-1) @ rows[:, :RANK] for q, rows in pairs])


CHECKS = {"latent_attention": _latent_attention}
