"""Valid and refused calls of `linear` and of the ops on packed weights."""

import torch

from cases.moe import FLOAT, LIMIT, NOT_INDEX, _first, _shaped
from support.case import BadCall, Case
from support.quant import Scheme, as_arguments, random_experts, random_weight

E, TOPK, H, INNER, N = 6, 3, 192, 96, 50
INT4, INT8, FP8 = Scheme("int4", 64, True), Scheme("int8", 128, True), Scheme("fp8", 128)
MXFP4, NVFP4 = Scheme("mxfp4"), Scheme("nvfp4")


def _linear(make, rows):
    return {"x": make.normal(rows, 72), "weight": make.normal(N, 72, scale=0.1), "bias": make.normal(N)}


def _batched_linear(make, rows):
    return {"x": make.normal(2, rows, 72), "weight": make.normal(48, 72, scale=0.1)}


def _packed_linear(scheme, size):
    def arguments(make, rows):
        weight = random_weight(make, scheme, 1, N, H, global_entries=2)
        return {"x": make.normal(rows, H), **as_arguments(weight), "bias": make.normal(N)}

    return Case("linear_quantized", arguments, scheme.format, size, matrix=True)


def _grouped(make, rows):
    counts = make.integers(0, rows + 1, E).sort().values.diff(prepend=make.ints([0]))
    weights = as_arguments(random_weight(make, NVFP4, E, 48, H))
    return {"x": make.normal(rows, H), **weights, "counts": counts, "dst_src": make.permutation(rows)}


def _layer(make, tokens, schemes):
    w13, w2 = random_experts(make, schemes, E, H, INNER)
    return {"hidden": make.normal(tokens, H), **as_arguments(w13, "w13_"), **as_arguments(w2, "w2_")}


def _fused_experts(make, tokens):
    return _layer(make, tokens, (NVFP4, INT8)) | {
        "topk_weights": make.normal(tokens, TOPK, dtype=torch.float32),
        "topk_ids": make.integers(-1, E + 1, tokens, TOPK),
        "w13_bias": make.normal(E, 2 * INNER),
        "w2_bias": make.normal(E, H),
    }


def _forward(make, tokens):
    return _layer(make, tokens, (FP8, MXFP4)) | {"router_logits": make.normal(tokens, E), "topk": TOPK}


LINEAR = Case("linear", _linear, matrix=True)
LINEAR_INT4, LINEAR_FP8, LINEAR_NVFP4 = _packed_linear(INT4, 13), _packed_linear(FP8, 70), _packed_linear(NVFP4, 3)
GROUPED = Case("group_gemm_quantized", _grouped, matrix=True)
FUSED = Case("fused_experts_quantized", _fused_experts, matrix=True)
FORWARD = Case("fused_moe_forward_quantized", _forward, size=5, matrix=True)

CASES = [
    LINEAR,
    Case("linear", _batched_linear, "batched", size=3, matrix=True),
    LINEAR_INT4,
    LINEAR_FP8,
    LINEAR_NVFP4,
    GROUPED,
    FUSED,
    FORWARD,
]

KNOWN = 'but needs "fp8", "int4", "int8", "mxfp4" or "nvfp4"'
GROUPS = "but needs groups of 32, 64 or 128"


BAD_CALLS = [
    BadCall(LINEAR, {"x": torch.Tensor.double}, f"x has dtype float64, but needs {FLOAT}"),
    BadCall(LINEAR, {"x": lambda t: t[0, 0]}, "x has shape [], but needs shape [..., K]"),
    BadCall(LINEAR, {"x": _shaped(2**16, 2**15, 72)}, f"x has {2**31} rows, but needs at most {LIMIT}"),
    BadCall(LINEAR, {"weight": torch.Tensor.float}, "weight has dtype float32, but needs float16"),
    BadCall(LINEAR, {"weight": lambda t: t.T}, "weight has shape [72, 50], but needs shape [N, 72]"),
    BadCall(LINEAR, {"bias": torch.Tensor.float}, "bias has dtype float32, but needs float16"),
    BadCall(LINEAR, {"bias": lambda t: t[None]}, "bias has shape [1, 50], but needs shape [50]"),
    BadCall(LINEAR_INT4, {"x": _shaped(13, 200)}, "x has shape [13, 200], but needs K to be a multiple of 32"),
    BadCall(LINEAR_INT4, {"format": "int3"}, f'format has value "int3", {KNOWN}'),
    BadCall(LINEAR_INT4, {"format": "int8"}, "codes has shape [1, 50, 24], but needs shape [1, N, 48]"),
    BadCall(LINEAR_INT4, {"codes": torch.Tensor.long}, "codes has dtype int64, but needs int32"),
    BadCall(LINEAR_INT4, {"codes": _shaped(2, 50, 24)}, "codes has shape [2, 50, 24], but needs shape [1, N, 24]"),
    BadCall(LINEAR_INT4, {"scales": torch.Tensor.float}, "scales has dtype float32, but needs float16"),
    BadCall(LINEAR_INT4, {"scales": lambda t: t.mT}, "scales has shape [1, 50, 3], but needs shape [1, K/g, 50]"),
    BadCall(LINEAR_INT4, {"zeros": torch.Tensor.int}, "zeros has dtype int32, but needs uint8"),
    BadCall(LINEAR_INT4, {"zeros": _shaped(1, 2, 50)}, "zeros has shape [1, 2, 50], but needs shape [1, 3, 50]"),
    BadCall(LINEAR_INT4, {"bias": _shaped(48)}, "bias has shape [48], but needs shape [50]"),
    BadCall(LINEAR_FP8, {"scales": torch.Tensor.half}, "scales has dtype float16, but needs float32"),
    BadCall(LINEAR_FP8, {"scales": _shaped(1, 4, 50)}, f"scales has 4 groups for K = 192, {GROUPS}"),
    BadCall(
        LINEAR_INT4,
        {"format": "mxfp4", "scales": lambda t: t.new_zeros(1, 6, 50, dtype=torch.uint8)},
        "zeros has a tensor, but needs None in format mxfp4",
    ),
    BadCall(
        LINEAR_NVFP4,
        {"format": "mxfp4", "scales": lambda t: t[..., 0]},
        "global_scales has a tensor, but needs None in format mxfp4",
    ),
    BadCall(LINEAR_NVFP4, {"scales": _shaped(1, 6, 50)}, "scales has shape [1, 6, 50], but needs shape [1, 6, 50, 2]"),
    BadCall(LINEAR_NVFP4, {"global_scales": None}, "global_scales has value None, but needs a tensor in format nvfp4"),
    BadCall(LINEAR_NVFP4, {"global_scales": torch.Tensor.half}, "global_scales has dtype float16, but needs float32"),
    BadCall(LINEAR_NVFP4, {"global_scales": _shaped(2)}, "global_scales has shape [2], but needs shape [1, M]"),
    BadCall(
        LINEAR_NVFP4,
        {"global_scales": _shaped(1, 3)},
        "global_scales has shape [1, 3], but needs an M that divides N = 50",
    ),
    BadCall(
        LINEAR_NVFP4,
        {"global_scales": _shaped(1, 0)},
        "global_scales has shape [1, 0], but needs an M that divides N = 50",
    ),
    BadCall(GROUPED, {"x": _shaped(192)}, "x has shape [192], but needs shape [rows, K]"),
    BadCall(GROUPED, {"x": _shaped(13, 200)}, "x has shape [13, 200], but needs K to be a multiple of 32"),
    BadCall(GROUPED, {"codes": _shaped(4097, 48, 24)}, "codes has expert count 4097, but needs 1 to 4096"),
    BadCall(GROUPED, {"counts": _shaped(5)}, "counts has shape [5], but needs shape [6]"),
    BadCall(GROUPED, {"dst_src": torch.Tensor.float}, f"dst_src {NOT_INDEX}"),
    BadCall(GROUPED, {"counts": _first(14)}, "counts has value 14, but needs 0 to 13", bad_value=True),
    BadCall(GROUPED, {"dst_src": _first(13)}, "dst_src has value 13, but needs -1 to 12", bad_value=True),
    BadCall(FORWARD, {"hidden": _shaped(5, 200)}, "hidden has shape [5, 200], but needs H to be a multiple of 32"),
    BadCall(FORWARD, {"w2_format": ""}, f'w2_format has value "", {KNOWN}'),
    BadCall(
        FORWARD,
        {"w13_codes": _shaped(6, 160, 48)},
        "w13_codes has shape [6, 160, 48], but needs I to be a multiple of 32",
    ),
    BadCall(FORWARD, {"w2_codes": lambda t: t[:5]}, "w2_codes has shape [5, 192, 12], but needs shape [6, 192, 12]"),
    BadCall(FORWARD, {"w2_scales": torch.Tensor.half}, "w2_scales has dtype float16, but needs uint8"),
    BadCall(FORWARD, {"w2_scales": _shaped(6, 1, 192)}, "w2_scales has shape [6, 1, 192], but needs shape [6, 3, 192]"),
    BadCall(FORWARD, {"router_logits": _shaped(5, 5)}, "router_logits has shape [5, 5], but needs shape [5, 6]"),
    BadCall(FORWARD, {"topk": 7}, "topk has value 7, but needs 1 to 6"),
    BadCall(FUSED, {"w13_global_scales": None}, "w13_global_scales has value None, but needs a tensor in format nvfp4"),
    BadCall(FUSED, {"topk_ids": torch.Tensor.float}, f"topk_ids {NOT_INDEX}"),
    BadCall(FUSED, {"w13_bias": _shaped(6, 96)}, "w13_bias has shape [6, 96], but needs shape [6, 192]"),
    BadCall(
        FUSED, {"activation": "relu"}, 'activation has value "relu", but needs "silu", "gelu", "gelu_tanh" or "relu2"'
    ),
]
