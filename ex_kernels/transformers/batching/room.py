"""How much of the free memory a batch's scratch and the cache may take."""

from __future__ import annotations

import os
from collections import Counter

import torch

from ex_kernels.transformers.generation import prefill
from ex_kernels.transformers.generation.pages import page_bytes
from ex_kernels.transformers.generation.workspace import Workspaces
from ex_kernels.transformers.layers.batch import Recurrence
from ex_kernels.transformers.layers.decoder import Decoder

CACHE_SHARE = 0.7  # of the free memory
_SCRATCH_PARTS = 4  # a batch's scratch takes at most one part in this many


def _free_bytes(device: torch.device, workspaces: Workspaces) -> int:
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    caches = [cache for workspace in workspaces.idle[-1:] if (cache := workspace.cache) is not None]
    kept = sum(
        pool.nbytes for cache in caches for pools in cache.tensors.values() for pool in pools if pool.device == device
    )
    return torch.cuda.mem_get_info(device)[0] + unused + kept


def fitting_pages(decoder: Decoder, workspaces: Workspaces, share: float) -> int:
    """The pages that every layer can have at once."""
    sizes: Counter[torch.device] = Counter()
    for layer in decoder.layers:
        if not isinstance(layer.memory, Recurrence):
            sizes[layer.device] += page_bytes(layer.memory, decoder.dtype)
    return min((int(_free_bytes(device, workspaces) * share) // size for device, size in sizes.items()), default=2**24)


def fitting_tokens(hidden_size: int, devices: list[torch.device]) -> int:
    """The most tokens of a batch."""
    return prefill.piece_size(prefill.MAX_PIECE, hidden_size * _SCRATCH_PARTS, devices)
