"""The choice of kernel and tiles: its rules for each card, which need no GPU, and a product for each of Hopper's."""

import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ex_kernels
from support import Maker, assert_rows_close
from support.quant import SCHEMES, assert_at_each, each_scheme, random_weight

pytestmark = pytest.mark.skipif(not hasattr(ex_kernels, "_C"), reason="built without kernels")

CARDS = {"V100": (80, 96), "T4": (40, 64), "H100": (132, 227)}  # SMs, and KB of shared memory for a block
FORMATS = ["plain", "int4", "int8", "fp8", "mxfp4", "nvfp4"]
WIDTHS = [(2048, 5120), (4096, 2048), (4096, 2880), (14336, 4096), (2880, 201_088)]  # K, N
each_card = pytest.mark.parametrize("card", CARDS)
each_format = pytest.mark.parametrize("format", FORMATS)
sizes = st.integers(1, 300) | st.integers(1, 20_000) | st.integers(1, 300_000)


def plan_of(*problem, **options):
    return ex_kernels._C.gemm_plan(*problem, **options)


@each_card
@each_format
@settings(max_examples=150)
@given(sizes, sizes, st.integers(1, 600), st.sampled_from([0, 0, 1, 8, 256]), st.booleans())
def test_every_plan_fits_its_card(card, format, rows, columns, runs, groups, variant):
    options = {"groups": groups, "gated": variant} if groups else {"n_major": variant and format == "plain"}
    plan = plan_of(card, format, rows, columns, 32 * runs, **options)
    assert plan["shared_bytes"] <= CARDS[card][1] * 1024
    assert min(plan["blocks"], plan["stages"], plan["splits"]) >= 1
    assert plan["blocks"] % plan["cluster"] == 0
    assert 0 < plan["columns"] <= columns
    assert card == "H100" or plan["kernel"] in ("gemv", "mma", "mma pair", "direct")
    if plan["kernel"] == "sm90 split":
        assert plan["splits"] <= 8
        assert plan["blocks"] // plan["splits"] * plan["tile_rows"] * plan["tile_columns"] >= rows * plan["columns"]
    elif plan["kernel"].startswith("sm90"):
        assert plan["stages"] >= 2


@each_card
@each_format
def test_few_rows_stream_the_weights_through_nearly_every_sm(card, format):
    for (k, n), rows in itertools.product(WIDTHS, (1, 8)):
        plan = plan_of(card, format, rows, n, k)
        assert plan["kernel"] == "gemv"
        assert 0.9 * CARDS[card][0] <= plan["blocks"] <= CARDS[card][0]


@each_card
@each_format
def test_no_count_of_rows_leaves_most_sms_idle(card, format):
    for (k, n), rows in itertools.product(WIDTHS, (9, 17, 33, 65, 129, 257, 1025, 4096)):
        assert plan_of(card, format, rows, n, k)["blocks"] >= 0.45 * CARDS[card][0], (rows, k, n)


@each_card
@each_format
def test_taller_groups_get_taller_tiles(card, format):
    tiles = [plan_of(card, format, 128 * mean, 768, 2048, groups=128)["tile_rows"] for mean in (2, 16, 64, 512)]
    assert tiles == sorted(tiles)
    assert tiles[0] <= 32
    assert tiles[-1] >= (64 if card == "T4" and format != "plain" else 128)


@each_card
@each_format
@pytest.mark.parametrize("tokens", [1, 8])
def test_few_tokens_take_one_wave_with_enough_threads_to_route(card, format, tokens):
    for columns, k, gated in ((768, 2048, True), (2048, 768, False), (16, 32, True)):
        plan = plan_of(card, format, tokens, columns, k, groups=8 * tokens, gated=gated, few_tokens=True)
        assert plan["blocks"] <= CARDS[card][0]
        assert 4 <= plan["teams"] * plan["splits"] <= (12 if card == "V100" else 16)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_packed_weights_skip_shared_memory_and_leave_a_t4_two_blocks(format):
    for mean in (2, 16, 64, 512):
        plan = plan_of("T4", format, 128 * mean, 768, 2048, groups=128)
        assert plan["kernel"] == "direct"
        assert 2 * plan["shared_bytes"] <= CARDS["T4"][1] * 1024
        kernel = plan_of("V100", format, 128 * mean, 768, 2048, groups=128)["kernel"]
        assert kernel == ("direct" if mean <= 16 else "mma")


@pytest.mark.parametrize(
    ("rows", "columns", "kernel"),
    [(4096, 2048, "mma pair"), (4096, 1152, "mma pair"), (4096, 384, "mma"), (256, 2048, "mma")],
)
def test_a_t4_pairs_tiles_that_fill_its_sms_and_leave_few_empty(rows, columns, kernel):
    assert plan_of("T4", "plain", rows, columns, 2048)["kernel"] == kernel
    assert plan_of("V100", "plain", rows, columns, 2048)["kernel"] == "mma"


def test_hoppers_blocks_gather_only_tall_groups_in_pairs():
    plans = [plan_of("H100", "plain", 128 * mean, 768, 2048, groups=128, gated=True) for mean in (32, 256, 1024)]
    assert [plan["cluster"] for plan in plans] == [1, 1, 2]


def test_a_few_columns_past_a_whole_wave_get_their_own_launch():
    assert plan_of("H100", "int4", 64, 133 * 128, 8192)["columns"] == 132 * 128


@pytest.mark.parametrize("n_major", [False, True])
def test_a_single_wave_does_not_wait_for_a_tile_that_is_mostly_past_the_edge(n_major):
    """Flipped tiles take 128 rows each, and TMA is slow to fill the missing ones."""
    assert plan_of("H100", "plain", 7 * 128 + 4, 2048, 4096, n_major=n_major)["kernel"] == "sm90 split"


def test_an_unknown_card_is_refused():
    with pytest.raises(ValueError, match=r"name 'T5', but needs one of V100, T4"):
        plan_of("T5", "int4", 1, 16, 32)


@functools.cache
def smallest_problem_of_each_plan(format, n_major, traits):
    """(rows, columns, k) of whatever Hopper's estimate of time picks, so these tests follow a change in it."""
    rows = [9, 16, 30, 47, 64, 79, 90, 111, 127, 135, 143, 159, 175, 190, 223, 255, 271, 380, 700, 1030, 2050, 4090]
    columns = [72, 200, 1016, 2040, 2888, 4104, 5448, 8440, 8584, 17_032, 34_056]
    found = {}
    for problem in sorted(itertools.product(rows, columns, (160, 544, 1568, 4128)), key=lambda p: p[0] * p[1] * p[2]):
        plan = plan_of("H100", format, *problem, n_major=n_major)
        plan |= {"has_tail": plan["columns"] < problem[1], "is_split": plan["splits"] > 1}
        found.setdefault(tuple(plan[trait] for trait in traits), problem)
    return list(found.values())


KINDS = ("kernel", "is_split", "cluster", "has_tail")
TILES = (*KINDS, "tile_rows", "tile_columns", "splits")
kinds_or_tiles = pytest.mark.parametrize(
    "traits", [pytest.param(KINDS, marks=pytest.mark.sanitize, id="kinds"), pytest.param(TILES, id="tiles")]
)


@kinds_or_tiles
@pytest.mark.parametrize("n_major", [False, True])
def test_each_of_hoppers_16_bit_plans(hopper, n_major, traits):
    make = Maker(hopper)

    def check(problem):
        rows, columns, k = problem
        x, weight, bias = (make.integers(-3, 4, *s, dtype=make.dtype) for s in ((rows, k), (columns, k), (columns,)))
        result = ex_kernels.linear(x, weight.T.contiguous().T if n_major else weight, bias)
        assert torch.equal(result, (x.double() @ weight.double().T + bias).to(make.dtype))

    assert_at_each(smallest_problem_of_each_plan("plain", n_major, traits), check)


def assert_packed_plans(make, scheme, traits):
    def check(problem):
        rows, columns, k = problem
        weight = random_weight(make, scheme, 1, columns, k, global_entries=2).as_matrix()
        x, bias = make.normal(rows, k), make.normal(columns, scale=0.3)
        assert_rows_close(ex_kernels.linear(x, weight, bias), x.double() @ weight.dequantize().double().T + bias)

    assert_at_each(smallest_problem_of_each_plan(scheme.format, False, traits), check)


@each_scheme()
def test_each_of_hoppers_packed_plans(hopper, scheme):
    assert_packed_plans(Maker(hopper), scheme, TILES)


@pytest.mark.sanitize
@each_scheme([SCHEMES[1], SCHEMES[-1]])
def test_each_kind_of_hoppers_packed_plans(hopper, scheme):
    assert_packed_plans(Maker(hopper), scheme, KINDS)
