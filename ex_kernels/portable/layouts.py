"""The layouts that kernels need, and copies into them."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ex_kernels._checks import Call, bracketed

_ROWS_REMEDY = "Rows that are dense, 16-byte aligned and a multiple of 8 long need no copy."
_warned: set[tuple[str, str]] = set()


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether every row along the last axis is dense and starts on a 16-byte boundary."""
    if tensor.numel() == 0:
        return True
    *outer, (width, step) = zip(tensor.shape, tensor.stride(), strict=True)
    unit = 16 // tensor.element_size()
    rows_aligned = all(size == 1 or stride % unit == 0 for size, stride in outer)
    return rows_aligned and (width == 1 or step == 1) and tensor.data_ptr() % 16 == 0


def dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def padded_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy whose rows are padded with zeros to a multiple of 8."""
    *outer, width = tensor.shape
    if width % 8 == 0:
        return dense_copy(tensor)
    padded = tensor.new_zeros((*outer, width + -width % 8))
    padded[..., :width] = tensor
    return padded


def whole_chunks(tensor: Tensor) -> Tensor:
    """The tensor if its rows are aligned and a multiple of 8 long, or else its padded copy."""
    return tensor if tensor.shape[-1] % 8 == 0 and has_aligned_rows(tensor) else padded_copy(tensor)


@contextmanager
def written_through(tensor: Tensor, stand_in: Tensor) -> Iterator[Tensor]:
    """Gives `stand_in` for a kernel to write. If that is a copy, padded or not, it is then copied to `tensor`."""
    yield stand_in
    if stand_in is not tensor:
        tensor.copy_(stand_in[..., : tensor.shape[-1]])


def warn_of_copy(call: Call, name: str, tensor: Tensor, remedy: str = _ROWS_REMEDY) -> None:
    """Warn, once for each argument of an op, that a large tensor has a layout which costs a copy."""
    if (call.op, name) not in _warned:
        _warned.add((call.op, name))
        warnings.warn(
            f"{call.op}: {name} is copied on every call, which is slow: it has shape {bracketed(tensor.shape)} "
            f"and strides {bracketed(tensor.stride())}. {remedy}",
            UserWarning,
            stacklevel=2,
        )
