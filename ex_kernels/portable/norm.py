"""The RMS norms."""

from __future__ import annotations

from torch import Tensor

from ex_kernels.portable import serves
from ex_kernels.portable.library import PortableCall


def _two_levels(tensors: list[Tensor]) -> tuple[int, int] | None:
    """The sizes of two axes that can stand for the leading axes of all `tensors`, if there are such."""
    sizes: list[int] = []
    previous = None
    for axis in reversed(range(tensors[0].dim() - 1)):
        if (size := tensors[0].shape[axis]) == 1:
            continue
        if previous is not None and all(t.stride(axis) == t.stride(previous) * t.shape[previous] for t in tensors):
            sizes[-1] *= size
        else:
            sizes.append(size)
        previous = axis
    inner, outer, *_ = *sizes, 1, 1
    return (outer, inner) if len(sizes) <= 2 else None


def _normalize(
    call: PortableCall, out: Tensor, x: Tensor, residual: Tensor | None, gate: Tensor | None, weight: Tensor, eps: float
) -> None:
    if x.numel() == 0:
        return
    given = (out, x, residual, gate)
    if levels := _two_levels([t for t in given if t is not None]):
        call.launch("rms_norm", *(t if t is None else t.view(*levels, x.shape[-1]) for t in given), weight, eps)
        return
    dense_out, dense_residual = out.contiguous(), None if residual is None else residual.contiguous()
    _normalize(
        call, dense_out, x.contiguous(), dense_residual, gate if gate is None else gate.contiguous(), weight, eps
    )
    out.copy_(dense_out)
    if residual is not None and dense_residual is not None:
        residual.copy_(dense_residual)


@serves("rms_norm", "norm")
def rms_norm(call: PortableCall, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    _normalize(call, out, x, None, None, weight, eps)


@serves("gated_rms_norm", "norm")
def gated_rms_norm(call: PortableCall, out: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
    _normalize(call, out, x, None, gate, weight, eps)


@serves("fused_add_rms_norm", "norm")
def fused_add_rms_norm(call: PortableCall, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    _normalize(call, x, x, residual, None, weight, eps)
