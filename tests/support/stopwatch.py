"""A stand-in for CUDA's graphs and clock."""

import torch

from ex_kernels.bench import inputs, runner, timing
from ex_kernels.bench.report import OURS


class CpuStopwatch:
    """Runs each entrant once, and says that ours takes 4 us and every peer 10."""

    def __init__(self, source):
        pass

    def prepare(self, calls, eager):
        return None, tuple(output.clone() for output in timing.as_tensors(calls[-1]()))

    def microseconds(self, laps):
        return {name: 4.0 if name == OURS else 10.0 for name in laps}

    def ceilings(self):
        return timing.Ceilings(bytes_per_us=1e3, flop_per_us=1e6)


def time_on_the_cpu(monkeypatch):
    monkeypatch.setattr(inputs, "COLD_BYTES", 1000)
    monkeypatch.setattr(runner, "Stopwatch", CpuStopwatch)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "stand-in")
