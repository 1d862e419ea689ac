"""Valid and bad calls of the gated delta rule and the causal convolution. `size` is the number of sequences."""

import math

import torch

from support.case import BadCall, Case


def _batch(make, size, lengths):
    """Other seeds give the lengths in another order. The third sequence is padding."""
    order = make.permutation(size, torch.int64)
    own = make.ints([lengths[i % len(lengths)] for i in range(size)])
    ids = make.permutation(size + 3)[:size].clone()
    ids[2:3] = -1
    offsets = torch.cat([own.new_zeros(1), own[order].cumsum(0).int()])
    return sum(lengths[i % len(lengths)] for i in range(size)), {"state_ids": ids, "cu_seqlens": offsets}


def _delta_rule(lengths):
    def arguments(make, size):
        tokens, batch = _batch(make, size, lengths)
        return batch | {
            "out": make.output(tokens, 4, 48),
            "query": make.normal(tokens, 2, 32),
            "key": make.normal(tokens, 2, 32),
            "value": make.normal(tokens, 4, 48),
            "log_decay": -make.normal(tokens, 4, scale=0.1, dtype=torch.float32).abs(),
            "beta": make.normal(tokens, 4).sigmoid(),
            "state": make.normal(size + 3, 4, 32, 48, dtype=torch.float32),
            "max_seqlen": max(lengths),
            "scale": 0.25,
        }

    return arguments


def _raw_gates(make, size):
    arguments = _delta_rule((70, 1, 0, 3))(make, size)
    a, b = (make.normal(*arguments["beta"].shape) for _ in "ab")
    constants = {"a_log": make.normal(4, dtype=torch.float32) - 2, "dt_bias": make.normal(4)}
    return arguments | {"log_decay": a, "beta": b} | constants


def _conv(make, size):
    tokens, batch = _batch(make, size, (1, 2, 40, 5))
    return batch | {
        "out": make.output(tokens, 72),
        "x": make.normal(tokens, 72),
        "weight": make.normal(72, 4),
        "bias": make.normal(72),
        "state": make.normal(size + 3, 72, 4),
    }


DECODE = Case("gated_delta_rule", _delta_rule((1,)), "decode", size=6, matrix=True)
MIXED = Case("gated_delta_rule", _delta_rule((70, 1, 0, 20, 3, 33)), "mixed", size=6, matrix=True, rounds_state=True)
RAW = Case("gated_delta_rule", _raw_gates, "raw_gates", size=4, matrix=True, rounds_state=True)
CONV = Case("causal_conv1d", _conv, size=6)
CASES = [DECODE, MIXED, RAW, CONV]


def _entries(values):
    return lambda t: torch.tensor([values.get(i, old) for i, old in enumerate(t.tolist())], device=t.device)


def _wider(count):
    return lambda t: t[..., :1].expand(*t.shape[:-1], count)


T = torch.Tensor
FLOAT_NAMES = "float16, bfloat16 or float32"
HEAD_SIZES = "a multiple of 16 up to 256"
ONCE = "each slot at most once"
TOGETHER = "a tensor, since a_log and dt_bias go together"

BAD_CALLS = [
    BadCall(DECODE, {"query": lambda t: t.flatten(1)}, "query has shape [6, 64], but needs shape [T, Hk, K]"),
    BadCall(DECODE, {"query": T.double}, f"query has dtype float64, but needs {FLOAT_NAMES}"),
    BadCall(DECODE, {"query": lambda t: t[:, :0]}, "query has head count 0, but needs 1 to 1024"),
    BadCall(DECODE, {"query": _wider(24)}, f"query has head size 24, but needs {HEAD_SIZES}"),
    BadCall(DECODE, {"key": lambda t: t[1:]}, "key has shape [5, 2, 32], but needs shape [6, 2, 32]"),
    BadCall(DECODE, {"key": T.bfloat16}, "key has dtype bfloat16, but needs float16"),
    BadCall(DECODE, {"value": lambda t: t[1:]}, "value has shape [5, 4, 48], but needs shape [6, Hv, V]"),
    BadCall(DECODE, {"value": T.float}, "value has dtype float32, but needs float16"),
    BadCall(DECODE, {"value": lambda t: t[:, 1:]}, "value has head count 3, but needs a multiple of the 2 key heads"),
    BadCall(DECODE, {"value": _wider(272)}, f"value has head size 272, but needs {HEAD_SIZES}"),
    BadCall(DECODE, {"out": lambda t: t[..., :32]}, "out has shape [6, 4, 32], but needs shape [6, 4, 48]"),
    BadCall(DECODE, {"out": T.float}, "out has dtype float32, but needs float16"),
    BadCall(DECODE, {"log_decay": lambda t: t[:, :2]}, "log_decay has shape [6, 2], but needs shape [6, 4]"),
    BadCall(DECODE, {"beta": T.int}, "beta has dtype int32, but needs float16, bfloat16, float32 or float64"),
    BadCall(DECODE, {"state": lambda t: t.mT}, "state has shape [9, 4, 48, 32], but needs shape [slots, 4, 32, 48]"),
    BadCall(DECODE, {"state": T.half}, "state has dtype float16, but needs float32"),
    BadCall(DECODE, {"state_ids": T.float}, "state_ids has dtype float32, but needs int32 or int64"),
    BadCall(DECODE, {"state_ids": lambda t: t[None]}, "state_ids has shape [1, 6], but needs shape [B]"),
    BadCall(DECODE, {"state_ids": _wider(2**16)}, "state_ids has 65536 sequences, but needs at most 65535"),
    BadCall(DECODE, {"cu_seqlens": lambda t: t[1:]}, "cu_seqlens has shape [6], but needs shape [7]"),
    BadCall(DECODE, {"max_seqlen": -1}, "max_seqlen has value -1, but needs 0 or more"),
    BadCall(DECODE, {"scale": math.inf}, "scale has value inf, but needs a finite value"),
    BadCall(RAW, {"a_log": None}, f"a_log has value None, but needs {TOGETHER}"),
    BadCall(RAW, {"dt_bias": None}, f"dt_bias has value None, but needs {TOGETHER}"),
    BadCall(RAW, {"a_log": lambda t: t[1:]}, "a_log has shape [3], but needs shape [4]"),
    BadCall(RAW, {"dt_bias": T.int}, "dt_bias has dtype int32, but needs float16, bfloat16, float32 or float64"),
    BadCall(DECODE, {"state_ids": _entries({1: 9})}, "state_ids has value 9, but needs less than 9", True),
    BadCall(DECODE, {"state_ids": _entries({0: 0, 4: 0})}, f"state_ids has value 0 twice, but needs {ONCE}", True),
    BadCall(DECODE, {"cu_seqlens": _entries({1: 2})}, "cu_seqlens has length 2, but needs 0 to 1", True),
    BadCall(MIXED, {"cu_seqlens": _entries({2: 2**32})}, "cu_seqlens has value 4294967296, but needs 0 to 127", True),
    BadCall(MIXED, {"cu_seqlens": _entries({0: -40})}, "cu_seqlens has value -40, but needs 0 to 127", True),
    BadCall(MIXED, {"cu_seqlens": _entries({1: 60, 2: 9})}, "cu_seqlens has length -51, but needs 0 to 70", True),
    BadCall(CONV, {"x": lambda t: t[None]}, "x has shape [1, 51, 72], but needs shape [T, C]"),
    BadCall(CONV, {"x": T.double}, f"x has dtype float64, but needs {FLOAT_NAMES}"),
    BadCall(CONV, {"x": _wider(2**22)}, "x has 4194304 channels, but needs at most 2097152"),
    BadCall(CONV, {"out": lambda t: t[1:]}, "out has shape [50, 72], but needs shape [51, 72]"),
    BadCall(CONV, {"out": T.float}, "out has dtype float32, but needs float16"),
    BadCall(CONV, {"weight": lambda t: t[:, None]}, "weight has shape [72, 1, 4], but needs shape [72, W]"),
    BadCall(CONV, {"weight": _wider(9)}, "weight has width 9, but needs 1 to 8"),
    BadCall(CONV, {"bias": lambda t: t[1:]}, "bias has shape [71], but needs shape [72]"),
    BadCall(CONV, {"bias": T.int}, f"bias has dtype int32, but needs {FLOAT_NAMES}"),
    BadCall(CONV, {"state": lambda t: t.mT}, "state has shape [9, 4, 72], but needs shape [slots, 72, L]"),
    BadCall(CONV, {"state": T.float}, "state has dtype float32, but needs float16"),
    BadCall(CONV, {"state": lambda t: t[..., :2]}, "state has length 2, but needs 3 to 2146435071"),
    BadCall(CONV, {"activation": "gelu"}, "activation has value 'gelu', but needs 'silu' or None"),
    BadCall(CONV, {"state_ids": _entries({1: 2**32})}, "state_ids has value 4294967296, but needs less than 9", True),
    BadCall(CONV, {"cu_seqlens": _entries({6: 99})}, "cu_seqlens has value 99, but needs 0 to 51", True),
    BadCall(CONV, {"cu_seqlens": _entries({1: 50, 2: 3})}, "cu_seqlens has length -47, but needs 0 to 51", True),
]
