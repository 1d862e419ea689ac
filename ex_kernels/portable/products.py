"""Dense and grouped products: the GEMV for a few rows, and torch's BLAS for more."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ex_kernels.portable import blas, serves
from ex_kernels.portable.layouts import whole_chunks
from ex_kernels.portable.library import PortableCall
from ex_kernels.portable.weights import Weight
from ex_kernels.torch_tier.gemm import check_groups, expert_rows

LIMITS = f"float32, and more than {blas.FEW_ROWS} rows a weight"


def multiply(call: PortableCall, out: Tensor, x: Tensor, name: str, weight: Weight, bias: Tensor | None) -> Tensor:
    """Writes and returns `out [M, N] = x [M, K] @ weight[0].T + bias`. The rows of `out` are dense."""
    bias = None if bias is None else bias[None]
    if len(x) > blas.FEW_ROWS:
        return blas.multiply(call, out, x, weight.for_blas(call, name), 0, bias)
    call.launch("linear", out, whole_chunks(x), *weight.for_kernels(call, name).arguments, bias)
    return out


def _linear(call: PortableCall, x: Tensor, name: str, weight: Weight, bias: Tensor | None) -> Any:
    if x.dtype == torch.float32:
        return NotImplemented
    out, rows = call.outputs, math.prod(x.shape[:-1])
    multiply(call, out.view(rows, out.shape[-1]), x.reshape(rows, x.shape[-1]), name, weight, bias)
    return out


@serves("linear", "linear", LIMITS)
def linear(call: PortableCall, x: Tensor, weight: Tensor, bias: Tensor | None, weights_ready: bool) -> Any:
    return _linear(call, x, "weight", Weight(x.dtype, None, weight[None]), bias)


@serves("linear_quantized", "linear", LIMITS)
def linear_quantized(call: PortableCall, x: Tensor, *rest: Any) -> Any:
    return _linear(call, x, "", Weight(x.dtype, *rest[:5]), rest[5])


@serves("hgemm", "linear", "hgemm with a row-major b")
def hgemm(call: PortableCall, a: Tensor, b: Tensor) -> Any:
    weight = Weight(a.dtype, None, b.T[None])
    if a.dtype != torch.float32 and b.stride(1) == 1 and b.stride(0) != 1:  # the GEMV reads along K
        return blas.multiply(call, call.outputs, a, weight, 0, None)
    return _linear(call, a, "b", weight, None)


def _group_gemm(
    call: PortableCall, x: Tensor, name: str, weight: Weight, counts: Tensor, dst_src: Tensor | None
) -> Any:
    if x.dtype == torch.float32:
        return NotImplemented
    rows = len(x)
    check_groups(call, rows, counts, dst_src)
    out = call.outputs.zero_()
    if not blas.takes_groups(call, rows, len(counts)):
        call.launch("group_gemm", out, whole_chunks(x), *weight.for_kernels(call, name).arguments, counts, dst_src)
        return out
    weight = weight.for_blas(call, name)
    for expert, owned in expert_rows(call, "counts", counts.long().clamp(max=rows)):
        if dst_src is None:
            blas.multiply(call, out[owned], x[owned], weight, expert, None)
        else:
            targets = dst_src[owned].long()
            kept = (targets >= 0) & (targets < rows)
            inputs = x[owned][kept]
            products = out.new_empty(len(inputs), out.shape[1])
            out[targets[kept]] = blas.multiply(call, products, inputs, weight, expert, None)
    return out


@serves("group_gemm", "experts", LIMITS)
@serves("moe_expert_gemm", "experts", LIMITS)
@serves("moe_expert_gemm_tcu", "experts", LIMITS)
def group_gemm(
    call: PortableCall,
    x: Tensor,
    weights: Tensor,
    counts: Tensor,
    output_n: int | None = None,
    dst_src: Tensor | None = None,
) -> Any:
    return _group_gemm(call, x, "weights", Weight(x.dtype, None, weights), counts, dst_src)


@serves("group_gemm_quantized", "experts", LIMITS)
def group_gemm_quantized(call: PortableCall, x: Tensor, *rest: Any) -> Any:
    return _group_gemm(call, x, "", Weight(x.dtype, *rest[:5]), *rest[5:])
