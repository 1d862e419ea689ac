"""Valid and refused calls of fetch_experts."""

import torch

from support.case import BadCall, Case

EXPERTS, LINES, PARTS = 40, 9, [64, 16, 32]
SIZE = sum(PARTS)


def _fetch(make, tokens):
    store, held = make.integers(0, 250, EXPERTS, SIZE, dtype=torch.uint8), make.permutation(EXPERTS)[:LINES]
    return {
        "out": make.integers(0, 250, EXPERTS * SIZE, dtype=torch.uint8),
        "cache": store[held],
        "table": torch.stack([held, make.integers(0, 5, LINES)]),
        "counts": make.integers(0, 100, 2),
        "store": store,
        "part_sizes": make.ints(PARTS),
        "ids": make.integers(0, EXPERTS, tokens, 2),
    }


FETCH = Case("fetch_experts", _fetch)
CASES = [FETCH]

T = torch.Tensor
INDEX = "has dtype float32, but needs int32 or int64"
PART = "but needs a multiple of 16 from 0 to 112"


def _rows(*shape):
    return lambda t: t[:1, :1].expand(shape)


def _sizes(*values):
    return {"part_sizes": lambda t: t.new_tensor(values)}


BAD_CALLS = [
    BadCall(FETCH, {"store": T.half}, "store has dtype float16, but needs uint8"),
    BadCall(FETCH, {"store": lambda t: t[0]}, "store has shape [112], but needs shape [E, B]"),
    BadCall(FETCH, {"store": lambda t: t[:, 8:]}, "store has shape [40, 104], but needs B to be a multiple of 16"),
    BadCall(FETCH, {"store": _rows(40, 2**31)}, "store has 2147483648 bytes an expert, but needs at most 2146435071"),
    BadCall(FETCH, {"out": T.int}, "out has dtype int32, but needs uint8"),
    BadCall(FETCH, {"out": lambda t: t[1:]}, "out has shape [4479], but needs shape [4480]"),
    BadCall(FETCH, {"cache": T.half}, "cache has dtype float16, but needs uint8"),
    BadCall(FETCH, {"cache": lambda t: t[:, 16:]}, "cache has shape [9, 96], but needs shape [C, 112]"),
    BadCall(FETCH, {"cache": lambda t: t.new_zeros(4097, SIZE)}, "cache has 4097 lines, but needs at most 4096"),
    BadCall(FETCH, {"table": T.float}, f"table {INDEX}"),
    BadCall(FETCH, {"table": lambda t: t[:, 1:]}, "table has shape [2, 8], but needs shape [2, 9]"),
    BadCall(FETCH, {"counts": T.float}, f"counts {INDEX}"),
    BadCall(FETCH, {"counts": lambda t: t[1:]}, "counts has shape [1], but needs shape [2]"),
    BadCall(FETCH, {"part_sizes": T.float}, f"part_sizes {INDEX}"),
    BadCall(FETCH, {"part_sizes": lambda t: t.repeat(11)}, "part_sizes has length 33, but needs 1 to 32"),
    BadCall(FETCH, {"ids": T.float}, f"ids {INDEX}"),
    BadCall(FETCH, {"ids": T.flatten}, "ids has shape [26], but needs shape [T, k]"),
    BadCall(FETCH, _sizes(64, 8, 40), f"part_sizes has value 8, {PART}", bad_value=True),
    BadCall(FETCH, _sizes(64, -16, 64), f"part_sizes has value -16, {PART}", bad_value=True),
    BadCall(FETCH, _sizes(64, 2**30, 32), f"part_sizes has value 1073741824, {PART}", bad_value=True),
    BadCall(FETCH, _sizes(64, 64, 32), "part_sizes has sum 160, but needs 112, the bytes of an expert", bad_value=True),
]
