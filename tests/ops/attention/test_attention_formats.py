"""Wide heads, narrow values and the 8-bit cache, against float64."""

import warnings
from dataclasses import replace

import pytest
import torch

import ex_kernels
from support import Maker, assert_same_bits, tier
from support.attention import E4M3, Instance, Problem, solve_and_check

SMALL = {"heads": 2, "kv_heads": 1}
FORMS = {
    "decode": Problem(keys=(1, 0, 65, 700), **SMALL),
    "packed": Problem(queries=(1, 0, 70, 3), keys=(1, 5, 150, 0), page=None, **SMALL),
    "paged": Problem(queries=(1, 0, 70, 3), keys=(1, 5, 150, 0), **SMALL),
    "split": Problem(queries=(9,), keys=(1100,), **SMALL),
}
SCALES = (0.013, 0.021)
every_form = pytest.mark.parametrize("form", FORMS)


@every_form
@pytest.mark.parametrize("sizes", [(192, 128), (512, 512)], ids=str)
def test_tuned_sizes(device, matrix_dtype, form, sizes):
    problem = replace(FORMS[form], head_size=sizes[0], value_size=sizes[1], lse=True)
    solve_and_check(Maker(device, matrix_dtype), problem)


@every_form
@pytest.mark.parametrize(
    "sizes", [(64, 8), (128, 72), (136, 120), (192, 136), (264, 264), (392, 128), (504, 328)], ids=str
)
def test_other_sizes(make, form, sizes):
    solve_and_check(make, replace(FORMS[form], head_size=sizes[0], value_size=sizes[1]))


@every_form
@pytest.mark.parametrize("head_size", [64, 128, 256, 512])
def test_an_8_bit_cache(device, matrix_dtype, form, head_size):
    solve_and_check(Maker(device, matrix_dtype), replace(FORMS[form], head_size=head_size, cache_scales=SCALES))


@every_form
@pytest.mark.parametrize("sizes", [(16, 16), (96, 80), (192, 128), (400, 272)], ids=str)
def test_an_8_bit_cache_with_every_feature(make, form, sizes):
    features = {"window_left": 300, "alibi": True, "softcap": 3.0, "sinks": True, "token_major": True, "lse": True}
    problem = replace(FORMS[form], head_size=sizes[0], value_size=sizes[1], cache_scales=SCALES, **features)
    solve_and_check(make, replace(problem, heads=6, kv_heads=2, page=problem.page and 5))


@pytest.mark.parametrize("queries", [None, (40, 3)], ids=["decode", "prefill"])
def test_8_bit_rows_that_are_not_whole_chunks(make, queries):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is copied on every call")
        solve_and_check(make, Problem((70, 9), queries, head_size=72, value_size=40, cache_scales=SCALES))


def _every_code(device):
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    return codes.masked_fill(codes % 128 == 127, 0).view(E4M3)


@pytest.mark.parametrize("heads", [1, 17], ids=["decode-kernel", "prefill-kernel"])
def test_every_code_is_read_exactly(device, matrix_dtype, heads):
    """Sequence b has one key, and a query that picks its column b: so the score is that code, and so is the output."""
    make, codes = Maker(device, matrix_dtype), _every_code(device)
    cache = codes.view(1, 1, 1, 256)
    query = torch.eye(256, device=device, dtype=matrix_dtype)[:, None].repeat(1, heads, 1)
    out, lse = make.output(256, heads, 256), make.output(256, heads, dtype=torch.float32)
    tables, lengths = make.ints([[0]] * 256), make.ints([1] * 256)
    ex_kernels.paged_attention(out, query, cache, cache, 1, 1.0, tables, lengths, 1, 1, v_scale=0.25, lse=lse)
    assert torch.equal(out.float(), (codes.float() / 4).expand_as(out))
    torch.testing.assert_close(lse, codes.float()[:, None].expand_as(lse), rtol=1e-6, atol=1e-6)


def _nearest_codes(values):
    """By search among all finite codes; of two that are equally near, the even one."""
    sizes = torch.arange(127, dtype=torch.uint8).view(E4M3).double()
    order = torch.cat([torch.arange(0, 127, 2), torch.arange(1, 127, 2)])
    nearest = order[(values.abs().clamp_max(448)[..., None] - sizes[order]).abs().argmin(-1)]
    return (nearest + 128 * values.signbit()).to(torch.uint8)


@pytest.mark.sanitize
@pytest.mark.parametrize("head_size", [64, 7])
def test_writes_round_to_the_nearest_code_and_saturate(device, dtype, head_size):
    make, sizes = Maker(device, dtype), torch.arange(127, dtype=torch.uint8).view(E4M3).float()
    middles = (sizes[1:] + sizes[:-1]) / 2
    edges = torch.cat([sizes, middles, middles * 1.01, middles * 0.99, torch.tensor([464, 480, 3e3, torch.inf, 1e-6])])
    rows = torch.cat([edges, -edges]).repeat(head_size).view(-1, 1, head_size).to(dtype).to(device)
    key, value = rows * 4, rows[..., : head_size // 2 + 1 & ~1] / 2
    caches = [make.output(len(rows) + 1, 1, 1, t.shape[2], dtype=E4M3) for t in (key, value)]
    slots = torch.arange(len(rows), device=device)
    ex_kernels.reshape_and_cache(key, value, *caches, slots, 4.0, 0.5)
    for cache, written, scale in zip(caches, (key, value), (4.0, 0.5), strict=True):
        assert_same_bits(cache[:-1, :, 0].view(torch.uint8), _nearest_codes(written.cpu().double() / scale))
        assert cache[-1].float().isnan().all()


def test_writes_divide_by_any_scale_and_keep_nan(make):
    rows, cache = make.normal(32, 2, 64), make.output(2, 2, 16, 64, dtype=E4M3)
    rows[3, 1, 5] = torch.nan
    ex_kernels.write_cache(rows, cache, make.ints(range(32)), 0.013)
    stored = cache.view(torch.uint8).transpose(1, 2).flatten(0, 1).cpu()
    assert stored[3, 1, 5] % 128 == 127
    stored[3, 1, 5] = 0
    assert_same_bits(stored, _nearest_codes((rows.cpu().double().nan_to_num() / torch.tensor(0.013)).float().double()))


def test_a_cache_of_narrow_values(make):
    key, value, slots = make.normal(9, 2, 192), make.normal(9, 2, 128), make.permutation(16)[:9]
    caches = [make.output(1, 2, 16, size) for size in (192, 128)]
    ex_kernels.reshape_and_cache(key, value, *caches, slots)
    assert_same_bits([cache[0].transpose(0, 1)[slots] for cache in caches], [key, value])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "change",
    [
        {"head_size": 192, "value_size": 128},
        {"head_size": 504},
        *({"head_size": size, "cache_scales": SCALES} for size in (48, 128, 256, 512)),
    ],
    ids=lambda change: "-".join(map(str, change.values())),
)
@pytest.mark.parametrize("queries", [None, (70, 3)], ids=["decode", "prefill"])
def test_each_instance_on_a_small_problem(make, queries, change):
    solve_and_check(make, Problem((300, 3), queries, lse=True, **SMALL, **change))


@pytest.mark.parametrize("queries", [None, (300, 1)], ids=["decode", "prefill"])
@pytest.mark.parametrize(("head_size", "scales"), [(512, None), (512, SCALES), (128, SCALES), (64, SCALES)])
def test_long_contexts_twice(cuda, queries, head_size, scales):
    problem = Problem((2500, 20000), queries, heads=8, head_size=head_size, cache_scales=scales, lse=True)
    instance = Instance(Maker(cuda), problem)
    first = instance.run()
    instance.check(first)
    assert_same_bits(instance.run(), first)


def test_an_8_bit_cache_is_not_copied(cuda):
    if tier(cuda) == "torch":
        pytest.skip("the torch tier widens a tile of keys at a time")
    instance = Instance(Maker(cuda), Problem((40000,), head_size=128, cache_scales=SCALES))
    arguments = instance.arguments()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = instance.run(arguments)
    assert torch.cuda.max_memory_allocated() - before < arguments["key_cache"].numel() // 4
    instance.check(out)
