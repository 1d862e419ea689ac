"""Valid and bad calls of the norms, the rotary embedding and the cache writes."""

import math

import torch

from support.case import BadCall, Case


def _rms_norm(*row):
    return lambda make, size: {
        "out": make.output(size, *row),
        "x": make.normal(size, *row),
        "weight": make.normal(row[-1]),
        "eps": 1e-6,
    }


def _gated(make, size):
    return _rms_norm(3, 128)(make, size) | {"gate": make.normal(size, 3, 128)}


def _fused_add(residual_dtype=None):
    return lambda make, size: {
        "x": make.normal(size, 776),
        "residual": make.normal(size, 776, dtype=residual_dtype),
        "weight": make.normal(776),
        "eps": 1e-5,
    }


def _rotary(make, size):
    return {
        "positions": make.integers(0, 50, size, dtype=torch.int64),
        "query": make.normal(size, 4 * 64),
        "key": make.normal(size, 2, 64),
        "head_size": 64,
        "cos_sin_cache": make.normal(50, 64),
        "is_neox": True,
    }


def _rotary_batched(make, size):
    return {
        "positions": make.integers(0, 50, 2, size),
        "query": make.normal(2, size, 3, 64),
        "key": None,
        "head_size": 64,
        "cos_sin_cache": make.normal(50, 32, dtype=torch.float32),
        "is_neox": False,
    }


def _multimodal(make, size):
    sections = {"time_pairs": 8, "height_pairs": 12, "width_pairs": 12}
    return _rotary(make, size) | {"positions": make.integers(0, 50, 3, size, dtype=torch.int64), **sections}


def _multimodal_batched(make, size):
    sections = {"time_pairs": 6, "height_pairs": 5, "width_pairs": 5, "interleaved": True}
    return _rotary_batched(make, size) | {"positions": make.integers(0, 50, 3, 2, size), **sections}


def _write_cache(make, size):
    slots = make.permutation(6 * 16, torch.int64)[:size].clone()
    slots[2:3] = -1
    return {"rows": make.normal(size, 2, 64), "cache": make.normal(6, 2, 16, 64), "slot_mapping": slots}


def _reshape_and_cache(make, size):
    keys, values = _write_cache(make, size), _write_cache(make, size)
    return {
        "key": keys["rows"],
        "value": values["rows"],
        "key_cache": keys["cache"],
        "value_cache": values["cache"],
        "slot_mapping": keys["slot_mapping"],
    }


def _narrowing_writes(make, size):
    arguments = _reshape_and_cache(make, size)
    arguments |= {name: arguments[name][..., :32].contiguous() for name in ("value", "value_cache")}
    caches = {name: arguments[name].to(torch.float8_e4m3fn) for name in ("key_cache", "value_cache")}
    return arguments | caches | {"k_scale": 0.013, "v_scale": 0.021}


NORM = Case("rms_norm", _rms_norm(1536))
GATED = Case("gated_rms_norm", _gated)
FUSED = Case("fused_add_rms_norm", _fused_add())
ROTARY = Case("rotary_embedding", _rotary)
MULTIMODAL = Case("multimodal_rotary_embedding", _multimodal)
BOTH = Case("reshape_and_cache", _reshape_and_cache)
ONE = Case("write_cache", _write_cache)
CASES = [
    NORM,
    Case("rms_norm", _rms_norm(3, 128), "heads"),
    GATED,
    FUSED,
    Case("fused_add_rms_norm", _fused_add(torch.float32), "float32-residual"),
    ROTARY,
    Case("rotary_embedding", _rotary_batched, "batched"),
    MULTIMODAL,
    Case("multimodal_rotary_embedding", _multimodal_batched, "interleaved"),
    BOTH,
    Case("reshape_and_cache", _narrowing_writes, "8-bit"),
    ONE,
]


def _second(value):
    return lambda tensor: tensor.index_fill(0, tensor.new_ones(1), value)


FLOAT_NAMES = "float16, bfloat16 or float32"
HEADS = "shape [13, heads, 64] or [13, heads * 64]"
AXES = "shape [3, T] or [3, B, S]"
T = torch.Tensor

BAD_CALLS = [
    BadCall(NORM, {"x": T.double}, f"x has dtype float64, but needs {FLOAT_NAMES}"),
    BadCall(NORM, {"x": lambda t: t[0, 0]}, "x has shape [], but needs shape [..., H]"),
    BadCall(NORM, {"x": lambda t: t[0].expand(2**31, -1)}, "x has 2147483648 rows, but needs at most 2146435071"),
    BadCall(NORM, {"out": T.float}, "out has dtype float32, but needs float16"),
    BadCall(NORM, {"out": lambda t: t[1:]}, "out has shape [12, 1536], but needs shape [13, 1536]"),
    BadCall(NORM, {"weight": lambda t: t[1:]}, "weight has shape [1535], but needs shape [1536]"),
    BadCall(NORM, {"weight": T.int}, f"weight has dtype int32, but needs {FLOAT_NAMES}"),
    BadCall(NORM, {"eps": -1e-6}, "eps has value -1e-06, but needs a finite value, 0 or more"),
    BadCall(NORM, {"eps": 1e39}, "eps has value 1e+39, but needs a value that float32 can hold"),
    BadCall(GATED, {"gate": T.float}, "gate has dtype float32, but needs float16"),
    BadCall(GATED, {"gate": lambda t: t[:, 0]}, "gate has shape [13, 128], but needs shape [13, 3, 128]"),
    BadCall(GATED, {"out": T.float}, "out has dtype float32, but needs float16"),
    BadCall(FUSED, {"eps": math.nan}, "eps has value nan, but needs a finite value, 0 or more"),
    BadCall(FUSED, {"residual": T.bfloat16}, "residual has dtype bfloat16, but needs float16 or float32"),
    BadCall(FUSED, {"x": T.float}, "residual has dtype float16, but needs float32"),
    BadCall(FUSED, {"residual": lambda t: t[None]}, "residual has shape [1, 13, 776], but needs shape [13, 776]"),
    BadCall(ROTARY, {"positions": T.float}, "positions has dtype float32, but needs int32 or int64"),
    BadCall(ROTARY, {"positions": lambda t: t[0]}, "positions has shape [], but needs shape [T] or [B, S]"),
    BadCall(ROTARY, {"head_size": 0}, "head_size has value 0, but needs 1 to 2146435071"),
    BadCall(ROTARY, {"query": lambda t: t[:, 1:]}, f"query has shape [13, 255], but needs {HEADS}"),
    BadCall(ROTARY, {"key": lambda t: t[1:]}, f"key has shape [12, 2, 64], but needs {HEADS}"),
    BadCall(ROTARY, {"key": lambda t: t[..., :32]}, f"key has shape [13, 2, 32], but needs {HEADS}"),
    BadCall(ROTARY, {"key": T.float}, "key has dtype float32, but needs float16"),
    BadCall(
        ROTARY,
        {"cos_sin_cache": lambda t: t[:, 1:]},
        "cos_sin_cache has width 63, but needs an even width up to 64",
    ),
    BadCall(
        ROTARY,
        {"cos_sin_cache": lambda t: t.view(25, 128)},
        "cos_sin_cache has width 128, but needs an even width up to 64",
    ),
    BadCall(ROTARY, {"positions": _second(50)}, "positions has value 50, but needs 0 to 49", bad_value=True),
    BadCall(ROTARY, {"positions": _second(-1)}, "positions has value -1, but needs 0 to 49", bad_value=True),
    BadCall(MULTIMODAL, {"positions": T.float}, "positions has dtype float32, but needs int32 or int64"),
    BadCall(MULTIMODAL, {"positions": lambda t: t[0]}, f"positions has shape [13], but needs {AXES}"),
    BadCall(MULTIMODAL, {"positions": lambda t: t[:2]}, f"positions has shape [2, 13], but needs {AXES}"),
    BadCall(MULTIMODAL, {"key": lambda t: t[1:]}, f"key has shape [12, 2, 64], but needs {HEADS}"),
    BadCall(MULTIMODAL, {"height_pairs": -1}, "height_pairs has value -1, but needs 0 to 2146435071"),
    BadCall(MULTIMODAL, {"time_pairs": 9}, "cos_sin_cache has width 64, but needs width 66, twice the sections' pairs"),
    BadCall(MULTIMODAL, {"positions": _second(50)}, "positions has value 50, but needs 0 to 49", bad_value=True),
    BadCall(BOTH, {"key": lambda t: t.flatten(1)}, "key has shape [13, 128], but needs shape [T, Hkv, D]"),
    BadCall(BOTH, {"value": lambda t: t[1:]}, "value has shape [12, 2, 64], but needs shape [13, 2, 64]"),
    BadCall(
        BOTH,
        {"key_cache": lambda t: t.transpose(1, 2)},
        "key_cache has shape [6, 16, 2, 64], but needs shape [blocks, 2, block_size, 64]",
    ),
    BadCall(BOTH, {"value_cache": T.bfloat16}, "value_cache has dtype bfloat16, but needs float16"),
    BadCall(
        BOTH,
        {"value_cache": lambda t: t[1:]},
        "value_cache has shape [5, 2, 16, 64], but needs shape [6, 2, 16, 64]",
    ),
    BadCall(BOTH, {"slot_mapping": lambda t: t[1:]}, "slot_mapping has shape [12], but needs shape [13]"),
    BadCall(BOTH, {"slot_mapping": _second(96)}, "slot_mapping has value 96, but needs less than 96", bad_value=True),
    BadCall(ONE, {"cache": T.float}, "cache has dtype float32, but needs float16 or float8_e4m3fn"),
    BadCall(ONE, {"scale": 2.0}, "scale has value 2, but needs 1 for a float16 cache"),
    BadCall(BOTH, {"v_scale": -1.0}, "v_scale has value -1, but needs a positive value"),
    BadCall(
        ONE,
        {"rows": lambda t: t[:, :1].expand(-1, 2**16, -1)},
        "rows has 4194304 columns, but needs at most 2097152",
    ),
    BadCall(ONE, {"slot_mapping": _second(2**32)}, "slot_mapping has value 4294967296, but needs less than 96", True),
]
