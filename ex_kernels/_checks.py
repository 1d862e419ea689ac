"""Argument checks, in the same words as csrc/bindings: "OP: ARGUMENT has WHAT IT GOT, but needs WHAT IT NEEDS"."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
ANY_FLOATS = (*FLOATS, torch.float64)
INDICES = (torch.int32, torch.int64)
MAX_FLOAT = torch.finfo(torch.float32).max
MAX_SIZE = 2**31 - 2**20 - 1  # kernels round a size up to whole tiles in 32 bits


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bracketed(sizes: Iterable[object]) -> str:
    return "[" + ", ".join(map(str, sizes)) + "]"


def refuse_grad(op: str, **tensors: Tensor | None) -> None:
    """Refuse an input that autograd would follow: the ops have no backward pass."""
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                raise RuntimeError(
                    f"{op}: {name} has requires_grad=True, but needs no gradient: "
                    "ex_kernels has no backward pass, so call it under torch.inference_mode()"
                )


def _reaches(axes: list[tuple[int, int]], distance: int, moved: bool) -> bool:
    """Whether steps along `axes` (stride and size, ascending) can add up to `distance`, with some step taken."""
    if not axes:
        return moved and distance == 0
    *inner, (stride, size) = axes
    span = sum(step * (count - 1) for step, count in inner)
    first, last = max(1 - size, -((span - distance) // stride)), min(size - 1, (distance + span) // stride)
    return any(_reaches(inner, distance - steps * stride, moved or steps != 0) for steps in range(first, last + 1))


def _overlaps_itself(tensor: Tensor) -> bool:
    axes = list(zip(tensor.stride(), tensor.shape, strict=True))
    if not all(isinstance(number, int) for axis in axes for number in axis) or tensor.numel() == 0:
        return False
    axes = sorted((stride, size) for stride, size in axes if size > 1)
    return any(stride == 0 for stride, _ in axes) or _reaches(axes, 0, False)


class Call:
    """One call of an op. Each method refuses the call by raising RuntimeError, or returns.

    Limits are not applied to symbolic sizes: that would add guards, and the call is checked again when it runs.
    """

    def __init__(self, op: str) -> None:
        self.op = op

    def refuse(self, name: str, got: str, needs: str) -> NoReturn:
        raise RuntimeError(f"{self.op}: {name} has {got}, but needs {needs}")

    def refuse_shape(self, name: str, tensor: Tensor, needs: str) -> NoReturn:
        self.refuse(name, f"shape {bracketed(tensor.shape)}", needs)

    def refuse_type(self, name: str, value: object, needs: str = "a tensor") -> NoReturn:
        self.refuse(name, "value None" if value is None else f"type {type(value).__name__}", needs)

    def tensors(self, **values: object) -> None:
        for name, value in values.items():
            if not isinstance(value, Tensor):
                self.refuse_type(name, value)

    def dtype(self, name: str, tensor: Tensor, *allowed: torch.dtype) -> None:
        self.tensors(**{name: tensor})
        if tensor.dtype not in allowed:
            *others, last = map(dtype_name, allowed)
            needs = f"{', '.join(others)} or {last}" if others else last
            self.refuse(name, f"dtype {dtype_name(tensor.dtype)}", needs)

    def shape(self, name: str, tensor: Tensor, *sizes: int | str) -> Sequence[int]:
        """Match the shape against `sizes`, where a letter stands for any size, and return it."""
        self.tensors(**{name: tensor})
        if tensor.dim() != len(sizes) or any(
            not isinstance(size, str) and size != actual for size, actual in zip(sizes, tensor.shape, strict=True)
        ):
            self.refuse_shape(name, tensor, f"shape {bracketed(sizes)}")
        return tensor.shape

    def between(self, name: str, value: int, low: int, high: int, what: str = "value") -> None:
        """Require low <= value <= high."""
        if all(isinstance(number, int) for number in (value, low, high)) and not low <= value <= high:
            self.refuse(name, f"{what} {value}", f"{low} to {high}")

    def float32(self, name: str, value: float) -> None:
        """Require a value that stays finite in the kernels' arithmetic."""
        if not abs(value) <= MAX_FLOAT:
            needs = "a value that float32 can hold" if math.isfinite(value) else "a finite value"
            self.refuse(name, f"value {value:g}", needs)

    def limit(self, name: str, count: int, unit: str, most: int = MAX_SIZE) -> None:
        if isinstance(count, int) and count > most:
            self.refuse(name, f"{count} {unit}", f"at most {most}")

    def writable(self, name: str, tensor: Tensor) -> None:
        if _overlaps_itself(tensor):
            self.refuse(name, f"strides {bracketed(tensor.stride())}", "a layout that does not overlap itself")

    def same_device(self, tensors: dict[str, Tensor]) -> torch.device:
        """The device of the call: that of its first tensor that is not on the CPU, if there is one."""
        self.tensors(**tensors)
        device = next((t.device for t in tensors.values() if t.device.type != "cpu"), torch.device("cpu"))
        for name, tensor in tensors.items():
            if tensor.device != device:
                self.refuse(name, f"device {tensor.device}", str(device))
        return device

    # The rest is for the torch tier alone: it reads values, which a fake tensor lacks.

    def will_synchronize(self, name: str, tensor: Tensor) -> None:
        """Call before reading `tensor` on the host, which a CUDA graph cannot record."""
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{self.op}: the torch tier and EX_KERNELS_CHECK=1 read {name} on the host, "
                "which cannot be captured in a CUDA graph"
            )

    def checks_values(self, tensor: Tensor) -> bool:
        """Whether bad values raise. Where they do not, the caller must still stay within bounds."""
        return tensor.device.type == "cpu" or os.environ.get("EX_KERNELS_CHECK") == "1"

    def values_between(self, name: str, tensor: Tensor, low: int, high: int) -> None:
        """Where values are checked, refuse the first one outside low to high."""
        if self.checks_values(tensor):
            self.will_synchronize(name, tensor)
            values = tensor.long()
            for value in values[(values < low) | (values > high)][:1].tolist():
                self.between(name, value, low, high)

    def rows_named_once(self, name: str, rows: Tensor) -> None:
        """Refuse the lowest row number that stands twice; a negative one names no row. For where values are checked."""
        values, counts = rows[rows >= 0].unique(return_counts=True)
        for value in values[counts > 1][:1].tolist():
            self.refuse(name, f"value {value} twice", "each row at most once")
