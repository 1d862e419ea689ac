"""RMS norm, rotary embedding and cache writes. None reads a value on the host unless values are checked."""

from __future__ import annotations

import torch
from torch import Tensor

from ex_kernels._checks import Call

MAX_E4M3 = 448.0


def _row_sums(values: Tensor) -> Tensor:
    """By halving: the order of `torch.sum` depends on the batch, and a row must have the same bits in any."""
    width = values.shape[-1]
    values = torch.nn.functional.pad(values, (0, (1 << (width - 1).bit_length()) - width))
    while values.shape[-1] > 1:
        low, high = values.chunk(2, dim=-1)
        values = low + high
    return values


def normalized(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x / torch.sqrt(_row_sums(x * x) / x.shape[-1] + eps) * weight.float()


def rms_norm(call: Call, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    out.copy_(normalized(x, weight, eps))


def gated_rms_norm(call: Call, out: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
    gate = gate.float()
    out.copy_(normalized(x, weight, eps) * (gate / (1 + torch.exp(-gate))))  # silu's last bit depends on the batch


def fused_add_rms_norm(call: Call, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    rms_norm(call, x, residual.add_(x), weight, eps)


def _angles(positions: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """Each position's row of the cache, and whether it has one."""
    rows = positions.long().clamp(0, len(cache) - 1)
    return cache[rows].float(), rows == positions


def _rotate(query: Tensor, key: Tensor | None, head_size: int, angles: Tensor, known: Tensor, is_neox: bool) -> None:
    known = known[..., None, None]
    cos, sin = angles.unsqueeze(-2).chunk(2, dim=-1)
    for heads in (query,) if key is None else (query, key):
        if heads.dim() == angles.dim():
            heads = heads.unflatten(-1, (heads.shape[-1] // head_size, head_size))
        turning = heads[..., : angles.shape[-1]]
        first, second = turning.chunk(2, dim=-1) if is_neox else (turning[..., ::2], turning[..., 1::2])
        x, y = first.float(), second.float()
        new_x, new_y = (x * cos - y * sin).where(known, x), (y * cos + x * sin).where(known, y)
        first.copy_(new_x)
        second.copy_(new_y)


def rotary_embedding(
    call: Call, positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cache: Tensor, is_neox: bool
) -> None:
    call.values_between("positions", positions, 0, len(cache) - 1)
    if cache.numel() > 0:
        _rotate(query, key, head_size, *_angles(positions, cache), is_neox)


def multimodal_rotary_embedding(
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
    call.values_between("positions", positions, 0, len(cache) - 1)
    if cache.numel() == 0:
        return
    pair = torch.arange(cache.shape[1] // 2, device=cache.device).repeat(2)
    if interleaved:
        by_height, by_width = (pair % 3 == 1) & (pair // 3 < height_pairs), (pair % 3 == 2) & (pair // 3 < width_pairs)
    else:
        by_height, by_width = pair >= time_pairs, pair >= time_pairs + height_pairs
    (time, height, width), known = _angles(positions, cache)
    _rotate(query, key, head_size, width.where(by_width, height.where(by_height, time)), known.all(0), is_neox)


def check_slot_values(call: Call, slot_mapping: Tensor, cache: Tensor) -> None:
    if call.checks_values(slot_mapping):
        call.will_synchronize("slot_mapping", slot_mapping)
        slots, capacity = slot_mapping.long(), len(cache) * cache.shape[2]
        for slot in slots[slots >= capacity][:1].tolist():
            call.refuse("slot_mapping", f"value {slot}", f"less than {capacity}")


def write_cache(call: Call, rows: Tensor, cache: Tensor, slot_mapping: Tensor, scale: float) -> None:
    check_slot_values(call, slot_mapping, cache)
    slots, block_size = slot_mapping.long(), cache.shape[2]
    capacity = len(cache) * block_size
    if rows.numel() == 0 or capacity == 0:
        return
    if cache.dtype == torch.float8_e4m3fn:
        # torch would multiply by the reciprocal of a plain number. Old releases cannot index 8-bit floats.
        divisor = rows.new_full((), max(scale, torch.finfo(torch.float32).tiny), dtype=torch.float32)
        rows = (rows.float() / divisor).clamp(-MAX_E4M3, MAX_E4M3).to(cache.dtype).view(torch.uint8)
        cache = cache.view(torch.uint8)
    # Dropping the skipped tokens would need their number on the host. Instead they repeat the write of a kept one;
    # if none is kept, all write back what slot 0 holds.
    kept = (slots >= 0) & (slots < capacity)
    tokens = torch.arange(len(rows), device=rows.device).where(kept, kept.int().argmax())
    slots = slots.where(kept, 0)[tokens]
    cache[slots // block_size, :, slots % block_size] = rows[tokens].where(kept.any(), cache[0, :, 0])


def reshape_and_cache(
    call: Call,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: float,
    v_scale: float,
) -> None:
    write_cache(call, key, key_cache, slot_mapping, k_scale)
    write_cache(call, value, value_cache, slot_mapping, v_scale)
