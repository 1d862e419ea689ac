"""Rounds weights to a format, a bounded piece at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, Call
from ex_kernels.quant import layout
from ex_kernels.quant.checks import check_format, has_values
from ex_kernels.quant.weight import FORMATS, QuantizedWeight


def check_group_size(call: Call, kind: type[QuantizedWeight], group_size: object) -> None:
    if not isinstance(group_size, int) or group_size not in kind.group_sizes:
        *others, last = map(str, kind.group_sizes)
        needs = f"{', '.join(others)} or {last}" if others else f"{last} or None in format {kind.format}"
        call.refuse("group_size", f"value {group_size!r}", needs)


def _finite_peaks(call: Call, weight: Tensor) -> Tensor:
    """Each expert's largest magnitude, in float32."""
    if weight.numel() == 0:
        return weight.new_zeros(len(weight), dtype=torch.float32)
    peaks = torch.maximum(weight.amax((1, 2)), -weight.amin((1, 2))).float()
    if has_values(peaks) and not all(finite := peaks.isfinite().tolist()):
        place = f" in expert {finite.index(False)}" if len(finite) > 1 else ""
        call.refuse("weight", f"NaN or infinity{place}", "finite values")
    return peaks


def round_experts(
    call: Call, weight: Tensor, kind: type[QuantizedWeight], group_size: int, symmetric: bool
) -> QuantizedWeight:
    """`quantize` for `[E, N, K]`, once the arguments are checked."""
    weight = weight.detach()
    experts, rows, k = weight.shape
    global_scales = kind.choose_global_scales(_finite_peaks(call, weight))
    shape = [layout.count_groups(k, group_size) if isinstance(n, str) else n for n in kind.scales_shape(*weight.shape)]
    codes = weight.new_empty(experts, rows, k // layout.codes_per_word(kind.bits), dtype=torch.int32)
    scales = weight.new_empty(shape, dtype=kind.scale_dtype)
    zeros = None if symmetric else weight.new_empty(shape, dtype=torch.uint8)
    for some, row_range in layout.pieces(experts, rows, k, weight.device):
        groups = layout.in_groups(weight[some, row_range].contiguous(), group_size)
        new_codes, new_scales, new_zeros = kind.encode(
            groups, symmetric, None if global_scales is None else global_scales[some]
        )
        codes[some, row_range] = layout.pack(new_codes.flatten(2)[..., :k], kind.bits)
        scales[some, :, row_range] = new_scales.transpose(1, 2)
        if zeros is not None and new_zeros is not None:
            zeros[some, :, row_range] = new_zeros.transpose(1, 2)
    return kind(codes, scales, zeros, global_scales, weight.dtype)


def quantize(weight: Tensor, format: str, group_size: int | None = None, *, symmetric: bool = True) -> QuantizedWeight:
    """Round `weight`, `[E, N, K]` or `[N, K]`, to the nearest values of a format, on its device.

    Args:
        weight: finite values in the dtype that the activations will have. K is a multiple of 32. Any strides.
        format: "int4", "int8", "fp8", "mxfp4" or "nvfp4".
        group_size: 32, 64 or 128 (the default) values along K share a scale; the last group may be short. It is
            always 32 in mxfp4, and 16 in nvfp4.
        symmetric: False gives each group of an integer format a zero point too, which suits weights that are not
            centred on 0.
    """
    call = Call("quantize")
    kind = check_format(call, "format", format, FORMATS)
    call.tensors(weight=weight)
    call.dtype("weight", weight, *FLOATS)
    if weight.dim() not in (2, 3):
        call.refuse_shape("weight", weight, "shape [E, N, K] or [N, K]")
    if weight.shape[-1] % layout.K_MULTIPLE != 0:
        call.refuse_shape("weight", weight, "K to be a multiple of 32")
    group_size = kind.group_sizes[-1] if group_size is None else group_size
    check_group_size(call, kind, group_size)
    if not symmetric and not kind.takes_zeros:
        call.refuse("symmetric", "value False", f"True in format {format}, which has no zero points")
    if weight.dim() == 2:
        return round_experts(call, weight[None], kind, group_size, symmetric).as_matrix()
    return round_experts(call, weight, kind, group_size, symmetric)
