"""The checks of a packed weight's tensors, which the classes and the ops share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ex_kernels._checks import Call, dtype_name
from ex_kernels.quant.layout import codes_per_word, group_size_of

if TYPE_CHECKING:
    from ex_kernels.quant.weight import QuantizedWeight


def has_values(tensor: Tensor) -> bool:
    """False for meta tensors, and for fake ones, which only pose as being on another device."""
    return not tensor.is_meta and not isinstance(tensor, torch._subclasses.FakeTensor)


def check_format(
    call: Call, name: str, format: str, formats: Mapping[str, type[QuantizedWeight]]
) -> type[QuantizedWeight]:
    if not isinstance(format, str) or format not in formats:
        *others, last = (f'"{known}"' for known in sorted(formats))
        call.refuse(name, f'value "{format}"', f"{', '.join(others)} or {last}")
    return formats[format]


def check_tensors(
    call: Call,
    prefix: str,
    kind: type[QuantizedWeight],
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    global_scales: Tensor | None,
    dtype: torch.dtype,
) -> None:
    """Check the other tensors against codes that are known to be int32 `[E, N, K * bits / 32]`."""
    experts, rows, words = codes.shape
    k = words * codes_per_word(kind.bits)
    call.dtype(f"{prefix}scales", scales, kind.scale_dtype or dtype)
    groups = call.shape(f"{prefix}scales", scales, *kind.scales_shape(experts, rows, k))[1]
    if group_size_of(k, groups) is None:
        call.refuse(f"{prefix}scales", f"{groups} groups for K = {k}", "groups of 32, 64 or 128")
    if zeros is not None:
        if not kind.takes_zeros:
            call.refuse(f"{prefix}zeros", "a tensor", f"None in format {kind.format}")
        call.dtype(f"{prefix}zeros", zeros, torch.uint8)
        call.shape(f"{prefix}zeros", zeros, *scales.shape)
    if global_scales is None:
        if kind.takes_global_scales:
            call.refuse(f"{prefix}global_scales", "value None", f"a tensor in format {kind.format}")
        return
    if not kind.takes_global_scales:
        call.refuse(f"{prefix}global_scales", "a tensor", f"None in format {kind.format}")
    call.dtype(f"{prefix}global_scales", global_scales, torch.float32)
    _, entries = call.shape(f"{prefix}global_scales", global_scales, experts, "M")
    if entries == 0 or rows % entries != 0:
        call.refuse_shape(f"{prefix}global_scales", global_scales, f"an M that divides N = {rows}")


def check_activations(call: Call, name: str, weight: QuantizedWeight, x: Tensor) -> None:
    """For the functions that take a whole weight: its operands need not tell its dtype."""
    if weight.dtype != x.dtype:
        call.refuse(name, f"dtype {dtype_name(weight.dtype)}", dtype_name(x.dtype))


def check_finite(call: Call, name: str, scales: Tensor) -> None:
    if not scales.isfinite().all():
        call.refuse(name, "NaN or infinity", "finite values")
