"""Dense and grouped matrix products, with fp32 sums."""

from __future__ import annotations

import math

from torch import Tensor

from ex_kernels._checks import FLOATS, INDICES, Call
from ex_kernels._registry import define
from ex_kernels.routing import check_expert_count
from ex_kernels.torch_tier import gemm as torch_tier


def check_matrix(call: Call, name: str, tensor: Tensor, *sizes: int | str) -> tuple[int, ...]:
    """`Call.shape`, with the limit on each dimension of a matrix."""
    *_, rows, columns = call.shape(name, tensor, *sizes)
    call.limit(name, rows, "rows")
    call.limit(name, columns, "columns")
    return tuple(tensor.shape)


def check_index_list(call: Call, name: str, tensor: Tensor, length: int) -> None:
    call.dtype(name, tensor, *INDICES)
    call.shape(name, tensor, length)


def check_linear_input(call: Call, x: Tensor) -> int:
    """Check `x [..., K]`, and return K."""
    call.dtype("x", x, *FLOATS)
    if x.dim() == 0:
        call.refuse_shape("x", x, "shape [..., K]")
    call.limit("x", math.prod(x.shape[:-1]), "rows")
    call.limit("x", x.shape[-1], "columns")
    return x.shape[-1]


def check_linear_bias(call: Call, x: Tensor, n: int, bias: Tensor | None) -> Tensor:
    """Check `bias [N]`, and return the empty output."""
    if bias is not None:
        call.dtype("bias", bias, x.dtype)
        call.shape("bias", bias, n)
    return x.new_empty(*x.shape[:-1], n)


def _check_hgemm(call: Call, a: Tensor, b: Tensor) -> Tensor:
    call.dtype("a", a, *FLOATS)
    rows, k = check_matrix(call, "a", a, "M", "K")
    call.dtype("b", b, a.dtype)
    _, columns = check_matrix(call, "b", b, k, "N")
    return a.new_empty(rows, columns)


def _check_group_gemm(
    call: Call, x: Tensor, weights: Tensor, counts: Tensor, output_n: int | None = None, dst_src: Tensor | None = None
) -> Tensor:
    call.dtype("x", x, *FLOATS)
    rows, k = check_matrix(call, "x", x, "rows", "K")
    call.dtype("weights", weights, x.dtype)
    experts, columns, _ = check_matrix(call, "weights", weights, "E", "N", k)
    check_expert_count(call, "weights", experts)
    check_index_list(call, "counts", counts, experts)
    if output_n is not None and output_n != columns:
        call.refuse("output_n", f"value {output_n}", f"{columns}, the N of weights")
    if dst_src is not None:
        check_index_list(call, "dst_src", dst_src, rows)
    return x.new_empty(rows, columns)


_HGEMM = define("hgemm(Tensor a, Tensor b) -> Tensor", _check_hgemm, torch_tier.hgemm)
_GROUP_GEMM = define(
    "group_gemm(Tensor x, Tensor weights, Tensor counts, int output_n, Tensor? dst_src=None) -> Tensor",
    _check_group_gemm,
    torch_tier.group_gemm,
)
_EXPERT_GEMM, _EXPERT_GEMM_TCU = (
    define(f"{name}(Tensor x, Tensor weights, Tensor counts) -> Tensor", _check_group_gemm, torch_tier.group_gemm)
    for name in ("moe_expert_gemm", "moe_expert_gemm_tcu")
)


def hgemm(a: Tensor, b: Tensor) -> Tensor:
    """`a [M, K] @ b [K, N]`. Both a row-major `b` and `weight.T` run without a copy."""
    return _HGEMM(a, b)


def group_gemm(x: Tensor, weights: Tensor, counts: Tensor, output_n: int, dst_src: Tensor | None = None) -> Tensor:
    """Expert e multiplies the next `counts[e]` rows of `x [rows, K]` by `weights[e].T`. Returns `[rows, N]`.

    `weights` is `[E, N, K]`, and `output_n` must equal N. With `dst_src [rows]` from `moe_gen_idx`, row p is stored at
    row `dst_src[p]`, which leaves sorted order. Rows that no expert owns are zero.
    """
    return _GROUP_GEMM(x, weights, counts, output_n, dst_src)


def moe_expert_gemm(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """`group_gemm` without its last two arguments."""
    return _EXPERT_GEMM(x, weights, counts)


def moe_expert_gemm_tcu(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Another name for `moe_expert_gemm`: both run on tensor cores."""
    return _EXPERT_GEMM_TCU(x, weights, counts)
