"""Poison that shows unwritten memory, and guards that show stray reads and writes."""

import os

import torch
from torch.utils._python_dispatch import TorchDispatchMode

WILD_INTEGER = 0x7FFF7FFF  # NaN as float32, and twice NaN as float16 or bfloat16
LAYOUTS = ("dense", "unaligned", "padded", "ragged", "stepped", "transposed")
_MARGIN = 256


def _poison(dtype):
    if dtype == torch.bool:
        return True
    return torch.nan if dtype.is_floating_point else min(WILD_INTEGER, torch.iinfo(dtype).max)


def poisoned(shape, dtype, device):
    return torch.full(shape, _poison(dtype), dtype=dtype, device=device)


def poison_free_memory():
    """Leave poison in both pools of torch's allocator, where the next outputs and scratch will come from."""
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") != "1":
        sizes = [2**12] * 8 + [2**16] * 8 + [2**18] * 8 + [2**19] * 2 + [2**21] * 2 + [2**24]
        held = [poisoned((size,), torch.int32, "cuda") for size in sizes]
        del held


def _strides(shape, layout):
    order = list(range(len(shape)))[::-1]
    if layout == "transposed":
        order[:2] = order[:2][::-1]
    padding = {"padded": 16, "ragged": 3}.get(layout, 0)
    strides, step = [0] * len(shape), 2 if layout == "stepped" else 1
    for dim in order:
        strides[dim] = step
        step = step * max(shape[dim], 1) + padding
    return strides, step


class Guarded:
    """`view` is a copy of a tensor in one of LAYOUTS, with poison around it and in its gaps.

    dense: contiguous. unaligned: contiguous, one element off. padded: rows cut from wider ones, still aligned.
    ragged: the same with odd gaps. stepped: every second element. transposed: the last two dimensions swapped.
    """

    def __init__(self, tensor, layout="dense"):
        assert layout in LAYOUTS
        strides, span = _strides(tensor.shape, layout)
        self._place = (tensor.shape, strides, _MARGIN + (layout == "unaligned"))
        self._storage = poisoned((span + 2 * _MARGIN + 1,), tensor.dtype, tensor.device)
        self.view = self._storage.as_strided(*self._place).copy_(tensor)

    def assert_intact(self):
        storage = self._storage
        poison = storage.isnan() if storage.is_floating_point() else storage == _poison(storage.dtype)
        poison.as_strided(*self._place).fill_(True)
        assert poison.all(), f"written outside the view, at {((~poison).nonzero()[:8, 0] - self._place[2]).tolist()}"


class FloatTemporaries(TorchDispatchMode):
    """`largest` is the most elements in a float tensor that was made under this mode."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not op.is_view:
            self.largest = max(self.largest, result.numel())
        return result
