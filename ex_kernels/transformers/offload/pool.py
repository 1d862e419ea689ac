"""The memory that one device gives to experts, and the copies into it.

All layers run their usual ops on one stage, in which each expert has the place of its own id. Ops that ran on the cache
itself would add a token's experts in the order of their lines, so results would depend on what ran before.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from ex_kernels.transformers.common import note
from ex_kernels.transformers.offload.layer import HostLayer

_FETCH_EXPERTS = torch.ops.ex.fetch_experts.default
_STREAMING_ROWS = 32  # for each expert, on average: by then a batch needs most of them, and takes long enough to matter
_STREAMING_LAYERS = 4  # the least budget, in layers, that can spare one for the landing


def share_out(budget: int, counts: Sequence[int], sizes: Sequence[int]) -> tuple[int, int, list[int]]:
    """The bytes of the stage and of the landing, and the cache lines of layers with these experts of these sizes."""
    stage = max(count * size for count, size in zip(counts, sizes, strict=True))
    landing = stage if budget >= _STREAMING_LAYERS * stage else 0
    room, lines = budget - stage - landing, [0] * len(counts)
    for line in range(max(counts)):
        for index, (count, size) in enumerate(zip(counts, sizes, strict=True)):
            if line < count and size <= room:
                lines[index], room = line + 1, room - size
    return stage, landing, lines


class _Landing:
    """Where the copy engine puts the experts that a layer's cache lacks, while the layer before it computes."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        # torch hands out the streams of each priority in turn, and the usual ones may be capturing a graph.
        self._stream = torch.cuda.Stream(memory.device, priority=-1) if memory.is_cuda else None
        if self._stream is not None:
            memory.record_stream(self._stream)

    def _rows(self, layer: HostLayer) -> Tensor:
        return self._memory[: layer.count * layer.size].view(layer.count, layer.size)

    def send(self, layer: HostLayer, cached: set[int]) -> None:
        rows = self._rows(layer)
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(rows.device))  # which may still read the last layer's
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            for is_cached, run in groupby(range(layer.count), cached.__contains__):
                if not is_cached:
                    experts = list(run)
                    span = slice(experts[0], experts[-1] + 1)
                    rows[span].copy_(layer.host[span], non_blocking=True)

    def receive(self, layer: HostLayer) -> Tensor:
        """A store in which only the rows that were sent are right."""
        if self._stream is not None:
            torch.cuda.current_stream(self._memory.device).wait_stream(self._stream)
        return self._rows(layer)


class ExpertPool:
    """Serves `layers`, which share a device and are in the order in which they run, within `budget` bytes."""

    def __init__(self, layers: list[HostLayer], budget: int) -> None:
        self.layers, self.budget, self.device = layers, budget, layers[0].device
        sizes = [layer.size for layer in layers]
        room = budget - sum(layer.kept_bytes for layer in layers)
        stage_bytes, landing_bytes, lines = share_out(room, [layer.count for layer in layers], sizes)
        shares = [stage_bytes, landing_bytes, *(count * size for count, size in zip(lines, sizes, strict=True))]
        self.memory = torch.zeros(sum(shares), dtype=torch.uint8, device=self.device)
        stage, landing, *caches = self.memory.split(shares)
        self._tables = torch.full((len(layers), 2, max(lines)), -1, dtype=torch.int32, device=self.device)
        for layer, cache, table, count in zip(layers, caches, self._tables, lines, strict=True):
            layer.settle(stage, cache, table[:, :count])
        self.counts = torch.zeros(2, dtype=torch.int64, device=self.device)
        self._landing = _Landing(landing) if landing_bytes else None
        self._sent: int | None = None  # the layer whose experts the landing has
        self._cached: list[list[int]] = []  # by layer, and true from that one on
        self._lock = threading.Lock()
        self._stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

    def _is_capturing(self) -> bool:
        return self._stream is not None and torch.cuda.is_current_stream_capturing()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Other threads wait for its end, and the work that it queues follows that of the turn before."""
        with self._lock:
            if self._stream is not None and not self._is_capturing():
                stream = torch.cuda.current_stream(self.device)
                if stream != self._stream:
                    stream.wait_stream(self._stream)
                    self._stream = stream
            yield

    def replay(self, graph: Callable[[], None]) -> None:
        """A graph changes the caches unseen, so what was sent ahead may no longer be what is missing."""
        with self.turn():
            self._sent = None
            graph()

    def _fetch(self, layer: HostLayer, store: Tensor, ids: Tensor) -> None:
        _FETCH_EXPERTS(layer.out, layer.cache, layer.table, self.counts, store, layer.part_sizes, ids)

    def fetch(self, index: int, ids: Tensor) -> None:
        """Brings these experts of one layer to the stage, where they stay until the end of the turn."""
        layer, sent, self._sent = self.layers[index], self._sent, None
        if ids.numel() < _STREAMING_ROWS * layer.count or self._is_capturing():
            return self._fetch(layer, layer.store, ids)
        if self._landing is None:
            note(
                "ex_kernels fetches a long prompt's experts without computing meanwhile, because expert_memory is "
                f"less than {_STREAMING_LAYERS} layers' experts."
            )
            return self._fetch(layer, layer.store, ids)
        if sent != index:
            self._cached = self._tables[:, 0].tolist()  # the one wait in a pass through the layers
            self._landing.send(layer, set(self._cached[index]))
        self._fetch(layer, self._landing.receive(layer), ids)
        if (following := index + 1) < len(self.layers):
            self._landing.send(self.layers[following], set(self._cached[following]))
            self._sent = following
