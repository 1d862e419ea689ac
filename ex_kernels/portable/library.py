"""Calls the C entry points. csrc/portable/entry.h is the other side, and describes the arguments' words."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ex_kernels._checks import Call
from ex_kernels._extension import portable_library

_END, _NONE, _INTEGER, _REAL, _TENSOR = range(5)
_DTYPE_NAMES = ("float16", "bfloat16", "float32", "float64", "int32", "int64", "uint8", "float8_e4m3fn")  # as DType
_DTYPES = {getattr(torch, name): code for code, name in enumerate(_DTYPE_NAMES)} | {torch.bool: 6}
_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)

GATINGS = {"sigmoid": 0, "relu2": 1, "silu": 2, "gelu": 3, "gelu_tanh": 4}  # as Gating::Kind
Argument = Tensor | int | float | None


@functools.cache
def _entry(name: str) -> Any:
    library = portable_library()
    assert library is not None, "only a device of the portable tier gets here"
    function = library[f"ex_portable_{name}"]
    function.argtypes = (ctypes.c_int, ctypes.c_void_p, _Allocate, ctypes.c_char_p)
    function.restype = ctypes.c_char_p
    return function


def _words(arguments: Iterable[Argument]) -> bytes:
    words: list[int] = []
    for value in arguments:
        if isinstance(value, Tensor):
            words += (_TENSOR, value.data_ptr(), _DTYPES[value.dtype], value.dim(), *value.shape, *value.stride())
        elif isinstance(value, float):
            words += (_REAL, *struct.unpack("q", struct.pack("d", value)))
        else:
            words += (_NONE,) if value is None else (_INTEGER, value)
    return struct.pack(f"{len(words) + 1}q", *words, _END)


class PortableCall(Call):
    """One call of an op on the portable tier. `outputs` is what the op's check returned: empty and contiguous."""

    def __init__(self, op: str, device: torch.device, outputs: Any) -> None:
        super().__init__(op)
        self.device, self.outputs = device, outputs

    def launch(self, entry: str, *arguments: Argument) -> None:
        """Call `ex_portable_ENTRY`, which queues its kernels on the device's current stream."""
        scratch: list[Tensor] = []
        failures: list[BaseException] = []

        def allocate(size: int) -> int | None:
            try:
                scratch.append(torch.empty(size, dtype=torch.uint8, device=self.device))
            except BaseException as failure:  # it cannot pass through C
                failures.append(failure)
                return None
            return scratch[-1].data_ptr()

        function, words = _entry(entry), _words(arguments)
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                error = function(self.device.index, torch.cuda.current_stream().cuda_stream, _Allocate(allocate), words)
        else:  # the emulator
            error = function(0, None, _Allocate(allocate), words)
        scratch.clear()  # now, and not when the collector finds the callback
        if failures:
            raise failures.pop()
        if error:
            raise RuntimeError(f"{self.op}: {error.decode()}")
