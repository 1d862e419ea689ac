"""Valid and refused calls of the 4-bit ops."""

from dataclasses import replace

import torch

from cases.moe import FLOAT, LIMIT, NOT_INDEX, _shaped
from support.case import BadCall, Case
from support.int4 import as_arguments, random_experts

E, K, H, INNER = 6, 3, 192, 96


def _fused_experts(make, tokens):
    return {
        "hidden": make.normal(tokens, H),
        "topk_weights": make.normal(tokens, K, dtype=torch.float32),
        "topk_ids": make.integers(-1, E + 1, tokens, K),
        **as_arguments(*random_experts(make, E, H, INNER, (64, 32), (True, True))),
        "w13_bias": make.normal(E, 2 * INNER),
        "w2_bias": make.normal(E, H),
    }


def _forward(make, tokens):
    weights = as_arguments(*random_experts(make, E, H, INNER))
    return {"hidden": make.normal(tokens, H), "router_logits": make.normal(tokens, E), **weights, "topk": K}


FUSED = Case("fused_experts_int4", _fused_experts, matrix=True)
FORWARD = Case("fused_moe_forward_int4", _forward, matrix=True)

CASES = [FUSED, FORWARD, replace(FUSED, variant="few", size=5), replace(FORWARD, variant="few", size=5)]

GROUPS = "but needs groups of 32, 64 or 128"

BAD_CALLS = [
    BadCall(FORWARD, {"hidden": _shaped(192)}, "hidden has shape [192], but needs shape [T, H]"),
    BadCall(FUSED, {"hidden": torch.Tensor.double}, f"hidden has dtype float64, but needs {FLOAT}"),
    BadCall(
        FORWARD,
        {"hidden": _shaped(13, 200), "w13_codes": _shaped(6, 192, 25), "w2_codes": _shaped(6, 200, 12)},
        "hidden has shape [13, 200], but needs H to be a multiple of 32",
    ),
    BadCall(FORWARD, {"hidden": _shaped(2**31, 192)}, f"hidden has {2**31} rows, but needs at most {LIMIT}"),
    BadCall(FORWARD, {"w13_codes": torch.Tensor.long}, "w13_codes has dtype int64, but needs int32"),
    BadCall(FORWARD, {"w2_codes": torch.Tensor.half}, "w2_codes has dtype float16, but needs int32"),
    BadCall(FUSED, {"w13_codes": lambda t: t.mT}, "w13_codes has shape [6, 24, 192], but needs shape [E, 2I, 24]"),
    BadCall(FUSED, {"w2_codes": lambda t: t[:5]}, "w2_codes has shape [5, 192, 12], but needs shape [6, 192, 12]"),
    BadCall(
        FORWARD,
        {"w13_codes": _shaped(6, 160, 24)},
        "w13_codes has shape [6, 160, 24], but needs I to be a multiple of 32",
    ),
    BadCall(
        FORWARD,
        {"w13_codes": _shaped(4097, 192, 24)},
        "w13_codes has expert count 4097, but needs 1 to 4096",
    ),
    BadCall(FORWARD, {"w13_scales": torch.Tensor.float}, "w13_scales has dtype float32, but needs float16"),
    BadCall(FORWARD, {"w2_scales": lambda t: t.mT}, "w2_scales has shape [6, 192, 3], but needs shape [6, K/g, 192]"),
    BadCall(FORWARD, {"w13_scales": _shaped(6, 4, 192)}, f"w13_scales has 4 groups for K = 192, {GROUPS}"),
    BadCall(FORWARD, {"w2_scales": _shaped(6, 0, 192)}, f"w2_scales has 0 groups for K = 96, {GROUPS}"),
    BadCall(FUSED, {"w13_zeros": torch.Tensor.int}, "w13_zeros has dtype int32, but needs uint8"),
    BadCall(FUSED, {"w2_zeros": lambda t: t[:, :1]}, "w2_zeros has shape [6, 1, 192], but needs shape [6, 3, 192]"),
    BadCall(FUSED, {"topk_ids": torch.Tensor.float}, f"topk_ids {NOT_INDEX}"),
    BadCall(FUSED, {"topk_weights": _shaped(13, 2)}, "topk_weights has shape [13, 2], but needs shape [13, 3]"),
    BadCall(
        FUSED, {"activation": "relu"}, 'activation has value "relu", but needs "silu", "gelu", "gelu_tanh" or "relu2"'
    ),
    BadCall(FUSED, {"w13_bias": _shaped(6, 96)}, "w13_bias has shape [6, 96], but needs shape [6, 192]"),
    BadCall(FUSED, {"w2_bias": torch.Tensor.float}, "w2_bias has dtype float32, but needs float16"),
    BadCall(
        FUSED, {"w2_bias": _shaped(6, 96), "activation": "relu"}, "w2_bias has shape [6, 96], but needs shape [6, 192]"
    ),
    BadCall(
        FUSED, {"alpha": 1.5, "activation": "gelu"}, 'alpha has value 1.5, but needs 1 unless activation is "silu"'
    ),
    BadCall(FUSED, {"alpha": torch.nan}, "alpha has value nan, but needs a finite value"),
    BadCall(FUSED, {"up_offset": -1e39}, "up_offset has value -1e+39, but needs a value that float32 can hold"),
    BadCall(FUSED, {"limit": -0.25}, "limit has value -0.25, but needs a positive number, or 0 for none"),
    BadCall(FUSED, {"limit": -torch.nan}, "limit has value nan, but needs a positive number, or 0 for none"),
    BadCall(FORWARD, {"router_logits": _shaped(13, 5)}, "router_logits has shape [13, 5], but needs shape [13, 6]"),
    BadCall(FORWARD, {"topk": 7}, "topk has value 7, but needs 1 to 6"),
]
