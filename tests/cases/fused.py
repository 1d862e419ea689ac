"""Valid and refused calls of the linear layers behind a norm or a gate."""

import torch

from cases.moe import FLOAT, _shaped
from support.case import BadCall, Case
from support.quant import Scheme, random_weight

H, HEADS, D = 96, 3, 32


def _packed(make, scheme, n, prefix=""):
    _, *tensors = random_weight(make, scheme, 1, n, H).operands
    names = (prefix + part for part in ("weight", "scales", "zeros", "global_scales"))
    return dict(zip(names, tensors, strict=True))


def _stream(make, rows, width):
    residual = make.normal(rows, width, dtype=torch.float32)
    return {"x": make.normal(rows, width), "residual": residual, "extra": make.normal(rows, width), "eps": 1e-5}


def _norm(make, rows):
    return _stream(make, rows, 76) | {"weight": make.normal(76), "scale": 0.5, "weight_offset": 1.0}


def _plain_norm_linear(make, rows):
    weights = {f"w{i}_weight": make.normal(n, H, scale=0.1) for i, n in enumerate((50, 16, 24))}
    return (
        _stream(make, rows, H) | weights | {"norm_weight": make.normal(H), "format": None, "w0_bias": make.normal(50)}
    )


def _packed_norm_linear(make, rows):
    weights = _packed(make, Scheme("int4", 32, True), 48, "w0_") | _packed(make, Scheme("int4", 64), 16, "w1_")
    return _stream(make, rows, H) | weights | {"norm_weight": make.normal(H), "format": "int4"}


def _gated(make, rows):
    heads = {"x": make.normal(rows, HEADS, D), "gate": make.normal(rows, HEADS, D), "row_gate": make.normal(rows)}
    weights = {"format": None, "weight": make.normal(50, H, scale=0.1), "bias": make.normal(50, scale=0.1)}
    return heads | weights | {"norm_weight": make.normal(D), "eps": 1e-6}


def _packed_gated(make, rows):
    rest = {"format": "nvfp4", "activation": "sigmoid", **_packed(make, Scheme("nvfp4"), 48)}
    return {"x": make.normal(rows, H), "gate": make.normal(rows, H), **rest}


NORM = Case("residual_norm", _norm)
PLAIN = Case("fused_norm_linear", _plain_norm_linear, size=3, matrix=True)
PACKED = Case("fused_norm_linear", _packed_norm_linear, "int4", matrix=True)
GATED = Case("fused_gated_linear", _gated, size=3, matrix=True)
PACKED_GATED = Case("fused_gated_linear", _packed_gated, "nvfp4", matrix=True)
CASES = [NORM, PLAIN, PACKED, GATED, PACKED_GATED]

BAD_CALLS = [
    BadCall(NORM, {"x": torch.Tensor.double}, f"x has dtype float64, but needs {FLOAT}"),
    BadCall(NORM, {"x": lambda t: t[0]}, "x has shape [76], but needs shape [T, H]"),
    BadCall(NORM, {"residual": torch.Tensor.half}, "residual has dtype float16, but needs float32"),
    BadCall(NORM, {"residual": _shaped(12, 76)}, "residual has shape [12, 76], but needs shape [13, 76]"),
    BadCall(NORM, {"extra": torch.Tensor.float}, "extra has dtype float32, but needs float16"),
    BadCall(NORM, {"extra": _shaped(13, 72)}, "extra has shape [13, 72], but needs shape [13, 76]"),
    BadCall(NORM, {"weight": _shaped(72)}, "weight has shape [72], but needs shape [76]"),
    BadCall(NORM, {"eps": -1.0}, "eps has value -1, but needs a finite value, 0 or more"),
    BadCall(PLAIN, {"norm_weight": torch.Tensor.double}, f"norm_weight has dtype float64, but needs {FLOAT}"),
    BadCall(PLAIN, {"w1_weight": torch.Tensor.float}, "w1_weight has dtype float32, but needs float16"),
    BadCall(PLAIN, {"w2_weight": lambda t: t.T}, "w2_weight has shape [96, 24], but needs shape [N, 96]"),
    BadCall(PLAIN, {"w0_bias": _shaped(48)}, "w0_bias has shape [48], but needs shape [50]"),
    BadCall(PLAIN, {"format": "int4"}, "w0_weight has dtype float16, but needs int32"),
    BadCall(
        PACKED,
        {"format": None, "w0_weight": lambda t: t.new_zeros(48, H, dtype=torch.float16)},
        "w0_scales has a tensor, but needs None without a format",
    ),
    BadCall(
        PACKED, {"format": "plain"}, 'format has value "plain", but needs "fp8", "int4", "int8", "mxfp4" or "nvfp4"'
    ),
    BadCall(PACKED, {"w1_scales": None}, "w1_scales has value None, but needs a tensor"),
    BadCall(PACKED, {"w1_weight": _shaped(1, 16, 8)}, "w1_weight has shape [1, 16, 8], but needs shape [1, N, 12]"),
    BadCall(
        PACKED,
        {"w1_weight": None},
        "w1_weight has value None, but needs a tensor, since its scales or its bias are given",
    ),
    BadCall(GATED, {"x": lambda t: t[None]}, "x has shape [1, 3, 3, 32], but needs shape [T, K] or [T, heads, D]"),
    BadCall(GATED, {"gate": torch.Tensor.float}, "gate has dtype float32, but needs float16"),
    BadCall(GATED, {"gate": _shaped(3, 96)}, "gate has shape [3, 96], but needs shape [3, 3, 32]"),
    BadCall(GATED, {"weight": _shaped(50, 32)}, "weight has shape [50, 32], but needs shape [N, 96]"),
    BadCall(
        GATED,
        {"activation": "relu"},
        'activation has value "relu", but needs "silu", "gelu", "gelu_tanh" or "sigmoid"',
    ),
    BadCall(GATED, {"row_gate": _shaped(3, 1)}, "row_gate has shape [3, 1], but needs shape [3]"),
    BadCall(GATED, {"norm_weight": _shaped(96)}, "norm_weight has shape [96], but needs shape [32]"),
    BadCall(
        GATED,
        {"x": _shaped(3, 8, 12), "gate": _shaped(3, 8, 12), "norm_weight": _shaped(12)},
        "x has shape [3, 8, 12], but needs a last size that is a multiple of 8 up to 512, for its norm",
    ),
    BadCall(
        PACKED_GATED,
        {"x": _shaped(13, 104), "gate": _shaped(13, 104)},
        "x has shape [13, 104], but needs K to be a multiple of 32",
    ),
    BadCall(PACKED_GATED, {"global_scales": None}, "global_scales has value None, but needs a tensor in format nvfp4"),
]
