"""The steps of the expert layer that move or mix rows."""

from __future__ import annotations

from torch import Tensor

from ex_kernels.portable import serves
from ex_kernels.portable.library import GATINGS, PortableCall


def _dense_rows(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _gate(call: PortableCall, x: Tensor, activation: str) -> Tensor:
    if x.numel() > 0:
        call.launch("gate_halves", _dense_rows(call.outputs), _dense_rows(x), GATINGS[activation])
    return call.outputs


@serves("silu_and_mul", "activation")
def silu_and_mul(call: PortableCall, x: Tensor) -> Tensor:
    return _gate(call, x, "silu")


@serves("gelu_and_mul", "activation")
def gelu_and_mul(call: PortableCall, x: Tensor, approximate: str) -> Tensor:
    return _gate(call, x, "gelu_tanh" if approximate == "tanh" else "gelu")


@serves("moe_expand_input", "routing")
def moe_expand_input(call: PortableCall, x: Tensor, src_dst: Tensor, dst_src: Tensor, topk: int) -> Tensor:
    call.values_between("dst_src", dst_src, -1, len(dst_src) - 1)
    if x.numel() > 0:
        call.launch("expand_slots", call.outputs, _dense_rows(x), dst_src, topk)
    return call.outputs


@serves("moe_combine_result", "routing")
def moe_combine_result(call: PortableCall, y: Tensor, weights: Tensor, src_dst: Tensor | None) -> Tensor:
    if src_dst is not None:
        call.values_between("src_dst", src_dst, -1, len(y) - 1)
    if y.numel() > 0:
        call.launch("combine_slots", call.outputs, _dense_rows(y), weights.shape[1], weights.flatten(), src_dst)
    return call.outputs
