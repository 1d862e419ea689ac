"""The tensors of a checkpoint, across its safetensors shards."""

from __future__ import annotations

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ex_kernels.transformers.checkpoint.errors import CheckpointError

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.uint8, "I64": torch.int64,
    "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
_THREADS, _BYTES_A_THREAD = 8, 2**21


class Header(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


class _Entry(NamedTuple):
    path: Path
    start: int  # in the file
    dtype: str
    shape: tuple[int, ...]


def _entries(path: Path) -> dict[str, _Entry]:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        table = json.loads(file.read(size))
    table.pop("__metadata__", None)
    return {
        key: _Entry(path, 8 + size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for key, entry in table.items()
    }


def _fill(places: Sequence[tuple[Path, int, Any]]) -> None:
    for path, alike in groupby(places, lambda place: place[0]):
        with path.open("rb") as file:
            for _, start, buffer in alike:
                file.seek(start)
                if file.readinto(buffer) != len(buffer):
                    raise CheckpointError(f"{path} was truncated while it was read")


class Tensors:
    """Opening a shard checks its length against its header."""

    def __init__(self, paths: list[Path], owners: dict[str, str], stack: ExitStack) -> None:
        self.entries: dict[str, _Entry] = {}
        self._shards: dict[Path, Any] = {}
        self._threads = stack.enter_context(ThreadPoolExecutor(_THREADS))
        for path in paths:
            try:
                self._shards[path] = stack.enter_context(safe_open(path, "pt"))
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} is truncated or damaged: {error}") from None
            for key, entry in _entries(path).items():
                if key not in self.entries or owners.get(key) == path.name:
                    self.entries[key] = entry

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def header(self, key: str) -> Header:
        entry = self.entries[key]
        if entry.dtype not in _DTYPES:
            raise CheckpointError(f"{key} has dtype {entry.dtype}, which no supported layout uses")
        return Header(_DTYPES[entry.dtype], entry.shape)

    def read(self, key: str) -> Tensor:
        """It may be backed by the file, so copy what is to be kept."""
        return self._shards[self.entries[key].path].get_tensor(key)

    def read_batch(self, pieces: Sequence[tuple[str, int]], header: Header, device: torch.device) -> Tensor:
        """Stacks pieces that are each like `header`: for `(key, n)`, the nth of that size in the tensor.

        A large model has 100,000 small tensors, and safetensors would make eight torch calls and many page faults for
        each. So threads read their bytes into one block, which torch keeps pinned for the next batch.
        """
        staged = torch.empty(
            len(pieces), *header.shape, dtype=header.dtype, device="cpu", pin_memory=device.type == "cuda"
        )
        rows = staged.view(-1).view(torch.uint8).view(len(pieces), -1).numpy()
        entries = ((self.entries[key], index) for key, index in pieces)
        places = [
            (entry.path, entry.start + index * len(row), row) for (entry, index), row in zip(entries, rows, strict=True)
        ]
        step = -(-len(places) // min(_THREADS, 1 + staged.nbytes // _BYTES_A_THREAD))
        list(self._threads.map(_fill, [places[start : start + step] for start in range(0, len(places), step)]))
        return staged.to(device, non_blocking=True)
