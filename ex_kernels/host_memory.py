"""Host memory that a GPU's kernels can read."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import weakref
from typing import Any

import torch
from torch import Tensor

from ex_kernels._checks import Call

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags


def _unregister(host: Tensor, device: torch.device) -> None:
    """It holds `host`, so that the pages outlive their registration."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        runtime: Any = torch.cuda.cudart()
        runtime.cudaHostUnregister(host.data_ptr())


class _Registration:
    """Lives as long as the tensor that torch makes of it. torch's own pinned memory is rounded up to a power of two."""

    def __init__(self, host: Tensor, device: torch.device) -> None:
        runtime: Any = torch.cuda.cudart()
        status = runtime.cudaHostRegister(host.data_ptr(), host.nbytes, _PORTABLE_AND_MAPPED)
        if status != runtime.cudaError.success:
            _clear_error(device)
            reason = runtime.cudaGetErrorString(status)
            raise RuntimeError(f"map_host_memory: could not pin {host.nbytes} bytes of host memory: {reason}")
        weakref.finalize(self, _unregister, host, device).atexit = False
        address = ctypes.c_uint64()  # under WSL it is not the host's
        find = ctypes.CDLL("libcuda.so.1").cuMemHostGetDevicePointer_v2
        if code := find(ctypes.byref(address), ctypes.c_void_p(host.data_ptr()), ctypes.c_uint(0)):
            raise RuntimeError(f"map_host_memory: {device} cannot read host memory (CUDA driver error {code})")
        self.__cuda_array_interface__: dict[str, Any] = {
            "shape": (host.nbytes,), "typestr": "|u1", "data": (address.value, False), "version": 2,
        }  # fmt: skip


def _clear_error(device: torch.device) -> None:
    """The runtime would report a failed call again, at the next launch. This is that launch."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)


def map_host_memory(nbytes: int, device: torch.device | str | int) -> tuple[Tensor, Tensor]:
    """Two uint8 tensors `[nbytes]` on the same zeroed host memory: one for the CPU, and one for `device`.

    The second takes none of the GPU's memory: kernels read it over the bus. The memory is pinned for as long as that
    tensor lives. If `device` is the CPU, the two are one.
    """
    call, device = Call("map_host_memory"), torch.device(device)
    if not isinstance(nbytes, int) or nbytes < 1:
        call.refuse("nbytes", f"value {nbytes!r}", "a positive int")
    if device.type not in ("cpu", "cuda"):
        call.refuse("device", f"value {device}", "the CPU or a CUDA GPU")
    # Whole pages of its own, because a page can be registered only once.
    host = torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    if device.type == "cpu":
        return host, host
    with torch.cuda.device(device):
        device = torch.device("cuda", torch.cuda.current_device())
        registration = _Registration(host, device)
        mapped = torch.as_tensor(registration, device=device)
    if mapped.data_ptr() != registration.__cuda_array_interface__["data"][0]:
        raise RuntimeError(f"map_host_memory: torch copied the memory to {device}, and did not map it")
    return host, mapped
