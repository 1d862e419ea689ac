"""The steps around the two GEMMs of an expert layer that is run op by op. `fused_experts` does them all at once."""

from __future__ import annotations

from torch import Tensor

from ex_kernels._checks import ANY_FLOATS, FLOATS, Call
from ex_kernels._registry import define
from ex_kernels.gemm import check_index_list, check_matrix
from ex_kernels.routing import MAX_TOPK, check_slots
from ex_kernels.torch_tier import moe as torch_tier


def _check_expand(call: Call, x: Tensor, src_dst: Tensor, dst_src: Tensor, topk: int) -> Tensor:
    call.dtype("x", x, *FLOATS)
    tokens, width = check_matrix(call, "x", x, "T", "H")
    call.between("topk", topk, 1, MAX_TOPK)
    check_slots(call, "x", tokens * topk)
    check_index_list(call, "src_dst", src_dst, tokens * topk)
    check_index_list(call, "dst_src", dst_src, tokens * topk)
    return x.new_empty(tokens * topk, width)


def _check_activation(call: Call, x: Tensor, approximate: str = "none") -> Tensor:
    call.dtype("x", x, *FLOATS)
    if x.dim() == 0 or x.shape[-1] % 2 != 0:
        call.refuse_shape("x", x, "an even last dimension")
    if approximate not in ("none", "tanh"):
        call.refuse("approximate", f'value "{approximate}"', '"none" or "tanh"')
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2)


def _check_combine(call: Call, y: Tensor, weights: Tensor, src_dst: Tensor | None) -> Tensor:
    call.dtype("weights", weights, *ANY_FLOATS)
    tokens, topk = call.shape("weights", weights, "T", "k")
    call.between("weights", topk, 1, MAX_TOPK, "top-k")
    call.dtype("y", y, *FLOATS)
    _, width = check_matrix(call, "y", y, tokens * topk, "H")
    if src_dst is not None:
        check_index_list(call, "src_dst", src_dst, tokens * topk)
    return y.new_empty(tokens, width)


_EXPAND = define(
    "moe_expand_input(Tensor x, Tensor src_dst, Tensor dst_src, int topk) -> Tensor",
    _check_expand,
    torch_tier.moe_expand_input,
)
_SILU = define("silu_and_mul(Tensor x) -> Tensor", _check_activation, torch_tier.silu_and_mul)
_GELU = define('gelu_and_mul(Tensor x, str approximate="none") -> Tensor', _check_activation, torch_tier.gelu_and_mul)
_COMBINE = define(
    "moe_combine_result(Tensor y, Tensor weights, Tensor? src_dst=None) -> Tensor",
    _check_combine,
    torch_tier.moe_combine_result,
)


def moe_expand_input(x: Tensor, src_dst: Tensor, dst_src: Tensor, topk: int) -> Tensor:
    """Copy `x [T, H]` into sorted order, `[T*topk, H]`, by the two maps of `moe_gen_idx`.

    Row p is `x[dst_src[p] // topk]`, or zero where `dst_src[p]` is -1.
    """
    return _EXPAND(x, src_dst, dst_src, topk)


def silu_and_mul(x: Tensor) -> Tensor:
    """`silu(x[..., :I]) * x[..., I:]` for `x [..., 2I]`, in fp32 and rounded once."""
    return _SILU(x)


def gelu_and_mul(x: Tensor, approximate: str = "none") -> Tensor:
    """`gelu(x[..., :I]) * x[..., I:]` for `x [..., 2I]`. `approximate` is "none" or "tanh", as in PyTorch."""
    return _GELU(x, approximate)


def moe_combine_result(y: Tensor, weights: Tensor, src_dst: Tensor | None = None) -> Tensor:
    """Sum each token's k rows of `y [T*k, H]`, weighted by `weights [T, k]`. Returns `[T, H]`.

    `y` is in slot order; with `src_dst` it is in sorted order. The chain must leave sorted order exactly once: pass
    `dst_src` to the second `group_gemm`, or `src_dst` here. Otherwise the shapes are right and the tokens are mixed up.
    """
    return _COMBINE(y, weights, src_dst)
