"""Experts from a cache on the GPU, or from host memory."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ex_kernels.portable import serves
from ex_kernels.portable.layouts import dense_copy, warn_of_copy, written_through
from ex_kernels.portable.library import PortableCall
from ex_kernels.portable.routing import MAX_TABLED_EXPERTS
from ex_kernels.torch_tier.expert_cache import PART_MULTIPLE, read_parts

_LARGE_COPY = 1 << 20


def _in_units(call: PortableCall, name: str, tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % PART_MULTIPLE == 0:
        return tensor
    if tensor.numel() >= _LARGE_COPY:
        warn_of_copy(call, name, tensor, "A dense, 16-byte aligned tensor needs no copy.")
    return dense_copy(tensor)


@serves("fetch_experts", "host experts", f"more than {MAX_TABLED_EXPERTS} experts or cached experts")
def fetch_experts(
    call: PortableCall,
    out: Tensor,
    cache: Tensor,
    table: Tensor,
    counts: Tensor,
    store: Tensor,
    part_sizes: Tensor,
    ids: Tensor,
) -> Any:
    if max(len(store), len(cache)) > MAX_TABLED_EXPERTS:
        return NotImplemented
    if call.checks_values(part_sizes):
        call.will_synchronize("part_sizes", part_sizes)
        read_parts(call, part_sizes, store.shape[1])
    if ids.numel() > 0:
        with (
            written_through(out, _in_units(call, "out", out)) as stage,
            written_through(cache, _in_units(call, "cache", cache)) as lines,
        ):
            call.launch(
                "fetch", stage, lines, _in_units(call, "store", store), table, counts, part_sizes, ids.flatten()
            )
    return None
