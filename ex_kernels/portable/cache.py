"""Writes to the KV cache, alone or after the heads' norms and rotation."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ex_kernels.portable import serves
from ex_kernels.portable.library import PortableCall
from ex_kernels.torch_tier.norm import check_slot_values


@serves("write_cache", "cache")
def write_cache(call: PortableCall, rows: Tensor, cache: Tensor, slot_mapping: Tensor, scale: float) -> None:
    reshape_and_cache(call, rows, None, cache, None, slot_mapping, scale, 1.0)


@serves("reshape_and_cache", "cache")
def reshape_and_cache(
    call: PortableCall,
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slot_mapping: Tensor,
    k_scale: float,
    v_scale: float,
) -> None:
    check_slot_values(call, slot_mapping, key_cache)
    if key.numel() > 0 and key_cache.numel() > 0:
        call.launch("write_caches", key, value, key_cache, value_cache, slot_mapping, k_scale, v_scale)


@serves("rotary_and_cache", "cache")
def rotary_and_cache(call: PortableCall, *arguments: Any) -> None:
    _, _, _, positions, cos_sin_cache, *_, key_cache, _, slot_mapping, _, _ = arguments
    if cos_sin_cache is not None:
        call.values_between("positions", positions, 0, len(cos_sin_cache) - 1)
    if key_cache is not None:
        check_slot_values(call, slot_mapping, key_cache)
    call.launch("rotate_and_cache", *arguments)
