"""The heads' norms, their rotation and the cache write, rounded once."""

from __future__ import annotations

from torch import Tensor

from ex_kernels._checks import Call
from ex_kernels.torch_tier.norm import reshape_and_cache, rms_norm, rotary_embedding


def rotary_and_cache(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor | None,
    is_neox: bool,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    weight_offset: float,
    key_cache: Tensor | None,
    value_cache: Tensor | None,
    slot_mapping: Tensor | None,
    k_scale: float,
    v_scale: float,
) -> None:
    # Copies, so that a bad position or slot is refused before anything is written.
    new_query, new_key = query.float().clone(), key.float().clone()
    for heads, weight in ((new_query, query_weight), (new_key, key_weight)):
        if weight is not None:
            rms_norm(call, heads, heads, weight.float() + weight_offset, eps)
    if cos_sin_cache is not None:
        rotary_embedding(call, positions, new_query, new_key, query.shape[2], cos_sin_cache, is_neox)
    new_key = new_key.to(key.dtype)
    if key_cache is not None and value_cache is not None and slot_mapping is not None:
        reshape_and_cache(call, new_key, value, key_cache, value_cache, slot_mapping, k_scale, v_scale)
    query.copy_(new_query)
    key.copy_(new_key)
