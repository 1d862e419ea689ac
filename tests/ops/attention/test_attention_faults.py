"""Ways in which attention kernels have failed their users, each on a small input with a known answer."""

import warnings
from dataclasses import replace

import pytest
import torch

import ex_kernels
from support import Guarded, Maker, assert_same_bits, tier
from support.attention import TALL, Instance, Problem
from support.case import tensors_of
from support.memory import WILD_INTEGER
from support.process import run_python

FORMS = {
    "decode": Problem(keys=(70, 1500, 9)),
    "packed": Problem(queries=(70, 140, 9), keys=(70, 200, 9), page=None),
    "paged": Problem(queries=(70, 140, 9), keys=(70, 200, 9)),
    "tall": Problem(queries=(70, 140, 9), keys=(70, 200, 9), page=None, **TALL),
    "chunk": Problem(queries=(2, 4, 3), keys=(70, 1500, 9)),
}


def assert_rows_are(out, values):
    expected = torch.tensor(values, dtype=out.dtype, device=out.device).view(-1, 1, 1).expand_as(out)
    assert torch.equal(out, expected), f"first elements: {out[:, 0, 0].tolist()}"


@pytest.mark.parametrize("page", [None, 16])
def test_head_size_256_fits_in_shared_memory(make, page):
    out = Instance(make, Problem(queries=(129,), keys=(129,), head_size=256, page=page), ramp=True).run()
    assert_rows_are(out, [(i + 2) / 2 for i in range(129)])


def test_a_context_longer_than_shared_memory(make):
    instance = Instance(make, Problem(keys=(70000,), heads=1, kv_heads=1))
    instance.query.zero_()
    instance.value[:35000], instance.value[35000:] = 0, 2
    assert_rows_are(instance.run(), [1])


def test_dead_slots_and_table_entries_may_hold_anything(make):
    key_cache, value_cache = (make.output(4, 1, 16, 64) for _ in range(2))
    key_cache[3], key_cache[1, :, 0] = 1, 1
    value_cache[3], value_cache[1, :, 0] = make.floats(range(1, 17))[:, None], 17
    query, tables = make.full(0, 1, 2, 64), make.ints([[3, 1, -1]])
    decoded, prefilled = make.output(1, 2, 64), make.output(1, 2, 64)
    ex_kernels.paged_attention(decoded, query, key_cache, value_cache, 1, 0.125, tables, make.ints([17]), 16, 48)
    ex_kernels.flash_attn_prefill(
        query, key_cache, value_cache, prefilled, tables, make.ints([0, 1]), make.ints([0, 17]), 1, 48, 0.125, True
    )
    assert_rows_are(torch.cat([decoded, prefilled]), [9, 9])


def test_padding_rows_of_a_graph_are_zero(make):
    assert_rows_are(Instance(make, Problem(keys=(5, 17, 1, 0)), ramp=True).run(), [3, 9, 1, 0])


@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize(("queries", "keys", "rows"), [(2, 5, [2.5, 3]), (5, 2, [0, 0, 0, 1, 1.5])])
def test_the_causal_mask_is_at_the_bottom_right(make, page, queries, keys, rows):
    assert_rows_are(Instance(make, Problem(queries=(queries,), keys=(keys,), page=page), ramp=True).run(), rows)


@pytest.mark.parametrize(("queries", "page"), [(None, 16), ((1,), 16), ((1,), None), ((200,), None)])
@pytest.mark.parametrize("scale", [None, 1.0])
def test_very_negative_scores_still_beat_the_mask(make, queries, page, scale):
    instance = Instance(make, Problem(queries=queries, keys=(2,), head_size=128, page=page, causal=False, scale=scale))
    instance.query.fill_(100)
    instance.key.fill_(-100)
    instance.value[0], instance.value[1] = 1, 3
    assert_rows_are(instance.run(), [2] * len(instance.query))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("size", "scale"), [(12288, None), (2304, 0.3), (1536, 0.3), (0.75, 1e7), (3, 1e20)])
def test_huge_scores_keep_their_weight(device, matrix_dtype, form, sign, size, scale):
    """Key 5 wins by far, and the rounding of its score alone is beyond the range of exp."""
    instance = Instance(Maker(device, matrix_dtype), replace(FORMS[form], causal=False, scale=scale))
    winners = [first + 5 for first in instance.cu_k[:-1]]
    instance.query.fill_(sign * size)
    instance.key.fill_(size * (1 - sign / 3))
    instance.key[winners], instance.value[winners] = size, 7
    torch.testing.assert_close(instance.run(), torch.full_like(instance.query, 7), rtol=1e-2, atol=0)


@pytest.mark.parametrize("form", FORMS)
def test_values_at_the_top_of_the_range_do_not_overflow(make, form):
    instance = Instance(make, FORMS[form])
    instance.query.zero_()
    instance.value.fill_(60000)
    assert_rows_are(instance.run(), [60000] * len(instance.query))


@pytest.mark.parametrize("form", FORMS)
def test_a_sink_far_above_the_scores_takes_all_the_weight(make, form):
    instance = Instance(make, replace(FORMS[form], sinks=True))
    instance.sinks.fill_(1000)
    assert_rows_are(instance.run(), [0] * len(instance.query))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("causal", [True, False])
def test_nan_stays_in_its_sequence(make, form, causal):
    instance = Instance(make, replace(FORMS[form], causal=causal))
    clean = instance.run()
    queries, keys = slice(*instance.cu_q[1:3]), slice(*instance.cu_k[1:3])
    instance.query[queries], instance.key[keys], instance.value[keys] = torch.nan, torch.nan, torch.inf
    out = instance.run()
    out[queries] = clean[queries]
    assert_same_bits(out, clean)


@pytest.mark.parametrize("queries", [None, (0, 3)], ids=["decode", "prefill"])
def test_a_cache_without_blocks(make, queries):
    instance = Instance(make, Problem(queries=queries, keys=(0, 0)))
    arguments = instance.arguments()
    arguments |= {name: tensor[:0] for name, tensor in arguments.items() if name.startswith(("key", "value"))}
    instance.check(instance.run(arguments | {"block_tables": arguments["block_tables"][:, :0]}))


def test_queries_keys_and_values_cut_from_one_projection(make):
    qkv, cu = make.normal(5, 768), make.ints([0, 5])
    views = [t.unflatten(1, (-1, 128)) for t in qkv.split([512, 128, 128], dim=1)]
    before, out, expected = qkv.clone(), Guarded(make.output(5, 4, 128), "padded"), make.output(5, 4, 128)
    ex_kernels.flash_attn_prefill(*views, out.view, None, cu, cu, 5, 5, 0.1, True)
    ex_kernels.flash_attn_prefill(*(t.contiguous() for t in views), expected, None, cu, cu, 5, 5, 0.1, True)
    assert not expected.isnan().any()
    assert_same_bits([out.view, qkv], [expected, before])
    out.assert_intact()


@pytest.mark.parametrize("form", ["packed", "paged"])
def test_head_major_queries_and_output(make, form):
    instance = Instance(make, FORMS[form])
    arguments = instance.arguments()
    names = ("query", "out", "key", "value") if form == "packed" else ("query", "out")
    arguments |= {name: arguments[name].transpose(0, 1).contiguous().transpose(0, 1) for name in names}
    instance.check(instance.run(arguments))


@pytest.mark.parametrize("form", ["decode", "packed", "paged"])
def test_keys_and_values_with_different_strides_or_none(make, form):
    instance = Instance(make, replace(FORMS[form], token_major=True))
    instance.key[:, 1] = instance.key[:, 0]
    arguments = instance.arguments()
    name = "key_cache" if form == "decode" else "key"
    arguments[name] = arguments[name][:, :1].contiguous().expand_as(arguments[name])
    instance.check(instance.run(arguments))


@pytest.mark.parametrize("form", ["decode", "paged", "chunk"])
def test_a_token_major_cache_is_not_copied(cuda, form):
    instance = Instance(Maker(cuda), replace(FORMS[form], token_major=True))
    arguments = instance.arguments()
    for name in [name for name in arguments if name.startswith(("key", "value"))]:
        cache = arguments[name]
        large = cache.new_empty(16384, 16, 2, 64).transpose(1, 2)
        large[: len(cache)] = cache
        arguments[name] = large
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if tier(cuda) == "torch" else "error")
        out = instance.run(arguments)
    assert torch.cuda.max_memory_allocated() - before < large.nbytes
    instance.check(out)


DECODE_TWICE = """
import warnings, torch, ex_kernels
cache = torch.ones(1, 1, 64, 16, dtype=torch.float16, device="cuda").mT
query, ones = cache[0, :, :1].contiguous(), torch.ones(1, dtype=torch.int32, device="cuda")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        ex_kernels.paged_attention(query.clone(), query, cache.contiguous(), cache, 1, 1.0, ones[None] - 1, ones, 16, 1)
print(*(warning.message for warning in caught), sep="\\n")
"""


@pytest.mark.slow
def test_a_copy_of_a_cache_warns_once(cuda):
    if tier(cuda) == "torch":
        pytest.skip("the torch tier gathers from any layout")
    (warning,) = run_python("-c", DECODE_TWICE).splitlines()
    assert warning.startswith("paged_attention: value_cache is copied on every call")


def _spoiled(tensor, value):
    tensor = tensor.clone()
    tensor[1] = value
    return tensor


@pytest.mark.sanitize
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_bad_values_stay_in_bounds(cuda, form, index):
    """Without EX_KERNELS_CHECK. A stray read would find NaN or fault; a stray write would break a guard."""
    problem = replace(FORMS[form], index=index, kv_starts=(0, 0, 0), heads=2, kv_heads=1)
    instance = Instance(Maker(cuda), problem)
    valid = instance.arguments()
    floats = {name: Guarded(t.nan_to_num()) for name, t in tensors_of(valid).items() if t.is_floating_point()}
    valid |= {name: guarded.view for name, guarded in floats.items()}
    limits = torch.iinfo(index)
    for name in tensors_of(valid).keys() - floats.keys():
        for value in (-1, limits.min, limits.max, 2000 if index == torch.int32 else WILD_INTEGER):
            out = instance.run(valid | {name: _spoiled(valid[name], value)})
            assert out.isfinite().all(), f"{name}[1] = {value}"
    understated = {name: 3 for name in valid if name.startswith("max_seq")}
    assert instance.run(valid | understated).isfinite().all()
    for guarded in floats.values():
        guarded.assert_intact()
    instance.check(instance.run())
