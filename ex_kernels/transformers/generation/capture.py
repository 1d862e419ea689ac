"""CUDA graphs that stay valid between calls, and share one memory pool on each GPU."""

from __future__ import annotations

import gc
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import TypeVar

import torch

from ex_kernels._extension import device_tier
from ex_kernels.transformers.common import Unsupported

Result = TypeVar("Result")
_one_capture = threading.Lock()  # torch allows one in a process at a time
# torch hands out the same 32 streams in turn. cuBLAS has one scratch for each, so two recorders must not share one.
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def check_devices(devices: Collection[torch.device], dtype: torch.dtype) -> None:
    if any(device.type != "cuda" for device in devices):
        raise Unsupported("a part of the model is not on a GPU")
    if any(device_tier(device).name == "torch" for device in devices):
        raise Unsupported("the torch tier cannot be captured")
    if dtype == torch.float32:  # of the compiled tiers, only that one takes it
        raise Unsupported("the portable tier leaves float32 to torch's operations, which cannot be captured")
    if os.environ.get("EX_KERNELS_CHECK") == "1":
        raise Unsupported("EX_KERNELS_CHECK is set")


def _retire(graphs: list[torch.cuda.CUDAGraph], stream: torch.cuda.Stream) -> None:
    graphs.clear()
    _idle_streams[stream.device].append(stream)


class Recorder:
    """Owns graphs that run one at a time. A graph's result must be read before another of them runs.

    Nothing runs on its stream but captures, so cuBLAS takes its scratch from the pool, where nobody else can free it.
    """

    def __init__(self, device: torch.device) -> None:
        with _one_capture:
            self._stream = _idle_streams[device].pop() if _idle_streams[device] else torch.cuda.Stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        weakref.finalize(self, _retire, self._graphs, self._stream).atexit = False
        # A dead pool stays reserved until the allocator is emptied. This graph keeps ours alive, to be used again.
        self.capture(lambda: torch.ones(1, device=device))

    def capture(self, call: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Records `call`, which this thread has just run. Returns what replays it, and the result that a replay fills.

        Graphs die together, in `forget`, because a dying graph frees its stream's cuBLAS scratch.
        """
        graphs = self._graphs
        with _one_capture, torch.cuda.stream(self._stream):
            collects = gc.isenabled()
            gc.disable()  # the destructor of a graph or an event would spoil the capture
            try:
                with torch.inference_mode(False):  # in some releases, torch's random state for graphs outlives this one
                    graph = torch.cuda.CUDAGraph()
                    graph.capture_begin(pool=graphs[0].pool() if graphs else None, capture_error_mode="thread_local")
                graphs.append(graph)
                try:
                    result = call()
                finally:
                    graph.capture_end()
            finally:
                if collects:
                    gc.enable()
        number = len(graphs) - 1
        return lambda: graphs[number].replay(), result

    def forget(self) -> None:
        del self._graphs[1:]
