"""What a model keeps between calls: a paged cache, and the graphs that hold its addresses."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from ex_kernels.transformers.generation.capture import Recorder
from ex_kernels.transformers.generation.pages import PagedCache
from ex_kernels.transformers.generation.sampler import Sampler
from ex_kernels.transformers.layers.decoder import Decoder

KEPT_SHARE = 16  # a model keeps caches of at most one part in this many of its GPUs' memory
KEPT_STEPS = 32  # in a workspace
KEPT_WORKSPACES = 4  # calls that overlap have one each


def kept_bytes(devices: Collection[torch.device]) -> int:
    gpus = [device for device in devices if device.type == "cuda"]
    return sum(torch.cuda.get_device_properties(device).total_memory for device in gpus) // KEPT_SHARE


def cache_shapes(decoder: Decoder) -> Hashable:
    """Decoders that agree in it can use the same workspace."""
    return decoder.dtype, decoder.vocab_size, decoder.head_device, *((x.device, x.memory) for x in decoder.layers)


class Workspace:
    """It serves one call at a time, and holds no part of the model."""

    def __init__(self) -> None:
        self.key: Hashable = None
        self.cache: PagedCache | None = None
        self.steps: dict[Hashable, Any] = {}
        self.samplers: dict[Hashable, Sampler] = {}
        self.angles: dict[Hashable, dict[str, Tensor]] = {}
        self.recorders: dict[torch.device, Recorder] = {}
        self.spoiled = False  # by a capture that failed
        self._cache_version = 0
        self._fingerprint: Hashable = None

    @property
    def nbytes(self) -> int:
        return 0 if self.cache is None else self.cache.nbytes

    def recorder(self, device: torch.device) -> Recorder:
        if device not in self.recorders:
            self.recorders[device] = Recorder(device)
        return self.recorders[device]

    def follow_model(self, fingerprint: Hashable) -> None:
        if fingerprint != self._fingerprint:
            self._drop_steps()
            self.angles.clear()
            self._fingerprint = fingerprint

    def follow_cache(self, cache: PagedCache) -> None:
        if cache.version != self._cache_version:
            self._cache_version = cache.version
            self._drop_steps()

    def limit_steps(self) -> None:
        """For a borrower that stays for long. Each step holds its logits."""
        if len(self.steps) > KEPT_STEPS:
            self._drop_steps()

    def _drop_steps(self) -> None:
        self.steps.clear()
        for recorder in self.recorders.values():
            recorder.forget()

    def clear(self) -> None:
        """Keeps only the graphs' memory pools."""
        self._drop_steps()
        self.samplers.clear()
        self.angles.clear()
        if self.cache is not None:
            self.cache.tensors.clear()  # a traceback may hold the cache for long
        self.cache = None

    def close(self) -> None:
        self.clear()
        self.recorders.clear()


class Workspaces:
    """A model's idle ones."""

    def __init__(self) -> None:
        self.idle: list[Workspace] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrow(self, shapes: Hashable, devices: Collection[torch.device], limit: int) -> Iterator[Workspace]:
        """Afterwards the idle caches take at most `limit` bytes. A call that fails leaves nothing behind."""
        # Memory is safe to reuse, and to free, only in the order of the stream on which it was allocated.
        key = shapes, tuple(torch.cuda.current_stream(device) for device in devices if device.type == "cuda")
        with self._lock:
            workspace = self.idle.pop() if self.idle else Workspace()
        if workspace.key != key:
            workspace.clear()
            workspace.key = key
        try:
            yield workspace
        except BaseException:
            workspace.close()
            self.release()  # memory may have run out
            raise
        if workspace.spoiled:
            workspace.close()
            return
        if (
            workspace.nbytes > limit
            or max(map(len, (workspace.steps, workspace.samplers, workspace.angles))) > KEPT_STEPS
        ):
            workspace.clear()
        with self._lock:
            self.idle.append(workspace)
            while len(self.idle) > KEPT_WORKSPACES or sum(each.nbytes for each in self.idle) > limit:
                self.idle.pop(0).close()

    def release(self) -> None:
        with self._lock:
            while self.idle:
                self.idle.pop().close()
