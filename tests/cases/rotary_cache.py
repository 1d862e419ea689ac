"""Valid and refused calls of rotary_and_cache."""

import math

import torch

from support.case import BadCall, Case


def _turned(make, size):
    return {
        "query": make.normal(size, 4, 64),
        "key": make.normal(size, 2, 64),
        "value": make.normal(size, 2, 32),
        "positions": make.integers(0, 50, size, dtype=torch.int64),
        "cos_sin_cache": make.normal(50, 32, dtype=torch.float32),
        "is_neox": False,
    }


def _cached(make, size):
    slots = make.permutation(6 * 16, torch.int64)[:size].clone()
    slots[2:3] = -1
    caches = {"key_cache": make.normal(6, 2, 16, 64), "value_cache": make.normal(6, 2, 16, 32), "slot_mapping": slots}
    norms = {"query_weight": make.normal(64), "key_weight": make.normal(64), "eps": 1e-6, "weight_offset": 1.0}
    return _turned(make, size) | {"is_neox": True} | norms | caches


def _narrowed(make, size):
    """No arithmetic comes before the 8-bit codes: a last bit in which two tiers differ could change a code."""
    arguments = _cached(make, size)
    caches = {name: arguments[name].to(torch.float8_e4m3fn) for name in ("key_cache", "value_cache")}
    return arguments | caches | {"cos_sin_cache": None, "key_weight": None, "k_scale": 0.013, "v_scale": 0.021}


TURNED = Case("rotary_and_cache", _turned, "no-cache")
CACHED = Case("rotary_and_cache", _cached)
CASES = [CACHED, TURNED, Case("rotary_and_cache", _narrowed, "8-bit")]


def _second(value):
    return lambda tensor: tensor.index_fill(0, tensor.new_ones(1), value)


T = torch.Tensor
FLOAT_NAMES = "float16, bfloat16 or float32"
TOGETHER = "has value None, but needs a tensor, as the caches and slot_mapping go together"
COLUMNS = "has 4194304 columns, but needs at most 2097152"

BAD_CALLS = [
    BadCall(CACHED, {"query": T.double}, f"query has dtype float64, but needs {FLOAT_NAMES}"),
    BadCall(CACHED, {"query": lambda t: t.flatten(1)}, "query has shape [13, 256], but needs shape [T, Hq, D]"),
    BadCall(CACHED, {"query": lambda t: t.repeat(1, 1, 9)}, "query has head size 576, but needs 1 to 512"),
    BadCall(CACHED, {"query": lambda t: t.new_zeros(1, 2**16, 64)}, f"query {COLUMNS}"),
    BadCall(CACHED, {"key": T.float}, "key has dtype float32, but needs float16"),
    BadCall(CACHED, {"key": lambda t: t[..., :32]}, "key has shape [13, 2, 32], but needs shape [13, Hkv, 64]"),
    BadCall(CACHED, {"value": T.float}, "value has dtype float32, but needs float16"),
    BadCall(CACHED, {"value": lambda t: t[1:]}, "value has shape [12, 2, 32], but needs shape [13, 2, 32]"),
    BadCall(CACHED, {"positions": T.float}, "positions has dtype float32, but needs int32 or int64"),
    BadCall(CACHED, {"positions": lambda t: t[None]}, "positions has shape [1, 13], but needs shape [13]"),
    BadCall(
        CACHED, {"cos_sin_cache": lambda t: t[:, 1:]}, "cos_sin_cache has width 31, but needs an even width up to 64"
    ),
    BadCall(
        CACHED,
        {"cos_sin_cache": lambda t: t[0].expand(2**31, -1)},
        "cos_sin_cache has 2147483648 rows, but needs at most 2146435071",
    ),
    BadCall(CACHED, {"query_weight": T.int}, f"query_weight has dtype int32, but needs {FLOAT_NAMES}"),
    BadCall(CACHED, {"key_weight": lambda t: t[1:]}, "key_weight has shape [63], but needs shape [64]"),
    BadCall(CACHED, {"eps": -1e-6}, "eps has value -1e-06, but needs a finite value, 0 or more"),
    BadCall(CACHED, {"weight_offset": math.nan}, "weight_offset has value nan, but needs a finite value"),
    BadCall(CACHED, {"key_cache": None}, f"key_cache {TOGETHER}"),
    BadCall(CACHED, {"value_cache": None}, f"value_cache {TOGETHER}"),
    BadCall(CACHED, {"slot_mapping": None}, f"slot_mapping {TOGETHER}"),
    BadCall(CACHED, {"key_cache": T.float}, "key_cache has dtype float32, but needs float16 or float8_e4m3fn"),
    BadCall(
        CACHED,
        {"key_cache": lambda t: t.transpose(1, 2)},
        "key_cache has shape [6, 16, 2, 64], but needs shape [blocks, 2, block_size, 64]",
    ),
    BadCall(CACHED, {"value_cache": T.bfloat16}, "value_cache has dtype bfloat16, but needs float16"),
    BadCall(
        CACHED, {"value_cache": lambda t: t[1:]}, "value_cache has shape [5, 2, 16, 32], but needs shape [6, 2, 16, 32]"
    ),
    BadCall(CACHED, {"slot_mapping": lambda t: t[1:]}, "slot_mapping has shape [12], but needs shape [13]"),
    BadCall(CACHED, {"v_scale": -1.0}, "v_scale has value -1, but needs a positive value"),
    BadCall(TURNED, {"k_scale": 2.0}, "k_scale has value 2, but needs 1 for a float16 cache"),
    BadCall(CACHED, {"positions": _second(50)}, "positions has value 50, but needs 0 to 49", bad_value=True),
    BadCall(CACHED, {"positions": _second(-1)}, "positions has value -1, but needs 0 to 49", bad_value=True),
    BadCall(CACHED, {"slot_mapping": _second(96)}, "slot_mapping has value 96, but needs less than 96", bad_value=True),
]
