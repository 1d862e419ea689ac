"""Contexts that are split among blocks, batches that fill the GPU, and graphs that meet new lengths."""

from dataclasses import replace

import pytest
import torch

from support import Maker, assert_same_bits, matrix_dtypes, tier
from support.attention import Instance, Problem, solve_and_check
from support.case import tensors_of

WIDE = {"heads": 8, "kv_heads": 2, "head_size": 128}
RAGGED = (500,) * 9 + (32000,) + (500, 0, 1) * 7
LONG = {
    "decode-one": Problem(keys=(32768,), **WIDE),
    "decode-odd": Problem(keys=(10007, 4099), **WIDE, sinks=True),
    "decode-ragged": Problem(keys=RAGGED, **WIDE),
    "decode-loose": Problem(keys=(1000, 17, 0), bound=131072, **WIDE),
    "decode-d256": Problem(keys=(9001, 333), heads=16, kv_heads=2, head_size=256),
    "decode-wide-group": Problem(keys=(6001,), heads=40, kv_heads=1),
    "decode-window": Problem(keys=(20000, 4097, 100), window_left=4095, **WIDE),
    "decode-padded": Problem(keys=(20000, 9000, 9000), kv_starts=(19990, 9000, 4500), sinks=True),
    "decode-alibi": Problem(keys=(20000,), alibi=True, softcap=5.0),
    "decode-dense": Problem(keys=(5000, 1234), page=5000, **WIDE),
    "decode-many-heads": Problem(keys=(700, 1, 129, 2048, 33) * 3, heads=64, kv_heads=32),
    "chunk-4": Problem(queries=(4,), keys=(16384,), **WIDE),
    "chunk-33": Problem(queries=(33, 2), keys=(9001, 40), heads=6, kv_heads=2, head_size=256, sinks=True),
    "chunk-512": Problem(queries=(512,), keys=(16384,), heads=4, kv_heads=1, head_size=128),
    "chunk-window": Problem(queries=(5, 9), keys=(16000, 7000), window_left=3000, kv_starts=(0, 6000), alibi=True),
    "chunk-packed": Problem(queries=(3, 8), keys=(9000, 5001), page=None, causal=False, **WIDE),
    "chunk-loose": Problem(queries=(4, 1), keys=(8000, 3), bound=131072, **WIDE),
    "mixed": Problem(queries=(1, 1, 700, 1, 4, 1), keys=(3000, 20, 1500, 9000, 4, 1), **WIDE),
    "prefill-d64": Problem(queries=(2100, 515), keys=(2100, 515), page=None),
    "prefill-d128": Problem(queries=(1500, 129, 1025), keys=(1500, 129, 1025), page=None, heads=32, head_size=128),
    "prefill-d256": Problem(queries=(1300, 900), keys=(1300, 900), page=None, heads=16, head_size=256),
    "prefill-paged": Problem(queries=(1100, 700), keys=(1500, 700), heads=24, kv_heads=8, head_size=128),
    "prefill-window": Problem(queries=(3000,), keys=(3000,), page=None, window_left=700, head_size=128),
    "prefill-full": Problem(queries=(1111, 300), keys=(2222, 100), page=None, causal=False, head_size=128),
    "prefill-short-keys": Problem(queries=(1500,), keys=(200,), page=None, **WIDE),
}


@pytest.mark.parametrize("name", LONG)
def test_long_problems_twice(cuda, name):
    for dtype in matrix_dtypes(cuda)[:2]:
        instance = Instance(Maker(cuda, dtype), LONG[name])
        first = instance.run()
        instance.check(first)
        assert_same_bits(instance.run(), first)


@pytest.mark.parametrize("queries", [None, (300, 2)], ids=["decode", "prefill"])
def test_several_tiles_of_keys(make, queries):
    solve_and_check(make, Problem(queries=queries, keys=(3100, 2050), window_left=2500, sinks=True))


@pytest.mark.parametrize(("queries", "page"), [(None, 16), (2, 16), (2, None), (19, None)])
@pytest.mark.parametrize("batch", [300, 1100])
def test_many_ragged_sequences(cuda, batch, queries, page):
    keys = tuple(19 + (b * 37) % 180 for b in range(batch))
    problem = Problem(keys=keys, queries=queries and (queries,) * batch, page=page, heads=2, kv_heads=1)
    out = Instance(Maker(cuda), problem, ramp=True).run()
    visible = torch.tensor(keys, device=cuda)[:, None] + torch.arange(1 - (queries or 1), 1, device=cuda)
    assert torch.equal(out, ((visible + 1) / 2).half().view(-1, 1, 1).expand_as(out))


@pytest.mark.parametrize("page", [None, 5])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_a_large_batch_in_wide_groups_under_a_loose_bound(cuda, head_size, page):
    """Each block of the grid takes many works in turn, some of which have no keys."""
    keys, queries = (700, 0, 181, 1, 386, 3, 558) * 43, (21, 17, 60, 1, 60, 0, 47) * 43
    problem = Problem(keys, queries, heads=60, kv_heads=3, head_size=head_size, page=page, softcap=3.0, bound=21000)
    instance = Instance(Maker(cuda), problem)
    period = Instance(Maker(cuda), replace(problem, keys=keys[:7], queries=queries[:7]))
    instance.query, instance.key, instance.value = (
        t.repeat(43, 1, 1) for t in (period.query, period.key, period.value)
    )
    out = instance.run().unflatten(0, (43, -1))
    period.check(out[0])
    assert (out - out[0]).abs().max() < 4e-3


@pytest.mark.parametrize("op", ["decode", "prefill"])
def test_more_sequences_than_a_grid_has_rows(cuda, op):
    batch, make = 66000, Maker(cuda)
    query, key, value, out = (make.normal(batch, 1, 8) for _ in range(4))
    rows = torch.arange(batch + 1, device=cuda, dtype=torch.int32)
    if op == "decode":
        caches = key[:, :, None], value[:, :, None]
        torch.ops.ex.paged_attention(out, query, *caches, 1, 1.0, rows[:-1, None], rows.diff(), 1, 1)
    elif tier(cuda) in ("torch", "portable"):
        pytest.skip("this tier's prefill has no grid, and loops over sequences")
    else:
        torch.ops.ex.flash_attn_prefill(query, key, value, out, None, rows, rows, 1, 1, 1.0, True)
    assert_same_bits(out, value)


REPLAYS = {
    "decode": [{"keys": k} for k in [(3000, 3000, 3000), (8999, 1, 0), (17, 983, 8000)]],
    "chunk": [
        {"queries": (4, 4, 4), "keys": (3000, 3000, 3000)},
        {"queries": (1, 0, 11), "keys": (8980, 0, 20)},
    ],
    "prefill": [
        {"queries": (200, 200, 200), "keys": (300, 300, 300)},
        {"queries": (599, 0, 1), "keys": (599, 1, 300)},
        {"queries": (3, 300, 297), "keys": (500, 100, 300)},
    ],
}


@pytest.mark.parametrize(("form", "page"), [("decode", 16), ("chunk", 16), ("prefill", 16), ("prefill", None)])
def test_a_graph_follows_new_lengths(cuda, form, page):
    if tier(cuda) in ("torch", "portable") and form != "decode":
        pytest.skip("this tier reads a prefill's lengths on the host")
    base = Problem(keys=(), page=page, bound=9000, **WIDE)
    instances = [Instance(Maker(cuda, seed=i), replace(base, **change)) for i, change in enumerate(REPLAYS[form])]
    static = instances[0].arguments()
    static["query"] = static["query"].clone()
    instances[0].run(static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        instances[0].run(static)
    for instance in instances[::-1]:
        for name, tensor in tensors_of(instance.arguments()).items():
            static[name].copy_(tensor)
        graph.replay()
        instance.check(static["out"])
        if tier(cuda) != "torch":  # which tiles the keys by their real lengths outside a graph
            assert_same_bits(static["out"], instance.run())


def test_memory_does_not_grow_with_the_square_of_the_length(cuda):
    length = 16384
    instance = Instance(Maker(cuda), Problem(queries=(length,), keys=(length,), page=None, heads=2, kv_heads=1))
    arguments = instance.arguments()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = instance.run(arguments)
    assert torch.cuda.max_memory_allocated() - before < length**2 // 2
    assert_same_bits(out[0], instance.value[0].expand(2, -1).contiguous())


@pytest.mark.huge
@pytest.mark.parametrize("form", ["decode", "paged", "packed"])
def test_offsets_beyond_32_bits(cuda, form):
    """The same problem, with every tensor's rows or blocks spread over more than 2**31 elements."""
    problem = Problem(keys=(150, 70), queries=None if form == "decode" else (130, 70), head_size=128)
    instance = Instance(Maker(cuda), replace(problem, page=None if form == "packed" else 16))
    arguments = instance.arguments()
    names = ["out", "query", *(("key_cache", "value_cache") if form == "decode" else ("key", "value"))]
    span, slot = 2**31 + 2**30, 2**13
    storage = torch.empty(span + 4 * slot, dtype=torch.float16, device=cuda)
    for i, name in enumerate(names):
        dense = arguments[name]
        # Each tensor keeps to its own quarter of every 4 * slot elements.
        step = span // (len(dense) - 1) // (4 * slot) * (4 * slot)
        arguments[name] = storage.as_strided(dense.shape, (step, *dense.stride()[1:]), i * slot).copy_(dense)
    instance.check(instance.run(arguments))


@pytest.mark.parametrize(
    ("keys", "window_left"), [((8192,) + (64,) * 15, -1), (tuple(range(256, 8192, 512)), 127)], ids=["ragged", "window"]
)
def test_the_torch_tier_works_only_on_the_keys_that_are_seen(keys, window_left):
    instance = Instance(Maker("cpu"), Problem(keys=keys, window_left=window_left, heads=2, kv_heads=1, head_size=8))
    arguments = instance.arguments()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True) as profile:
        out = instance.run(arguments)
    instance.check(out)
    seen = sum(keys) if window_left < 0 else len(keys) * (window_left + 1)
    needed = seen * 2 * 8 * 4  # heads, head size, and a multiplication and an addition in each of two products
    assert needed <= sum(event.flops for event in profile.events() if event.name == "aten::bmm") <= 2 * needed
