"""`linear`, for weights in 16 bits or packed."""

from __future__ import annotations

from torch import Tensor

from ex_kernels._checks import Call
from ex_kernels._registry import define
from ex_kernels.gemm import check_linear_bias, check_linear_input, check_matrix
from ex_kernels.quant.checks import check_activations
from ex_kernels.quant.ops import LINEAR_QUANTIZED
from ex_kernels.quant.weight import QuantizedWeight
from ex_kernels.torch_tier import gemm as torch_tier


def _check_linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, weights_ready: bool) -> Tensor:
    k = check_linear_input(call, x)
    call.dtype("weight", weight, x.dtype)
    n, _ = check_matrix(call, "weight", weight, "N", k)
    return check_linear_bias(call, x, n, bias)


LINEAR = define(
    "linear(Tensor x, Tensor weight, Tensor? bias=None, *, bool weights_ready=False) -> Tensor",
    _check_linear,
    torch_tier.linear,
)


def linear(
    x: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None = None, *, weights_ready: bool = False
) -> Tensor:
    """`x [..., K] @ weight.T + bias`, like `F.linear`, with fp32 sums. Returns `[..., N]`.

    `weight` is `[N, K]`, a tensor or packed, and `bias` is `[N]`. All have one dtype. `weights_ready` promises that the
    kernel just ahead in the stream does not write `weight`, whose loads may then begin before that kernel ends.
    """
    if not isinstance(weight, QuantizedWeight):
        return LINEAR(x, weight, bias, weights_ready=weights_ready)
    if isinstance(x, Tensor):
        check_activations(LINEAR.call, "weight", weight, x)
    return LINEAR_QUANTIZED(x, *weight.operands, bias, weights_ready=weights_ready)
