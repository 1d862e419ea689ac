"""Decode and prefill against float64, over shapes and features. Each shape sits on, or beside, an edge of a tile."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import Maker, matrix_dtypes
from support.attention import TALL, Instance, Problem, solve_and_check

FORMS = {
    "decode": Problem(keys=(1, 0, 63, 64, 65, 300, 1100)),
    "packed": Problem(queries=(1, 64, 0, 129, 257, 70, 3), keys=(1, 64, 5, 129, 300, 33, 0), page=None),
    "paged": Problem(queries=(1, 64, 0, 129, 257, 70, 3), keys=(1, 64, 5, 129, 300, 33, 0)),
    "chunk": Problem(queries=(4, 1, 2, 0, 3, 5, 4), keys=(4, 17, 1, 9, 129, 300, 1100)),
}
STARTS = (0, 3, 64, 17, 130, 32, 700)
FEATURES = {
    "window-0": {"window_left": 0},
    "window-37": {"window_left": 37},
    "window-128": {"window_left": 128},
    "window-huge": {"window_left": 2**40},
    "left-padding": {"kv_starts": STARTS},
    "alibi": {"alibi": True},
    "softcap": {"softcap": 1.5},
    "softcap-50": {"softcap": 50.0, "scale": 1.0},
    "sinks": {"sinks": True},
    "peaked": {"scale": 4.0},
    "zero-scale": {"scale": 0.0},
    "negative-scale": {"scale": -0.2},
    "loose-bound": {"bound": 40000},
    "token-major": {"token_major": True},
    "int64": {"index": torch.int64, "kv_starts": STARTS},
    "all": {"window_left": 150, "kv_starts": STARTS, "alibi": True, "softcap": 3.0, "sinks": True},
}
every_form = pytest.mark.parametrize("form", FORMS)


@every_form
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_tuned_head_sizes(device, matrix_dtype, form, head_size):
    solve_and_check(Maker(device, matrix_dtype), replace(FORMS[form], head_size=head_size))


@every_form
@pytest.mark.parametrize("head_size", [8, 40, 72, 96, 136, 248])
def test_other_head_sizes(make, form, head_size):
    solve_and_check(make, replace(FORMS[form], head_size=head_size, heads=2, kv_heads=1))


@every_form
@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(1, 1), (3, 3), (6, 2), (14, 2), (16, 2), (16, 1), (17, 1), (64, 2), (71, 1), (130, 1)]
)
def test_head_ratios(make, form, heads, kv_heads):
    problem = replace(FORMS[form], heads=heads, kv_heads=kv_heads, alibi=True, sinks=True)
    if heads > 8 and form in ("packed", "paged"):
        problem = replace(problem, queries=(1, 9, 67), keys=(1, 70, 67))
    solve_and_check(make, problem)


@pytest.mark.parametrize("form", ["decode", "paged", "chunk"])
@pytest.mark.parametrize("page", [1, 3, 8, 24, 64, 256, 1100])
def test_page_sizes(make, form, page):
    solve_and_check(make, replace(FORMS[form], page=page, head_size=128, heads=2, kv_heads=2))


@every_form
@pytest.mark.parametrize("feature", FEATURES)
def test_features(make, form, feature):
    solve_and_check(make, replace(FORMS[form], **FEATURES[feature]))


@pytest.mark.parametrize("form", ["packed", "paged"])
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("shape", [{"head_size": 128}, TALL | {"heads": 128, "kv_heads": 8}], ids=["short", "tall"])
def test_features_of_prefill_at_head_size_128(cuda, form, feature, shape):
    solve_and_check(Maker(cuda), replace(FORMS[form], **shape | FEATURES[feature]))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param({"page": None}, marks=pytest.mark.sanitize),
        pytest.param({"page": 5, "head_size": 96, "value_size": 72, "lse": True}, marks=pytest.mark.sanitize),
        pytest.param({"cache_scales": (0.013, 0.021)}, marks=pytest.mark.sanitize),
        {"queries": (1100, 3), "keys": (1200, 3), "causal": False, "window_left": 70, "window_right": 9},
        {"queries": (64,), "keys": (9000,), "scale": 1.0},
        {"queries": (300, 1), "keys": (300, 9000), "margin": 5},
        {"queries": (700,), "keys": (33,)},
    ],
    ids=["packed", "padded", "8-bit", "windows", "split", "uneven", "rows-without-keys"],
)
def test_tall_tiles(cuda, change):
    solve_and_check(Maker(cuda), replace(Problem(queries=(131, 3), keys=(200, 3), **TALL), **change))


@pytest.mark.parametrize("form", ["packed", "paged", "chunk"])
@pytest.mark.parametrize(("left", "right"), [(-1, -1), (-1, 5), (0, 0), (70, -1), (9, 130), (2**40, 2**40)])
def test_windows_without_a_causal_mask(make, form, left, right):
    solve_and_check(make, replace(FORMS[form], causal=False, window_left=left, window_right=right, alibi=left == 9))


def test_causal_overrides_the_right_window(make):
    solve_and_check(make, replace(FORMS["packed"], window_right=7))


@pytest.mark.parametrize("form", ["packed", "paged", "chunk"])
def test_rows_of_no_sequence_are_left_alone(make, form):
    solve_and_check(make, replace(FORMS[form], margin=5))


@every_form
def test_bounds_beyond_32_bits(make, form):
    instance = Instance(make, FORMS[form])
    arguments = instance.arguments()
    instance.check(instance.run(arguments | {name: 2**40 for name in arguments if name.startswith("max_seq")}))


@every_form
def test_slopes_and_sinks_in_any_float(make, form, dtype):
    instance = Instance(make, replace(FORMS[form], alibi=True, sinks=True))
    instance.sinks[1] = -torch.inf
    instance.slopes, instance.sinks = instance.slopes.to(dtype), instance.sinks.to(dtype)
    instance.check(instance.run())


def test_an_empty_table_means_packed_keys(make):
    instance = Instance(make, FORMS["packed"])
    instance.check(instance.run(instance.arguments() | {"block_tables": make.ints([])}))


@pytest.mark.sanitize
@pytest.mark.parametrize("head_size", [40, 128, 256])
@pytest.mark.parametrize(
    "problem",
    [
        Problem(keys=(5, 70)),
        Problem(keys=(1500, 0), kv_starts=(3, 0), sinks=True),
        Problem(queries=(131, 3), keys=(200, 3), page=None, kv_starts=(3, 0)),
        Problem(queries=(131, 3), keys=(200, 3), alibi=True),
        Problem(queries=(3,), keys=(1500,)),
    ],
    ids=["decode", "split-decode", "packed", "paged", "split-chunk"],
)
def test_each_kernel_on_a_small_problem(make, problem, head_size):
    solve_and_check(make, replace(problem, head_size=head_size, heads=2, kv_heads=1))


def _lengths(longest):
    edges = [n + step for n in (1, 16, 32, 64, 128, 192, 256, 512, 1024) for step in (-1, 0, 1) if n < longest]
    return st.sampled_from(edges) | st.integers(0, longest)


@st.composite
def problems(draw, most_queries):
    """Decode steps when `most_queries` is None."""
    batch = draw(st.integers(1, 4))
    keys = draw(st.tuples(*[_lengths(400 if most_queries and most_queries > 8 else 2500)] * batch))
    kv_heads, window = draw(st.integers(1, 3)), st.just(-1) | _lengths(300)
    problem = Problem(
        keys=keys,
        heads=kv_heads * draw(st.sampled_from([1, 2, 3, 4, 5, 8])),
        kv_heads=kv_heads,
        head_size=draw(st.sampled_from([64, 128, 256]) | st.integers(1, 32).map(lambda n: 8 * n)),
        page=draw(st.sampled_from([16, 1, 32, 128]) | st.integers(1, 300)),
        window_left=draw(window),
        kv_starts=draw(st.none() | st.tuples(*(st.integers(0, count + 1) for count in keys))),
        softcap=draw(st.sampled_from([0.0, 0.0, 2.0])),
        alibi=draw(st.sampled_from([False, False, True])),
        sinks=draw(st.booleans()),
        bound=draw(st.sampled_from([0, 0, 9000])),
        token_major=draw(st.booleans()),
        index=draw(st.sampled_from([torch.int32, torch.int64])),
    )
    if most_queries is None:
        return problem
    return replace(
        problem,
        queries=draw(st.tuples(*[_lengths(most_queries)] * batch)),
        page=draw(st.sampled_from([None, problem.page])),
        causal=draw(st.booleans()),
        window_right=draw(window),
    )


@pytest.mark.parametrize("most_queries", [None, 8, 300], ids=["decode", "chunk", "prefill"])
@settings(max_examples=50)
@given(data=st.data())
def test_any_problem(device, most_queries, data):
    dtype = data.draw(st.sampled_from(matrix_dtypes(device)))
    solve_and_check(Maker(device, dtype), data.draw(problems(most_queries)))
