"""Valid and refused calls of sample."""

import torch

from support.case import BadCall, Case


def _greedy(make, rows):
    return {"logits": make.normal(rows, 5003, scale=4.0)}


def _drawn(make, rows):
    def between(low, high):
        return low + (high - low) * make.integers(0, 1000, rows, dtype=torch.float32) / 1000

    return _greedy(make, rows) | {
        "uniform": between(0, 1),
        "temperature": between(0.5, 1.5),
        "top_k": make.integers(1, 40, rows),
        "top_p": between(0.7, 1),
        "min_p": between(0, 0.02),
        "repetition_penalty": between(1, 1.3),
        "seen": make.integers(0, 2, rows, 5003, dtype=torch.bool),
    }


DRAWN = Case("sample", _drawn)
CASES = [DRAWN, Case("sample", _greedy, "greedy")]

T = torch.Tensor
SIZES = "but needs 1 to 4194304"

BAD_CALLS = [
    BadCall(DRAWN, {"logits": T.double}, "logits has dtype float64, but needs float16, bfloat16 or float32"),
    BadCall(DRAWN, {"logits": lambda t: t[0]}, "logits has shape [5003], but needs shape [B, V]"),
    BadCall(DRAWN, {"logits": lambda t: t[:, :0]}, f"logits has vocabulary size 0, {SIZES}"),
    BadCall(DRAWN, {"logits": lambda t: t[:, :1].expand(-1, 2**23)}, f"logits has vocabulary size 8388608, {SIZES}"),
    BadCall(
        DRAWN, {"logits": lambda t: t[0].expand(2**31, -1)}, "logits has 2147483648 rows, but needs at most 2146435071"
    ),
    BadCall(DRAWN, {"uniform": T.half}, "uniform has dtype float16, but needs float32"),
    BadCall(DRAWN, {"temperature": lambda t: t[0]}, "temperature has shape [], but needs shape [13]"),
    BadCall(DRAWN, {"top_k": T.float}, "top_k has dtype float32, but needs int32 or int64"),
    BadCall(DRAWN, {"top_k": lambda t: t[1:]}, "top_k has shape [12], but needs shape [13]"),
    BadCall(DRAWN, {"top_p": T.double}, "top_p has dtype float64, but needs float32"),
    BadCall(DRAWN, {"min_p": lambda t: t[:, None]}, "min_p has shape [13, 1], but needs shape [13]"),
    BadCall(DRAWN, {"repetition_penalty": T.int}, "repetition_penalty has dtype int32, but needs float32"),
    BadCall(DRAWN, {"seen": T.byte}, "seen has dtype uint8, but needs bool"),
    BadCall(DRAWN, {"seen": lambda t: t[:, 1:]}, "seen has shape [13, 5002], but needs shape [13, 5003]"),
    BadCall(DRAWN, {"seen": None}, "seen has value None, but needs a tensor beside repetition_penalty"),
]
