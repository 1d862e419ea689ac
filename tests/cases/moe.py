"""Valid and refused calls of the routing, GEMM and expert ops."""

from dataclasses import replace

import torch

from support.case import BadCall, Case

E, K, H, INNER = 6, 3, 72, 40  # with the 13 tokens of a case, there are 39 slots


def _ids(make, tokens):
    return make.integers(-1, E + 1, tokens, K)


def _experts(make):
    return {"w13": make.normal(E, 2 * INNER, H, scale=H**-0.5), "w2": make.normal(E, H, INNER, scale=INNER**-0.5)}


def _route_into(make, tokens):
    return {
        "topk_weights": make.output(tokens, K, dtype=torch.float32),
        "topk_ids": make.output(tokens, K, dtype=torch.int32),
        "token_expert_indices": make.output(tokens, K, dtype=torch.int32),
        "gating": make.normal(tokens, E),
    }


def _align(make, tokens):
    length = tokens * K + E * 4
    return {
        "topk_ids": _ids(make, tokens),
        "num_experts": E,
        "block_size": 4,
        "sorted_ids": make.output(length, dtype=torch.int32),
        "expert_ids": make.output(length // 4, dtype=torch.int32),
        "num_tokens_post_pad": make.output(1, dtype=torch.int32),
    }


def _expand(make, tokens):
    dst_src = make.permutation(tokens * K)
    return {"x": make.normal(tokens, H), "src_dst": dst_src.argsort().int(), "dst_src": dst_src, "topk": K}


def _grouped(make, rows):
    counts = make.integers(0, rows + 1, E).sort().values.diff(prepend=make.ints([0]))
    return {"x": make.normal(rows, H), "weights": make.normal(E, INNER, H), "counts": counts}


def _combine(make, tokens):
    return {"y": make.normal(tokens * K, H), "weights": make.normal(tokens, K, dtype=torch.float32)}


def _fused_experts(make, tokens):
    routing = {"topk_weights": make.normal(tokens, K, dtype=torch.float32), "topk_ids": _ids(make, tokens)}
    return {"hidden": make.normal(tokens, H), **routing, **_experts(make)}


def _forward(make, tokens):
    routing = {"router_logits": make.normal(tokens, E), "topk": K, "num_experts": E}
    return {"hidden": make.normal(tokens, H), **routing, **_experts(make)}


def _decode(make, _):
    routing = {"expert_ids": make.permutation(E)[:K].clone(), "expert_weights": make.normal(K, dtype=torch.float32)}
    return {"hidden": make.normal(H), **routing, **_experts(make)}


ROUTE = Case("topk_softmax", lambda make, tokens: {"gating": make.normal(tokens, E), "topk": K})
ROUTE_INTO = Case("topk_softmax.out", _route_into)
ALIGN = Case("moe_align_block_size", _align)
GEN_IDX = Case("moe_gen_idx", lambda make, tokens: {"expert_ids": _ids(make, tokens), "num_experts": E})
EXPAND = Case("moe_expand_input", _expand)
EXPERT_GEMM = Case("moe_expert_gemm", _grouped, matrix=True)
EXPERT_GEMM_TCU = replace(EXPERT_GEMM, op="moe_expert_gemm_tcu")
GROUP_GEMM = Case(
    "group_gemm",
    lambda make, rows: _grouped(make, rows) | {"output_n": INNER, "dst_src": make.permutation(rows)},
    matrix=True,
)
SILU = Case("silu_and_mul", lambda make, rows: {"x": make.normal(rows, 2 * INNER)})
GELU = Case("gelu_and_mul", lambda make, rows: {"x": make.normal(rows, 2, 2 * INNER), "approximate": "tanh"})
COMBINE = Case("moe_combine_result", _combine)
COMBINE_SORTED = Case(
    "moe_combine_result",
    lambda make, tokens: _combine(make, tokens) | {"src_dst": make.permutation(tokens * K)},
    "sorted",
)
FUSED = Case("fused_experts", _fused_experts, matrix=True)
FORWARD = Case("fused_moe_forward", _forward, matrix=True)
DECODE = Case("moe_decode", _decode, matrix=True)
HGEMM = Case("hgemm", lambda make, rows: {"a": make.normal(rows, H), "b": make.normal(H, INNER)}, matrix=True)

CASES = [
    *(ROUTE, ROUTE_INTO, ALIGN, GEN_IDX, EXPAND, GROUP_GEMM, EXPERT_GEMM, EXPERT_GEMM_TCU, SILU, GELU),
    *(COMBINE, COMBINE_SORTED, FUSED, FORWARD, DECODE, HGEMM),
    replace(GEN_IDX, variant="long", size=3001),
    replace(FUSED, variant="few", size=5),
    replace(FORWARD, variant="few", size=5),
    replace(FORWARD, variant="many", size=301),
    replace(HGEMM, variant="many", size=301),
]


def _shaped(*shape):
    """Another shape of the same dtype and device, however large, in one element of memory."""
    return lambda tensor: tensor.new_zeros(()).expand(shape)


def _first(value):
    return lambda tensor: torch.cat([tensor.new_full((1,), value), tensor[1:]])


FLOAT, ANY_FLOAT = "float16, bfloat16 or float32", "float16, bfloat16, float32 or float64"
NOT_INDEX = "has dtype float32, but needs int32 or int64"
LIMIT = 2**31 - 2**20 - 1

BAD_CALLS = [
    BadCall(ROUTE, {"gating": torch.Tensor.int}, f"gating has dtype int32, but needs {FLOAT}"),
    BadCall(ROUTE, {"gating": _shaped(6)}, "gating has shape [6], but needs shape [T, E]"),
    BadCall(ROUTE, {"gating": _shaped(2, 4097)}, "gating has expert count 4097, but needs 1 to 4096"),
    BadCall(ROUTE, {"gating": _shaped(2**30, 6)}, f"gating has {3 * 2**30} slots, but needs at most {LIMIT}"),
    BadCall(ROUTE, {"gating": _shaped(2, 99), "topk": 65}, "topk has value 65, but needs 1 to 64"),
    BadCall(ROUTE, {"topk": 7}, "topk has value 7, but needs 1 to 6"),
    BadCall(ROUTE, {"topk": 0}, "topk has value 0, but needs 1 to 6"),
    BadCall(ROUTE_INTO, {"topk_ids": torch.Tensor.float}, f"topk_ids {NOT_INDEX}"),
    BadCall(
        ROUTE_INTO,
        {"token_expert_indices": lambda t: t[:12]},
        "token_expert_indices has shape [12, 3], but needs shape [13, 3]",
    ),
    BadCall(ROUTE_INTO, {"gating": _shaped(13, 2)}, "topk_weights has top-k 3, but needs 1 to 2"),
    BadCall(ALIGN, {"block_size": 0}, f"block_size has value 0, but needs 1 to {LIMIT}"),
    BadCall(ALIGN, {"sorted_ids": lambda t: t[:55]}, f"sorted_ids has length 55, but needs 56 to {LIMIT}"),
    BadCall(ALIGN, {"expert_ids": lambda t: t[:13]}, f"expert_ids has length 13, but needs 14 to {LIMIT}"),
    BadCall(
        ALIGN, {"num_tokens_post_pad": lambda t: t[:0]}, "num_tokens_post_pad has shape [0], but needs one element"
    ),
    BadCall(ALIGN, {"topk_ids": torch.Tensor.float}, f"topk_ids {NOT_INDEX}"),
    BadCall(ALIGN, {"num_experts": 4097}, "num_experts has value 4097, but needs 1 to 4096"),
    BadCall(GEN_IDX, {"expert_ids": torch.Tensor.float}, f"expert_ids {NOT_INDEX}"),
    BadCall(GEN_IDX, {"expert_ids": _shaped(1, 2, 3)}, "expert_ids has shape [1, 2, 3], but needs shape [S] or [T, k]"),
    BadCall(GEN_IDX, {"expert_ids": _shaped(2**31)}, f"expert_ids has {2**31} slots, but needs at most {LIMIT}"),
    BadCall(GEN_IDX, {"num_experts": 0}, "num_experts has value 0, but needs 1 to 4096"),
    BadCall(EXPAND, {"x": _shaped(13)}, "x has shape [13], but needs shape [T, H]"),
    BadCall(EXPAND, {"topk": 0}, "topk has value 0, but needs 1 to 64"),
    BadCall(EXPAND, {"src_dst": _shaped(38)}, "src_dst has shape [38], but needs shape [39]"),
    BadCall(EXPAND, {"dst_src": torch.Tensor.float}, f"dst_src {NOT_INDEX}"),
    BadCall(EXPAND, {"dst_src": _first(39)}, "dst_src has value 39, but needs -1 to 38", bad_value=True),
    BadCall(EXPAND, {"dst_src": _first(-(2**31))}, f"dst_src has value {-(2**31)}, but needs -1 to 38", bad_value=True),
    BadCall(GROUP_GEMM, {"weights": torch.Tensor.bfloat16}, "weights has dtype bfloat16, but needs float16"),
    BadCall(GROUP_GEMM, {"weights": _shaped(6, 40, 8)}, "weights has shape [6, 40, 8], but needs shape [E, N, 72]"),
    BadCall(GROUP_GEMM, {"weights": _shaped(0, 40, 72)}, "weights has expert count 0, but needs 1 to 4096"),
    BadCall(GROUP_GEMM, {"output_n": 13}, "output_n has value 13, but needs 40, the N of weights"),
    BadCall(
        GROUP_GEMM, {"counts": lambda t: torch.full_like(t, 5)}, "counts has sum 30, but needs 0 to 13", bad_value=True
    ),
    BadCall(GROUP_GEMM, {"counts": _shaped(5)}, "counts has shape [5], but needs shape [6]"),
    BadCall(GROUP_GEMM, {"dst_src": _shaped(12)}, "dst_src has shape [12], but needs shape [13]"),
    BadCall(GROUP_GEMM, {"counts": _first(-1)}, "counts has value -1, but needs 0 to 13", bad_value=True),
    BadCall(GROUP_GEMM, {"dst_src": _first(13)}, "dst_src has value 13, but needs -1 to 12", bad_value=True),
    BadCall(
        GROUP_GEMM,
        {
            "counts": lambda t: torch.full_like(t, 2),
            "dst_src": lambda t: t.new_tensor([-1, 7, -1, 7, *range(8, 13), 0, 1, 2, 3]),
        },
        "dst_src has value 7 twice, but needs each row at most once",
        bad_value=True,
    ),
    BadCall(EXPERT_GEMM, {"counts": torch.Tensor.float}, f"counts {NOT_INDEX}"),
    BadCall(
        EXPERT_GEMM,
        {"counts": lambda t: torch.full_like(t, 2**31 - 1)},
        f"counts has value {2**31 - 1}, but needs 0 to 13",
        bad_value=True,
    ),
    BadCall(EXPERT_GEMM_TCU, {"x": _shaped(72)}, "x has shape [72], but needs shape [rows, K]"),
    BadCall(SILU, {"x": _shaped(2, 7)}, "x has shape [2, 7], but needs an even last dimension"),
    BadCall(SILU, {"x": _shaped()}, "x has shape [], but needs an even last dimension"),
    BadCall(GELU, {"approximate": "fast"}, 'approximate has value "fast", but needs "none" or "tanh"'),
    BadCall(SILU, {"x": torch.Tensor.double}, f"x has dtype float64, but needs {FLOAT}"),
    BadCall(COMBINE, {"weights": torch.Tensor.long}, f"weights has dtype int64, but needs {ANY_FLOAT}"),
    BadCall(COMBINE, {"weights": _shaped(1, 65)}, "weights has top-k 65, but needs 1 to 64"),
    BadCall(COMBINE, {"y": _shaped(38, 72)}, "y has shape [38, 72], but needs shape [39, H]"),
    BadCall(COMBINE_SORTED, {"src_dst": _shaped(38)}, "src_dst has shape [38], but needs shape [39]"),
    BadCall(COMBINE_SORTED, {"src_dst": _first(39)}, "src_dst has value 39, but needs -1 to 38", bad_value=True),
    BadCall(FUSED, {"hidden": _shaped(1, 13, 72)}, "hidden has shape [1, 13, 72], but needs shape [T, H]"),
    BadCall(FUSED, {"topk_ids": torch.Tensor.float}, f"topk_ids {NOT_INDEX}"),
    BadCall(FUSED, {"topk_ids": _shaped(13, 0)}, "topk_ids has top-k 0, but needs 1 to 64"),
    BadCall(FUSED, {"topk_weights": _shaped(13, 2)}, "topk_weights has shape [13, 2], but needs shape [13, 3]"),
    BadCall(FUSED, {"w13": lambda t: t.mT}, "w13 has shape [6, 72, 80], but needs shape [E, 2I, 72]"),
    BadCall(FUSED, {"w2": lambda t: t.mT}, "w2 has shape [6, 40, 72], but needs shape [6, 72, 40]"),
    BadCall(FUSED, {"w2": torch.Tensor.float}, "w2 has dtype float32, but needs float16"),
    BadCall(FORWARD, {"router_logits": _shaped(12, 6)}, "router_logits has shape [12, 6], but needs shape [13, 6]"),
    BadCall(FORWARD, {"w13": lambda t: t[:, :79]}, "w13 has shape [6, 79, 72], but needs as many up rows as gate rows"),
    BadCall(FORWARD, {"w13": _shaped(4097, 80, 72)}, "w13 has expert count 4097, but needs 1 to 4096"),
    BadCall(FORWARD, {"num_experts": 5}, "num_experts has value 5, but needs 6, the E of w13"),
    BadCall(FORWARD, {"topk": 7}, "topk has value 7, but needs 1 to 6"),
    BadCall(DECODE, {"hidden": _shaped(2, 72)}, "hidden has shape [2, 72], but needs shape [H] or [1, H]"),
    BadCall(DECODE, {"expert_weights": _shaped(4)}, "expert_weights has shape [4], but needs shape [3]"),
    BadCall(DECODE, {"expert_ids": _shaped(65)}, "expert_ids has top-k 65, but needs 1 to 64"),
    BadCall(HGEMM, {"a": torch.Tensor.int}, f"a has dtype int32, but needs {FLOAT}"),
    BadCall(HGEMM, {"b": torch.Tensor.bfloat16}, "b has dtype bfloat16, but needs float16"),
    BadCall(HGEMM, {"b": _shaped(7, 9)}, "b has shape [7, 9], but needs shape [72, N]"),
    BadCall(HGEMM, {"a": _shaped(2**31, 72)}, f"a has {2**31} rows, but needs at most {LIMIT}"),
]
