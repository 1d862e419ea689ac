"""The fused expert layer on 4-bit weights, each given as the three tensors of an `Int4Weight`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ex_kernels._registry import define
from ex_kernels.quant.ops import check_fused_experts, check_fused_moe_forward
from ex_kernels.torch_tier import quantized as torch_tier


def _on_int4(function: Callable[..., Tensor], start: int, *lacking: Any) -> Callable[..., Tensor]:
    """A step of the op for every format, as a step of the op whose six 4-bit tensors begin at argument `start`."""

    def adapted(*arguments: Any) -> Tensor:
        w13, w2 = arguments[start : start + 3], arguments[start + 3 : start + 6]
        return function(*arguments[:start], "int4", *w13, None, "int4", *w2, None, *arguments[start + 6 :], *lacking)

    return adapted


_DEFAULT_OPTIONS = ("silu", None, None, 1.0, 0.0, 0.0)  # the keyword arguments of fused_experts_quantized
_WEIGHTS = "Tensor w13_codes, Tensor w13_scales, Tensor? w13_zeros, Tensor w2_codes, Tensor w2_scales, Tensor? w2_zeros"
FUSED_EXPERTS_INT4 = define(
    f"fused_experts_int4(Tensor hidden, Tensor topk_weights, Tensor topk_ids, {_WEIGHTS}, *, "
    'str activation="silu", Tensor? w13_bias=None, Tensor? w2_bias=None, float alpha=1.0, float limit=0.0, '
    "float up_offset=0.0) -> Tensor",
    _on_int4(check_fused_experts, 4),
    _on_int4(torch_tier.fused_experts, 4),
)
FUSED_MOE_FORWARD_INT4 = define(
    f"fused_moe_forward_int4(Tensor hidden, Tensor router_logits, {_WEIGHTS}, int topk, bool renormalize=True) "
    "-> Tensor",
    _on_int4(check_fused_moe_forward, 3, *_DEFAULT_OPTIONS),
    _on_int4(torch_tier.fused_moe_forward, 3, *_DEFAULT_OPTIONS),
)


def fused_experts_int4(
    hidden: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13_codes: Tensor,
    w13_scales: Tensor,
    w13_zeros: Tensor | None,
    w2_codes: Tensor,
    w2_scales: Tensor,
    w2_zeros: Tensor | None,
    *,
    activation: str = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    alpha: float = 1.0,
    limit: float = 0.0,
    up_offset: float = 0.0,
) -> Tensor:
    """`fused_experts` on the tensors of two 4-bit weights, `w13 [E, 2I, H]` with gate rows first and `w2 [E, H, I]`.

    Scales and biases have the dtype of `hidden`. The two weights may differ in group size and in having zero points.
    """
    return FUSED_EXPERTS_INT4(
        hidden, topk_weights, topk_ids, w13_codes, w13_scales, w13_zeros, w2_codes, w2_scales, w2_zeros,
        activation=activation, w13_bias=w13_bias, w2_bias=w2_bias, alpha=alpha, limit=limit, up_offset=up_offset,
    )  # fmt: skip


def fused_moe_forward_int4(
    hidden: Tensor,
    router_logits: Tensor,
    w13_codes: Tensor,
    w13_scales: Tensor,
    w13_zeros: Tensor | None,
    w2_codes: Tensor,
    w2_scales: Tensor,
    w2_zeros: Tensor | None,
    topk: int,
    renormalize: bool = True,
) -> Tensor:
    """`topk_softmax` of `router_logits [T, E]` and `fused_experts_int4` in one call."""
    return FUSED_MOE_FORWARD_INT4(
        hidden, router_logits, w13_codes, w13_scales, w13_zeros, w2_codes, w2_scales, w2_zeros, topk, renormalize
    )
