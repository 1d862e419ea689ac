"""Checks of the linear layers behind a norm or a gate."""

from __future__ import annotations

import torch
from torch import Tensor

import ex_kernels
from ex_kernels.quant import FORMATS, QuantizedWeight
from ex_kernels.verify.common import Check, Inputs, exact
from ex_kernels.verify.moe import Pairs

HEADS, HEAD_SIZE, WIDTH, EPS = 11, 32, 352, 1e-5
BATCHES = (1, 5, 40)


def _normalized(x: Tensor, weight: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * exact(weight)


def _weight(inputs: Inputs, format: str | None, rows: int) -> tuple[Tensor | QuantizedWeight, Tensor]:
    weight = inputs.normal(rows, WIDTH, scale=WIDTH**-0.5)
    if format is None:
        return weight, exact(weight)
    packed = ex_kernels.quantize(weight, format)
    return packed, exact(packed.dequantize())


def _residual_norm(inputs: Inputs) -> Pairs:
    x, extra, weight = inputs.normal(9, WIDTH), inputs.normal(9, WIDTH), inputs.normal(WIDTH)
    residual = inputs.normal(9, WIDTH, dtype=torch.float32)
    total = exact(residual) + exact(x) + exact(extra)
    results = ex_kernels.residual_norm(x, residual, weight, EPS, extra=extra)
    yield from zip(results, (_normalized(total, weight), total), strict=True)


def _norm_linear(inputs: Inputs) -> Pairs:
    norm_weight = inputs.normal(WIDTH)
    for format in (None, *FORMATS):
        weights, values = zip(*(_weight(inputs, format, rows) for rows in (160, 32)), strict=True)
        for tokens in BATCHES:
            x, residual = inputs.normal(tokens, WIDTH), inputs.normal(tokens, WIDTH, dtype=torch.float32)
            normed = _normalized(exact(residual) + exact(x), norm_weight)
            _, _, outputs = ex_kernels.norm_linear(x, residual, norm_weight, EPS, weights)
            yield from zip(outputs, (normed @ matrix.T for matrix in values), strict=True)


def _gated_linear(inputs: Inputs) -> Pairs:
    norm_weight = inputs.normal(HEAD_SIZE)
    for format in (None, *FORMATS):
        weight, values = _weight(inputs, format, 160)
        for tokens in BATCHES:
            x, gate = (inputs.normal(tokens, HEADS, HEAD_SIZE) for _ in range(2))
            inner = _normalized(exact(x), norm_weight) * exact(gate) * exact(gate).sigmoid()
            yield (
                ex_kernels.gated_linear(x, gate, weight, norm_weight=norm_weight, eps=EPS),
                inner.flatten(1) @ values.T,
            )


CHECKS: dict[str, Check] = {
    "residual_norm": _residual_norm,
    "fused_norm_linear": _norm_linear,
    "fused_gated_linear": _gated_linear,
}
