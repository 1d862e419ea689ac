"""Reads `expert_memory`, and finds how much memory the GPUs and the host have to spare."""

from __future__ import annotations

import contextlib
import math
import re
from pathlib import Path
from typing import Literal

import torch

from ex_kernels.transformers.checkpoint.devices import ArgumentError

ExpertMemory = int | Literal["auto"]
_UNITS = {"": 1, "b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_CGROUP = Path("/sys/fs/cgroup")


def read_size(name: str, value: object, others: str = "") -> int:
    if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
        return value
    match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*([a-z]*)\s*", value.lower()) if isinstance(value, str) else None
    if match is None or match[2] not in _UNITS:
        raise ArgumentError(f'{name} has value {value!r}, but needs a number of bytes{others} or a text such as "8GiB"')
    return int(float(match[1]) * _UNITS[match[2]])


def read_expert_memory(value: object) -> ExpertMemory:
    return "auto" if value == "auto" else read_size("expert_memory", value, ', "auto"')


def size_text(size: int) -> str:
    """Rounded up, and in a form that `read_size` takes."""
    unit = next((unit for unit in ("GiB", "MiB", "KiB") if size >= _UNITS[unit.lower()]), "B")
    return f"{math.ceil(100 * size / _UNITS[unit.lower()]) / 100:g}{unit}"


def free_gpu_bytes(device: torch.device) -> int:
    """With what torch holds and does not use, and within this process's share of the GPU."""
    (free, total), allocated = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    return min(free + torch.cuda.memory_reserved(device), int(share * total)) - allocated


def working_bytes(free: int) -> int:
    """What "auto" leaves for attention caches and scratch."""
    return min(max(free // 5, 2**30), 2**32)


def _counters(path: Path) -> dict[str, int]:
    return {name.rstrip(":"): int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def free_host_bytes() -> int | None:
    """Within a container's limit. Cached files count as free, since they give way."""
    known = []
    with contextlib.suppress(OSError, ValueError, KeyError):
        known.append(_counters(Path("/proc/meminfo"))["MemAvailable"] * 1024)
    for folder, limit, usage in (
        (_CGROUP, "memory.max", "memory.current"),
        (_CGROUP / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ):
        with contextlib.suppress(OSError, ValueError, KeyError):  # no limit reads "max"
            room, counters = int((folder / limit).read_text()), _counters(folder / "memory.stat")
            files = sum(counters.get(f"total_{name}", counters[name]) for name in ("active_file", "inactive_file"))
            known.append(room - int((folder / usage).read_text()) + files)
    return min(known, default=None)
