"""Valid and bad calls of the attention ops."""

import math

import torch

from support.attention import Instance, Problem
from support.case import BadCall, Case


def _case(op, variant, queries=None, page=16, features=False, **options):
    def arguments(make, size):
        # Seeds rotate the lengths, which keeps their totals and so the shapes.
        def rotated(pattern):
            counts = [pattern[b % len(pattern)] for b in range(size)]
            turn = make.generator.initial_seed() % max(size, 1)
            return tuple(counts[turn:] + counts[:turn])

        problem = Problem(
            keys=rotated((40, 9, 70)), queries=queries and rotated(queries), page=page, bound=80, **options
        )
        built = Instance(make, problem).arguments()
        if features:
            built |= {
                "window_left": 30,
                "softcap": 4.0,
                "alibi_slopes": make.normal(4, scale=0.1, dtype=torch.float32).abs(),
                "sinks": make.normal(4, dtype=torch.float32),
                "kv_starts": make.integers(0, 5, size),
            }
        return {
            name: value.float().nan_to_num().to(value.dtype) if name.startswith(("key", "value")) else value
            for name, value in built.items()
            if value is not None or name == "block_tables"
        }

    return Case(op, arguments, variant, size=3, matrix=True)


DECODE = _case("paged_attention", "")
PACKED = _case("flash_attn_prefill", "packed", queries=(40, 9, 20), page=None)
FULL_DECODE = _case("paged_attention", "features", features=True)
PAGED = _case("flash_attn_prefill", "paged", queries=(40, 9, 20), features=True)
_NARROW = {"value_size": 32, "cache_scales": (0.013, 0.021), "lse": True}
NARROW_DECODE = _case("paged_attention", "8-bit", **_NARROW)
NARROW_PAGED = _case("flash_attn_prefill", "8-bit", queries=(40, 9, 20), **_NARROW)


def _merge(make, size):
    return {
        "out": make.output(size, 4, 64),
        "lse": make.output(size, 4, dtype=torch.float32),
        **{name: make.normal(size, 4, 64) for name in ("first", "second")},
        **{name: make.normal(size, 4, dtype=torch.float32) for name in ("first_lse", "second_lse")},
    }


MERGE = Case("merge_attention", _merge)
CASES = [DECODE, FULL_DECODE, PACKED, PAGED, NARROW_DECODE, NARROW_PAGED, MERGE]


def _with(index, value):
    def change(tensor):
        tensor[index] = value
        return tensor

    return change


def _head_size(size):
    return lambda tensor: tensor.new_zeros(*tensor.shape[:-1], size)


FLOAT_NAMES, INDEX_NAMES = "float16, bfloat16 or float32", "int32 or int64"
T = torch.Tensor

_EITHER_OP = [
    ({"out": T.bfloat16}, "out has dtype bfloat16, but needs float16"),
    ({"query": _head_size(60)}, "query has head size 60, but needs a multiple of 8 up to 512"),
    ({"query": _head_size(520)}, "query has head size 520, but needs a multiple of 8 up to 512"),
    ({"block_tables": T.float}, f"block_tables has dtype float32, but needs {INDEX_NAMES}"),
    ({"block_tables": lambda t: t[:2]}, "block_tables has shape [2, 5], but needs shape [3, pages]"),
    ({"window_left": -2}, "window_left has value -2, but needs -1 or more"),
    ({"scale": math.inf}, "scale has value inf, but needs a finite value"),
    ({"softcap": -1.5}, "softcap has value -1.5, but needs a finite value, 0 or more"),
    ({"alibi_slopes": lambda t: t[:3]}, "alibi_slopes has shape [3], but needs shape [4]"),
    ({"alibi_slopes": T.int}, f"alibi_slopes has dtype int32, but needs {FLOAT_NAMES}"),
    ({"sinks": lambda t: t[None]}, "sinks has shape [1, 4], but needs shape [4]"),
    ({"kv_starts": lambda t: t[:2]}, "kv_starts has shape [2], but needs shape [3]"),
    ({"kv_starts": T.half}, f"kv_starts has dtype float16, but needs {INDEX_NAMES}"),
    ({"k_scale": 0.5}, "k_scale has value 0.5, but needs 1 for a float16 cache"),
]
_NARROW_DECODE = [
    ({"v_scale": 0.0}, "v_scale has value 0, but needs a positive value"),
    ({"value_cache": T.half}, "value_cache has dtype float16, but needs float8_e4m3fn"),
    ({"value_cache": _head_size(72)}, "value_cache has shape [11, 2, 16, 72], but needs shape [11, 2, 16, 64]"),
    ({"value_cache": _head_size(20)}, "value_cache has shape [11, 2, 16, 20], but needs shape [11, 2, 16, 64]"),
    ({"out": _head_size(64)}, "out has shape [3, 4, 64], but needs shape [3, 4, 32]"),
    ({"lse": T.half}, "lse has dtype float16, but needs float32"),
    ({"lse": T.t}, "lse has shape [4, 3], but needs shape [3, 4]"),
]
_MERGE = [
    ({"first": lambda t: t[0]}, "first has shape [4, 64], but needs shape [T, Hq, Dv]"),
    ({"first": T.double}, f"first has dtype float64, but needs {FLOAT_NAMES}"),
    ({"second": T.float}, "second has dtype float32, but needs float16"),
    ({"out": _head_size(32)}, "out has shape [13, 4, 32], but needs shape [13, 4, 64]"),
    ({"first_lse": T.t}, "first_lse has shape [4, 13], but needs shape [13, 4]"),
    ({"second_lse": T.half}, "second_lse has dtype float16, but needs float32"),
    ({"lse": lambda t: t[1:]}, "lse has shape [12, 4], but needs shape [13, 4]"),
]
_DECODE = [
    ({"query": lambda t: t[0]}, "query has shape [4, 64], but needs shape [B, Hq, D]"),
    ({"out": lambda t: t[:2]}, "out has shape [2, 4, 64], but needs shape [3, 4, 64]"),
    ({"num_kv_heads": 3}, "num_kv_heads has value 3, but needs a divisor of the 4 query heads"),
    ({"num_kv_heads": 0}, "num_kv_heads has value 0, but needs a divisor of the 4 query heads"),
    ({"block_size": 8}, "key_cache has shape [11, 2, 16, 64], but needs shape [blocks, 2, 8, 64]"),
    ({"key_cache": T.bfloat16}, "key_cache has dtype bfloat16, but needs float16 or float8_e4m3fn"),
    ({"value_cache": lambda t: t[1:]}, "value_cache has shape [10, 2, 16, 64], but needs shape [11, 2, 16, 64]"),
    ({"seq_lens": lambda t: t[:2]}, "seq_lens has shape [2], but needs shape [3]"),
    ({"seq_lens": T.short}, f"seq_lens has dtype int16, but needs {INDEX_NAMES}"),
    ({"max_seq_len": -1}, "max_seq_len has value -1, but needs 0 or more"),
]
_PACKED = [
    ({"query": lambda t: t[None]}, "query has shape [1, 69, 4, 64], but needs shape [total_q, Hq, D]"),
    ({"key": _head_size(32)}, "key has shape [119, 2, 32], but needs shape [total_k, Hkv, 64]"),
    ({"value": lambda t: t[1:]}, "value has shape [118, 2, 64], but needs shape [119, 2, 64]"),
    ({"value": T.bfloat16}, "value has dtype bfloat16, but needs float16"),
    (
        dict.fromkeys(("key", "value"), lambda t: t[:, [0, 1, 1]]),
        "key has head count 3, but needs a divisor of the 4 query heads",
    ),
    ({"cu_seqlens_q": lambda t: t[:0]}, "cu_seqlens_q has shape [0], but needs shape [B + 1]"),
    ({"cu_seqlens_q": T.float}, f"cu_seqlens_q has dtype float32, but needs {INDEX_NAMES}"),
    ({"cu_seqlens_k": lambda t: t[1:]}, "cu_seqlens_k has shape [3], but needs shape [4]"),
    ({"max_seqlen_q": -1}, "max_seqlen_q has value -1, but needs 0 or more"),
    ({"max_seqlen_k": -1}, "max_seqlen_k has value -1, but needs 0 or more"),
    ({"window_right": -2}, "window_right has value -2, but needs -1 or more"),
]
_BAD_VALUES = [
    (DECODE, {"seq_lens": _with(1, 81)}, "seq_lens has value 81, but needs 0 to 80"),
    (DECODE, {"seq_lens": _with(1, -1)}, "seq_lens has value -1, but needs 0 to 80"),
    (DECODE, {"max_seq_len": 69}, "seq_lens has value 70, but needs 0 to 69"),
    (DECODE, {"block_tables": lambda t: t[:, :4]}, "seq_lens has value 70, but needs 0 to 64"),
    (DECODE, {"block_tables": _with((0, 2), 11)}, "block_tables has value 11, but needs 0 to 10"),
    (FULL_DECODE, {"kv_starts": _with(0, -1)}, "kv_starts has value -1, but needs 0 to 2146435071"),
    (PACKED, {"cu_seqlens_q": _with(3, 70)}, "cu_seqlens_q has value 70, but needs 0 to 69"),
    (PACKED, {"cu_seqlens_q": _with(2, 39)}, "cu_seqlens_q has length -1, but needs 0 to 69"),
    (PACKED, {"max_seqlen_q": 39}, "cu_seqlens_q has length 40, but needs 0 to 39"),
    (PACKED, {"cu_seqlens_k": _with(0, -1)}, "cu_seqlens_k has value -1, but needs 0 to 119"),
    (PAGED, {"cu_seqlens_k": _with(3, 130)}, "cu_seqlens_k has length 81, but needs 0 to 80"),
    (PAGED, {"block_tables": _with((2, 4), -1)}, "block_tables has value -1, but needs 0 to 10"),
]
BAD_CALLS = [
    *(BadCall(case, *row) for case in (FULL_DECODE, PAGED) for row in _EITHER_OP),
    *(BadCall(DECODE, *row) for row in _DECODE),
    *(BadCall(NARROW_DECODE, *row) for row in _NARROW_DECODE),
    *(BadCall(MERGE, *row) for row in _MERGE),
    *(BadCall(PACKED, *row) for row in _PACKED),
    BadCall(PAGED, {"key": lambda t: t[0]}, "key has shape [2, 16, 64], but needs shape [blocks, Hkv, block_size, 64]"),
    *(BadCall(*row, bad_value=True) for row in _BAD_VALUES),
]
