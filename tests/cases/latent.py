"""Valid and bad calls of latent_attention."""

import math

import torch

from support.case import BadCall, Case
from support.latent import latent_arguments


def _case(variant, **shape):
    def arguments(make, size):
        # Seeds rotate the lengths, which keeps the shapes.
        lengths, turn = [(40, 9, 70)[b % 3] for b in range(size)], make.generator.initial_seed() % max(size, 1)
        built = latent_arguments(make, lengths[turn:] + lengths[:turn], bound=80, **shape)
        return built | {"cache": built["cache"].nan_to_num()}

    return Case("latent_attention", arguments, variant, size=3, matrix=True)


FEW_HEADS = _case("", heads=4, rank=64, rotary=16, page=16)
MANY_HEADS = _case("many-heads", heads=40, rank=512, rotary=64, page=64)
CASES = [FEW_HEADS, MANY_HEADS]


def _set(index, value):
    return lambda tensor: tensor.index_put(tuple(torch.tensor(i) for i in index), tensor.new_tensor(value))


def _shaped(*shape):
    return lambda tensor: tensor.new_zeros(1, 1, 1).expand(shape)


def _width(size):
    return lambda tensor: tensor.new_zeros(*tensor.shape[:-1], size)


RANKS, WIDTHS = "a multiple of 32 up to 512", "out's 64 plus a multiple of 16 up to 64"
_BAD_ARGUMENTS = [
    ({"query": lambda t: t[0]}, "query has shape [4, 80], but needs shape [B, H, R + P]"),
    ({"query": _shaped(2**22 + 1, 0, 80)}, "query has 4194305 sequences, but needs at most 4194304"),
    ({"query": _shaped(0, 2**16 + 1, 80)}, "query has 65537 heads, but needs at most 65536"),
    ({"out": lambda t: t[:, :3]}, "out has shape [3, 3, 64], but needs shape [3, 4, R]"),
    ({"out": torch.Tensor.bfloat16}, "out has dtype bfloat16, but needs float16"),
    *(({"out": _width(size)}, f"out has width {size}, but needs {RANKS}") for size in (0, 48, 544)),
    *(({"query": _width(size)}, f"query has width {size}, but needs {WIDTHS}") for size in (48, 72, 144)),
    ({"cache": lambda t: t[:, None]}, "cache has shape [11, 1, 16, 80], but needs shape [blocks, block_size, 80]"),
    ({"cache": torch.Tensor.bfloat16}, "cache has dtype bfloat16, but needs float16"),
    ({"cache": lambda t: t[:, :0]}, "cache has block size 0, but needs 1 to 2146435071"),
    ({"block_tables": torch.Tensor.float}, "block_tables has dtype float32, but needs int32 or int64"),
    ({"block_tables": lambda t: t[:2]}, "block_tables has shape [2, 5], but needs shape [3, pages]"),
    ({"seq_lens": torch.Tensor.short}, "seq_lens has dtype int16, but needs int32 or int64"),
    ({"seq_lens": lambda t: t[:2]}, "seq_lens has shape [2], but needs shape [3]"),
    ({"max_seq_len": -1}, "max_seq_len has value -1, but needs 0 or more"),
    ({"scale": math.nan}, "scale has value nan, but needs a finite value"),
]
_BAD_VALUES = [
    (FEW_HEADS, {"seq_lens": _set([1], -1)}, "seq_lens has value -1, but needs 0 to 80"),
    (FEW_HEADS, {"max_seq_len": 69}, "seq_lens has value 70, but needs 0 to 69"),
    (FEW_HEADS, {"block_tables": lambda t: t[:, :4]}, "seq_lens has value 70, but needs 0 to 64"),
    (FEW_HEADS, {"block_tables": _set([0, 2], 11)}, "block_tables has value 11, but needs 0 to 10"),
    (MANY_HEADS, {"seq_lens": _set([1], 2**31 - 1)}, "seq_lens has value 2147483647, but needs 0 to 80"),
    (MANY_HEADS, {"block_tables": _set([2, 0], -1)}, "block_tables has value -1, but needs 0 to 5"),
]
BAD_CALLS = [
    *(BadCall(FEW_HEADS, *row) for row in _BAD_ARGUMENTS),
    *(BadCall(*row, bad_value=True) for row in _BAD_VALUES),
]
