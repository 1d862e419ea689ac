"""The check of fetching experts from host memory."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

import ex_kernels
from ex_kernels.verify.common import Check, Inputs

EXPERTS, LINES, PARTS = 6, 3, [20000, 48]
# The ids of each call, the lines' experts after it, and the hits and misses so far.
CALLS = [([4, 1], [1, 4, -1], [0, 2]), ([1, 5], [1, 4, 5], [1, 3]), ([5, 0], [1, 0, 5], [2, 4])]


def _fetch_experts(inputs: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
    size = sum(PARTS)
    host, store = (rows.view(EXPERTS, size) for rows in ex_kernels.map_host_memory(EXPERTS * size, inputs.device))
    host.random_(generator=inputs.generator)
    cache = torch.zeros(LINES, size, dtype=torch.uint8, device=inputs.device)
    table, counts = inputs.ints([[-1] * LINES] * 2), inputs.ints([0, 0])
    for ids, held, reads in CALLS:
        out = cache.new_zeros(EXPERTS * size)
        ex_kernels.fetch_experts(out, cache, table, counts, store, inputs.ints(PARTS), inputs.ints([ids]))
        named = torch.zeros_like(host)
        named[ids] = host[ids]
        yield out, torch.cat([part.flatten() for part in named.split(PARTS, 1)])
        yield table[0].clone(), torch.tensor(held)
        yield counts.clone(), torch.tensor(reads)


CHECKS: dict[str, Check] = {"fetch_experts": _fetch_experts}
