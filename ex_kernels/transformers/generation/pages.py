"""The decode loop's cache: pools of pages for keys, values and latents, and slots for the delta rule's states.

The tensors stay where they are from call to call, so that graphs can hold their addresses. Which page a sequence holds
is known on the host, and reaches the device as block tables and slots.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ex_kernels.transformers.layers.batch import KeysAndValues, Latents, Memory, Pages, Recurrence, Slots, States
from ex_kernels.transformers.layers.layer import Layer

PAGE_SIZE = 64  # which latent attention is tuned for
MIN_PAGES = 32
SLACK = 4  # tokens kept before a window, since the last steps of a call may be discarded

_WRITE_CACHE = torch.ops.ex.write_cache.default


def count_pages(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def window_of(memory: Memory) -> int:
    return memory.window if isinstance(memory, KeysAndValues) else 0


class PageTable:
    """Which pages each sequence holds, in all the layers that have one window."""

    def __init__(self, sequences: int, window: int) -> None:
        self.window = window  # 0 keeps every token
        self.used = 0  # the pages that the pools must have
        self._rows: list[list[int]] = [[] for _ in range(sequences)]
        self._first = [0] * sequences  # the entries before it are stale
        self._free: list[int] = []

    def first_kept(self, length: int) -> int:
        return max(length - self.window - SLACK, 0) if self.window else 0

    def reserve(self, starts: Sequence[int], ends: Sequence[int]) -> None:
        """Makes room for each sequence to grow from its start to its end, in the pages that windows have left."""
        for sequence, (row, start) in enumerate(zip(self._rows, starts, strict=True)):
            first = self.first_kept(start) // PAGE_SIZE
            self._free += row[self._first[sequence] : first]
            row += [0] * (first - len(row))
            self._first[sequence] = first
        for row, end in zip(self._rows, ends, strict=True):
            while len(row) < count_pages(end):
                if not self._free:
                    self._free.append(self.used)
                    self.used += 1
                row.append(self._free.pop())

    def release(self, sequence: int) -> None:
        """Frees its pages, and leaves its row to a new sequence."""
        self._free += self._rows[sequence][self._first[sequence] :]
        self._rows[sequence], self._first[sequence] = [], 0

    def entries(self, width: int, sequences: slice | list[int] = slice(None)) -> Tensor:
        """The block tables, on the host."""
        rows = self._rows[sequences] if isinstance(sequences, slice) else [self._rows[number] for number in sequences]
        return torch.tensor([row[:width] + [0] * (width - len(row)) for row in rows], device="cpu")


def find_slots(entries: Tensor, sequences: Tensor, positions: Tensor) -> Tensor:
    return entries[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


class _Site(NamedTuple):
    device: torch.device
    memory: Memory


def _layout(memory: Memory, dtype: torch.dtype) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of one page, or one slot, in each of a layer's tensors."""
    if isinstance(memory, KeysAndValues):
        dtype = torch.float8_e4m3fn if memory.scales else dtype
        return [((memory.heads, PAGE_SIZE, size), dtype) for size in (memory.key_size, memory.value_size)]
    if isinstance(memory, Latents):
        return [((PAGE_SIZE, memory.rank + memory.rotary_size), dtype)]
    return [(memory[:2], dtype), (memory[2:], torch.float32)]


def page_bytes(memory: Memory, dtype: torch.dtype) -> int:
    return sum(torch.Size(shape).numel() * kind.itemsize for shape, kind in _layout(memory, dtype))


class PagedCache:
    """It serves one call at a time. `version` counts the times that its tensors have moved."""

    def __init__(self, layers: Sequence[Layer], dtype: torch.dtype, spare_bytes: int) -> None:
        """Pools are rounded up to a power of two as long as that takes at most `spare_bytes`."""
        self.sites = {layer.index: _Site(layer.device, layer.memory) for layer in layers}
        self.dtype, self.version, self._spare_bytes = dtype, 0, spare_bytes
        self.tensors: dict[int, list[Tensor]] = {}
        self.tables: dict[int, PageTable] = {}  # by window
        self.recurrent = [index for index, site in self.sites.items() if isinstance(site.memory, Recurrence)]
        self._groups: dict[int, list[int]] = {}
        for index, site in self.sites.items():
            if not isinstance(site.memory, Recurrence):
                self._groups.setdefault(window_of(site.memory), []).append(index)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensors in self.tensors.values() for tensor in tensors)

    def begin(self, lengths: Sequence[int], growth: int, whole_windows: Collection[int]) -> None:
        """Empties it for sequences that will soon have these lengths, with room for `growth` tokens beyond the windows.

        Layers whose window is in `whole_windows` keep every token all the same.
        """
        count = len(lengths)
        self.tables = {window: PageTable(count, 0 if window in whole_windows else window) for window in self._groups}
        for window, table in self.tables.items():
            pages = sum(map(count_pages, lengths))
            if table.window:
                pages = min(pages, count * (count_pages(window + SLACK) + 2) + count_pages(growth))
            self._grow_pools(window, pages, keep=False)
        if self.recurrent:
            if self._size(self.recurrent) < count:
                self._allocate(self.recurrent, count if count > 8 else power_of_two(count), keep=False)
            torch._foreach_zero_([tensor[:count] for index in self.recurrent for tensor in self.tensors[index]])

    def reserve(self, starts: Sequence[int], ends: Sequence[int]) -> None:
        for window, table in self.tables.items():
            table.reserve(starts, ends)
            self._grow_pools(window, table.used, keep=True)

    def _size(self, group: Sequence[int]) -> int:
        return len(self.tensors[group[0]][0]) if group[0] in self.tensors else 0

    def _grow_pools(self, window: int, pages: int, keep: bool) -> None:
        group = self._groups[window]
        if self._size(group) >= pages:
            return
        group_bytes = sum(page_bytes(self.sites[index].memory, self.dtype) for index in group)
        size = max(power_of_two(pages), MIN_PAGES)
        if size * group_bytes > self._spare_bytes // len(self._groups):
            step = max(power_of_two(pages) // 16, 1)
            size = -(-pages // step) * step
        self._allocate(group, size, keep)

    def _allocate(self, group: Sequence[int], size: int, keep: bool) -> None:
        """A layer at a time, so that old and new are never both held whole."""
        self.version += 1
        for index in group:
            device, memory = self.sites[index]
            old = self.tensors.pop(index, [])
            if not keep:
                old.clear()
            layout = _layout(memory, self.dtype)
            self.tensors[index] = [torch.empty(size, *shape, dtype=dtype, device=device) for shape, dtype in layout]
            for new, kept in zip(self.tensors[index], old, strict=False):
                new[: len(kept)] = kept


class PagedPast(NamedTuple):
    """The cache as one batch sees it, on one device. Slots and tables go by window."""

    cache: PagedCache
    slots: Mapping[int, Tensor]
    tables: Mapping[int, Tensor]
    lengths: Tensor
    offsets: Tensor | None
    longest: int
    state_ids: Tensor
    is_first_piece: bool = False  # of every sequence in the batch, and one of them has several tokens

    def append(self, layer: int, key: Tensor, value: Tensor, prepare: Callable[[Slots | None], None]) -> Pages:
        keys, values = self.cache.tensors[layer]
        window = window_of(self.cache.sites[layer].memory)
        prepare(Slots(keys, values, self.slots[window]))
        tables = self.tables[window]
        # Prefill reads packed keys faster than pages, and an empty table stands for them. They are not rounded to 8
        # bits, though, and an answer must not depend on where its prompt was cut.
        if self.is_first_piece and keys.dtype == key.dtype:
            keys, values, tables = key, value, tables[:0]
        return Pages(keys, values, tables, self.lengths, self.offsets, self.longest)

    def append_latents(self, layer: int, rows: Tensor) -> Pages:
        (latents,) = self.cache.tensors[layer]
        _WRITE_CACHE(rows[:, None], latents[:, None], self.slots[0])
        return Pages(latents, None, self.tables[0], self.lengths, self.offsets, self.longest)

    def states(self, layer: int, memory: Recurrence) -> contextlib.AbstractContextManager[States]:
        conv, recurrent = self.cache.tensors[layer]
        return contextlib.nullcontext(States(conv, recurrent, self.state_ids))
