"""`fetch_experts` in plain PyTorch."""

from __future__ import annotations

from torch import Tensor

from ex_kernels._checks import Call

PART_MULTIPLE = 16
_MAX_AGE = 2**30


def read_parts(call: Call, part_sizes: Tensor, size: int) -> list[slice]:
    """Where values are not checked, the parts are cut to fit in an expert."""
    sizes = part_sizes.tolist()
    if call.checks_values(part_sizes):
        for value in sizes:
            if not 0 <= value <= size or value % PART_MULTIPLE:
                call.refuse("part_sizes", f"value {value}", f"a multiple of 16 from 0 to {size}")
        if sum(sizes) != size:
            call.refuse("part_sizes", f"sum {sum(sizes)}", f"{size}, the bytes of an expert")
    parts, start = [], 0
    for value in sizes:
        parts.append(slice(start, start + min(max(value, 0), size - start) // PART_MULTIPLE * PART_MULTIPLE))
        start = parts[-1].stop
    return parts


def fetch_experts(
    call: Call,
    out: Tensor,
    cache: Tensor,
    table: Tensor,
    counts: Tensor,
    store: Tensor,
    part_sizes: Tensor,
    ids: Tensor,
) -> None:
    call.will_synchronize("ids", ids)
    experts, size = store.shape
    parts = read_parts(call, part_sizes, size)
    if ids.numel() == 0:
        return
    named = {expert for expert in ids.unique().tolist() if 0 <= expert < experts}
    held, ages = table.tolist()
    line_of = {expert: line for line, expert in enumerate(held) if 0 <= expert < experts}
    ages = [min(max(age, 0), _MAX_AGE) for age in ages]
    spare = [line for line, expert in enumerate(held) if expert not in named]
    spare.sort(key=lambda line: -ages[line] if held[line] in line_of else -_MAX_AGE - 1)
    ages = [0 if expert in named else min(age + 1, _MAX_AGE) for expert, age in zip(held, ages, strict=True)]
    misses = sorted(named - line_of.keys())
    for expert, line in zip(misses, spare, strict=False):
        cache[line], held[line], ages[line] = store[expert], expert, 0
    for expert in named:
        row = cache[line_of[expert]] if expert in line_of else store[expert]
        for part in parts:
            out[experts * part.start : experts * part.stop].view(experts, part.stop - part.start)[expert] = row[part]
    table.copy_(table.new_tensor([held, ages]))
    counts += counts.new_tensor([len(named) - len(misses), len(misses)])
