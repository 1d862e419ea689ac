"""Batches whose schedule follows their real lengths: mixed prefills, small uneven decodes and short prompts."""

from dataclasses import replace

import pytest

from support import Maker, assert_same_bits, matrix_dtypes
from support.attention import Instance, Problem, solve_and_check

GQA = {"heads": 32, "kv_heads": 8, "lse": True}
UNEVEN = {
    "a-prompt-and-a-long-row": Problem((600, 30000), (600, 1), head_size=128, **GQA),
    "a-long-chunk-among-prompts": Problem((200, 20000, 0, 9, 3000), (200, 70, 0, 9, 2), sinks=True, **GQA),
    "long-rows-in-a-window": Problem((9000, 300, 5000), (1, 300, 3), window_left=2000, page=None, **GQA),
    "no-row-is-long": Problem((100, 30, 250), (100, 1, 250), bound=50000, **GQA),
    "more-rows-than-threads": Problem((40,) * 150 + (9000,) + (7,) * 150, (20,) + (1,) * 300, heads=2, kv_heads=1),
    "decode-one-long": Problem((1000,) + (64,) * 15, head_size=128, **GQA),
    "decode-loose": Problem((256,) * 8, bound=4096, head_size=128, **GQA),
    "decode-every-cluster-size": Problem((70, 4000, 0, 900, 1900, 1, 800), bound=9000, head_size=128, **GQA),
    "decode-a-full-grid": Problem((1400,) * 9 + (30,) * 14, head_size=128, **GQA),
    "decode-32-sequences": Problem(tuple(range(5, 3200, 100)), heads=4, kv_heads=2),
    "decode-chunks": Problem((3000, 50, 700, 2), (4, 0, 1, 2), head_size=256, **GQA),
    "short-prompts": Problem((256,) * 16, (256,) * 16, page=None, **GQA),
    "short-ragged-prompts": Problem((200, 0, 333, 64, 1, 290), (200, 0, 300, 65, 1, 290), page=None, **GQA),
    "short-paged-prompts": Problem((200, 150, 512, 64), (200, 130, 170, 64), alibi=True, window_left=100, **GQA),
}
UNEVEN |= {
    f"{name}-{size}": replace(UNEVEN[name], head_size=size)
    for name, size in (("short-prompts", 128), ("short-ragged-prompts", 96), ("short-paged-prompts", 128))
}


@pytest.mark.parametrize("name", UNEVEN)
def test_uneven_batches_twice(cuda, name):
    for dtype in matrix_dtypes(cuda)[:2]:
        instance = Instance(Maker(cuda, dtype), UNEVEN[name])
        first = instance.run()
        instance.check(first)
        assert_same_bits(instance.run(), first)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "problem",
    [
        Problem((40, 1300), (40, 1), heads=1, kv_heads=1),
        Problem((2100, 30, 600), heads=1, kv_heads=1),
        Problem((70, 9) * 8, (17, 9) * 8, heads=8, kv_heads=8, page=None),
        Problem((70, 9) * 8, (17, 9) * 8, heads=8, kv_heads=8, head_size=128),
    ],
    ids=["mixed", "dealt-clusters", "short", "short-128"],
)
def test_each_schedule_on_a_small_problem(make, problem):
    solve_and_check(make, problem)
