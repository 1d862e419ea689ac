"""hgemm and group_gemm. Small whole numbers sum exactly in fp32, so most results must be equal, not close."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import LAYOUTS, Guarded, Maker, assert_rows_close, assert_same_bits, matrix_dtypes, tier
from support.graphs import capture
from support.process import run_python

ex = torch.ops.ex
TILE_ROWS = [8, 16, 32, 64, 128, 192, 256, 384]
both_layouts = pytest.mark.parametrize("transposed", [False, True], ids=["row_major", "weight_T"])


def whole(make, dtype, *shape):
    return make.integers(-3, 4, *shape, dtype=dtype)


def assert_exact(result, answer):
    """Equal to the answer rounded once. The judge is there to say which rows and columns are not."""
    rounded = answer.to(result.dtype)
    if not torch.equal(result, rounded):
        assert_rows_close(result, rounded.double(), floor=0)
    assert result.is_contiguous()


def assert_hgemm(make, dtype, rows, columns, k, transposed):
    print(f"M={rows} N={columns} K={k}")
    a = whole(make, dtype, rows, k)
    b = whole(make, dtype, columns, k).T if transposed else whole(make, dtype, k, columns)
    result = ex.hgemm(a, b)
    assert (result.shape, result.dtype) == ((rows, columns), dtype)
    assert_exact(result, a.double() @ b.double())


def grouped_answer(x, weights, counts):
    *parts, unowned = x.double().split([*counts, len(x) - sum(counts)])
    products = [part @ weight.double().T for part, weight in zip(parts, weights, strict=True) if len(part)]
    return torch.cat([*products, unowned.new_zeros(len(unowned), weights.shape[1])])


def assert_grouped(make, dtype, counts, columns, k, spare_rows=0, scatter=False):
    print(f"counts={counts} N={columns} K={k} {spare_rows=} {scatter=}")
    owned, rows = sum(counts), sum(counts) + spare_rows
    x, weights = whole(make, dtype, rows, k), whole(make, dtype, len(counts), columns, k)
    answer, dst_src = grouped_answer(x, weights, counts), None
    x[owned:] = torch.nan
    weights[make.ints(counts) == 0] = torch.nan
    if scatter:
        dst_src = make.permutation(rows)
        answer = answer[dst_src.argsort()]
        dst_src[owned:] = -1
    result = ex.group_gemm(x, weights, make.ints(counts), columns, dst_src)
    assert (result.shape, result.dtype) == (answer.shape, dtype)
    assert_exact(result, answer)


@both_layouts
@pytest.mark.parametrize("tile", TILE_ROWS)
def test_hgemm_at_the_edges_of_tiles(make, matrix_dtype, tile, transposed):
    for rows, columns, k in ((tile - 1, 136, 72), (tile, 128, 64), (tile + 1, 56, 200), (2 * tile + 3, 321, 31)):
        assert_hgemm(make, matrix_dtype, rows, columns, k, transposed)


@both_layouts
@pytest.mark.parametrize(
    "shape",
    [
        *[(rows, 4104, 4096) for rows in (1, 7, 16, 33, 100, 256, 300)],
        *[(rows, 264, 11008) for rows in (1, 16, 130)],
        *[(rows, 40008, 136) for rows in (2, 24, 200)],
        (2500, 2440, 520),
        (4100, 4232, 4104),
        (40001, 72, 264),
    ],
    ids=str,
)
def test_hgemm_with_many_tiles_or_a_long_sum(cuda, shape, transposed):
    for dtype in matrix_dtypes(cuda):
        assert_hgemm(Maker(cuda), dtype, *shape, transposed)


@pytest.mark.sanitize
@both_layouts
@pytest.mark.parametrize("rows", [1, 13, 30, 60, 120, 190, 250, 380, 900, 3000])
def test_hgemm_in_each_tile_shape(make, rows, transposed):
    assert_hgemm(make, torch.float16, rows, 200, 456, transposed)


@both_layouts
@pytest.mark.parametrize("short_side", [128, 250])
@pytest.mark.parametrize("width", range(16, 257, 16))
def test_hgemm_that_just_fills_the_sms(hopper, width, short_side, transposed):
    tiles = torch.cuda.get_device_properties(hopper).multi_processor_count // -(-short_side // 128)
    for shape in ((short_side, width * tiles - 3), (width * tiles - 3, short_side)):
        assert_hgemm(Maker(hopper), torch.float16, *shape, 136, transposed)


@both_layouts
@pytest.mark.parametrize("k", [8, 64, 136, 256, pytest.param(328, marks=pytest.mark.sanitize)])
@pytest.mark.parametrize("shape", [(1400, 6133), (1535, 5448)], ids=str)
def test_hgemm_whose_stores_wait_for_the_next_tile(hopper, shape, k, transposed):
    """Two waves of Hopper's widest tile, alone and in clusters. A short sum has too few steps to hide all stores."""
    for dtype in matrix_dtypes(hopper):
        assert_hgemm(Maker(hopper), dtype, *shape, k, transposed)


@pytest.mark.sanitize
@both_layouts
@pytest.mark.parametrize(("rows", "k"), [(13, 1032), (32, 1544), (9, 2056), (20, 3000)])
def test_hgemm_split_along_the_sum(make, rows, k, transposed):
    assert_hgemm(make, torch.float16, rows, 200, k, transposed)


@both_layouts
@pytest.mark.parametrize("rows", [1, 40, 300])
def test_hgemm_of_real_numbers(make, matrix_dtype, rows, transposed):
    a, b = make.normal(rows, 1000, dtype=matrix_dtype), make.normal(1000, 264, dtype=matrix_dtype)
    assert_rows_close(ex.hgemm(a, b.T.contiguous().T if transposed else b), a.double() @ b.double())


@pytest.mark.parametrize("columns", [1, 17, 129])
@pytest.mark.parametrize("rows", [1, 17, 129])
def test_no_tail_of_the_sum_is_dropped(make, rows, columns):
    a, b = make.full(1, rows * 300), make.full(1, 300 * columns)
    sizes_of_k = range(1, 301)
    products = [ex.hgemm(a[: rows * k].view(rows, k), b[: k * columns].view(k, columns)) for k in sizes_of_k]
    assert_same_bits(torch.stack(products), make.floats(sizes_of_k)[:, None, None].expand(-1, rows, columns))


@both_layouts
@pytest.mark.parametrize("rows", [20, 3000])
def test_an_infinity_does_not_linger_in_the_tail_of_the_sum(make, rows, transposed):
    """A stale copy of it would meet the other operand's padding, and make NaN."""
    a, b = make.full(1, rows, 72), make.full(1, 512, 72).T if transposed else make.full(1, 72, 512)
    a[0, 8:], b[8:, 0] = torch.inf, torch.inf
    expected = make.full(72, rows, 512)
    expected[0], expected[:, 0] = torch.inf, torch.inf
    assert_same_bits(ex.hgemm(a, b), expected)


def test_sums_are_kept_in_fp32(make):
    a = make.floats([[60000] * 64 + [1] * 64 + [-60000] * 64])
    for rows in (1, 200):
        assert ex.hgemm(a.repeat(rows, 1), make.full(1, 192, 8)).unique().tolist() == [64]


@both_layouts
@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0), (0, 0, 0)], ids=str)
def test_hgemm_with_an_empty_dimension(make, shape, transposed):
    assert_hgemm(make, torch.float16, *shape, transposed)


def test_hgemm_with_more_rows_than_a_grid_has(make):
    assert_hgemm(make, torch.float16, 8388609 if make.device.type == "cuda" else 65537, 8, 8, False)


@given(st.tuples(*[st.integers(1, 300)] * 3), st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS))
def test_hgemm_of_any_shape_and_layout(device, shape, a_layout, b_layout):
    make, (rows, columns, k) = Maker(device), shape
    a, b = whole(make, torch.float16, rows, k), whole(make, torch.float16, k, columns)
    assert_exact(ex.hgemm(Guarded(a, a_layout).view, Guarded(b, b_layout).view), a.double() @ b.double())


@pytest.mark.parametrize("mean", [1, 5, 12, 24, 48, 96, 150, 220, 330, 700])
@pytest.mark.parametrize("k", [72, 1032, 4096])
def test_every_tile_edge_in_every_tile_shape(cuda, mean, k):
    """The tile's shape follows the mean rows of an expert, so filler experts bring the mean to its target."""
    counts = [rows + step for rows in TILE_ROWS for step in (-1, 0, 1) if rows <= 8 * mean]
    missing = mean * len(counts) - sum(counts)
    counts += [0, missing + 2 * mean] if missing >= 0 else [0] * (-missing // mean)
    for dtype in matrix_dtypes(cuda):
        assert_grouped(Maker(cuda), dtype, counts, 328, k)


@pytest.mark.sanitize
@pytest.mark.parametrize("mean", [3, 12, 24, 48, 96, 150, 220, 330])
def test_groups_in_each_tile_shape(make, mean):
    assert_grouped(make, torch.float16, [mean // 2, 0, 2 * mean + 1, mean], 136, 456, spare_rows=3, scatter=True)


@pytest.mark.parametrize("k", [8, 64, 128, pytest.param(200, marks=pytest.mark.sanitize)])
@pytest.mark.parametrize("columns", [1016, 1032])
def test_pairs_of_tiles_with_each_count_of_rows(cuda, columns, k):
    """On Turing. An odd count of tiles leaves the last pair with an empty one."""
    counts = [1, 32, 33, 0, 64, 65, 96, 97, 128, 129, 300]
    assert_grouped(Maker(cuda), torch.float16, counts, columns, k, spare_rows=3, scatter=True)


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("spare_rows", [0, 1, 500])
@pytest.mark.parametrize("counts", [[5], [0, 0], [0, 0, 17, 0], [130, 1, 0, 64, 257]], ids=str)
def test_rows_that_no_expert_owns_are_zero(make, matrix_dtype, counts, spare_rows, scatter):
    assert_grouped(make, matrix_dtype, counts, 72, 40, spare_rows, scatter)


@pytest.mark.parametrize("experts", [33, 300, 1025, 4096])
def test_many_experts(make, experts):
    counts = (make.integers(0, 20, experts) * (make.integers(0, experts, experts) < 60)).tolist()
    assert_grouped(make, torch.float16, [*counts[:-1], 3], 24, 40, scatter=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("experts", [65, 97, 256, 1100])
def test_many_experts_with_several_tiles_each(make, experts):
    counts = (make.integers(0, 300, experts) * (make.integers(0, experts, experts) < 24)).tolist()
    assert_grouped(make, torch.float16, [1, *counts[2:], 129], 136, 40, spare_rows=5)


@pytest.mark.parametrize("k", [8, pytest.param(64, marks=pytest.mark.sanitize), 200, 456])
@pytest.mark.parametrize(("most", "columns"), [(100, 7300), (300, 4090), (300, 4100)])
def test_blocks_claim_more_tiles_than_their_queue_holds(hopper, most, columns, k):
    """Alone, in clusters, and in clusters with an empty tile. The shorter the sum, the further a producer leads."""
    make = Maker(hopper)
    assert_grouped(make, torch.float16, make.integers(0, most, 60).tolist(), columns, k, spare_rows=7)


@pytest.mark.sanitize
@pytest.mark.parametrize("counts", [[0, 0], [0, 5], [700, 0, 200]], ids=str)
@pytest.mark.parametrize("columns", [72, 256])
def test_most_blocks_find_no_tile_to_claim(make, counts, columns):
    assert_grouped(make, torch.float16, counts, columns, 40, spare_rows=3000)


@pytest.mark.parametrize("bad_count", [41, 500, 2**31, 2**40, -5, -(2**40)])
@pytest.mark.parametrize(("experts", "guilty"), [(256, 0), (256, 103), (256, 104), (256, 255), (97, 50), (97, 96)])
def test_a_bad_count_among_many_experts_is_clamped(cuda, experts, guilty, bad_count):
    make, rows = Maker(cuda), experts * 40
    x, weights = whole(make, make.dtype, rows, 40), whole(make, make.dtype, experts, 24, 40)
    counts = torch.full((experts,), 40, device=cuda)
    counts[guilty] = bad_count
    kept = counts.clamp(min=0).cumsum(0).clamp(max=rows).diff(prepend=counts.new_zeros(1))
    assert_exact(ex.group_gemm(x, weights, counts, 24), grouped_answer(x, weights, kept.tolist()))


@pytest.mark.parametrize(("columns", "k"), [(0, 8), (8, 0), (1, 1), (13, 77)])
def test_groups_with_tiny_or_odd_matrices(make, columns, k):
    assert_grouped(make, torch.float16, [3, 0, 40], columns, k, spare_rows=2)


def test_dst_src_of_minus_one_drops_an_owned_row(make):
    x, weights = make.floats([[1] * 8, [2] * 8, [3] * 8]), make.full(1, 1, 8, 8)
    assert ex.group_gemm(x, weights, make.ints([3]), 8, make.ints([2, -1, 0]))[:, 0].tolist() == [24, 0, 8]


def test_nan_stays_in_its_own_row_and_expert(make):
    x, weights = make.normal(30, 72), make.normal(3, 40, 72)
    clean = ex.moe_expert_gemm(x, weights, make.ints([10, 10, 10]))
    x[10, 0] = weights[2, 0, 0] = torch.nan
    clean[10] = clean[20:, 0] = torch.nan
    assert_same_bits(ex.moe_expert_gemm(x, weights, make.ints([10, 10, 10])).nan_to_num(7), clean.nan_to_num(7))


@pytest.mark.parametrize("op", ["moe_expert_gemm", "moe_expert_gemm_tcu"])
def test_other_names_on_real_numbers(make, matrix_dtype, op):
    counts = [70, 0, 9, 140]
    x, weights = make.normal(220, 520, dtype=matrix_dtype), make.normal(4, 136, 520, dtype=matrix_dtype)
    assert_rows_close(getattr(ex, op)(x, weights, make.ints(counts)), grouped_answer(x, weights, counts))


@both_layouts
@pytest.mark.parametrize("rows", [1, 300])
def test_usual_layouts_of_b_are_not_copied(cuda, rows, transposed):
    if tier(cuda) == "torch":
        pytest.skip("the torch tier widens its operands")
    a, b = Maker(cuda).normal(rows, 4096), Maker(cuda).normal(4096, 4096)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ex.hgemm(a, b.T if transposed else b)
    assert torch.cuda.max_memory_allocated() - before < b.nbytes


COPY_TWICE = """
import warnings, torch, ex_kernels
a, b = torch.ones(2, 16, 32, dtype=torch.float16, device="cuda")[:, :, ::2]
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    ex_kernels.hgemm(a, b), ex_kernels.hgemm(a, b)
print(*(warning.message for warning in caught), sep="\\n")
"""


@pytest.mark.slow
def test_a_copy_of_weights_warns_once(cuda):
    if tier(cuda) == "torch":
        pytest.skip("the torch tier widens its operands")
    (warning,) = run_python("-c", COPY_TWICE).splitlines()
    assert warning.startswith("hgemm: b is copied on every call")


@pytest.mark.parametrize("scale", [1, 5000], ids=["few_tiles", "claimed_tiles"])
def test_graph_follows_new_counts(cuda, scale):
    if tier(cuda) == "torch":
        pytest.skip("the torch tier reads counts on the host")
    make = Maker(cuda)
    x, weights = whole(make, make.dtype, 8 * scale, 64), whole(make, make.dtype, 4, 32, 64)
    counts = make.ints([4, 0, 4, 0])
    graph, result = capture(lambda: ex.group_gemm(x, weights, counts, 32))
    for new_counts in ([0, 7 * scale, 0, scale], [scale, 0, 0, 2 * scale], [3 * scale, 5 * scale, 0, 0]):
        counts.copy_(make.ints(new_counts))
        graph.replay()
        assert_exact(result, grouped_answer(x, weights, new_counts))


@given(
    st.lists(st.integers(0, 20) | st.integers(0, 400), min_size=1, max_size=9),
    st.tuples(st.integers(1, 300), st.integers(1, 300), st.integers(0, 9), st.booleans()),
)
def test_groups_of_any_shape(device, counts, shape):
    assert_grouped(Maker(device), torch.float16, counts, *shape)


def test_rows_that_no_expert_owns_may_name_any_target(make, checked_values):
    x, weights = make.full(1, 4, 8), make.full(1, 1, 8, 8)
    out = ex.group_gemm(x, weights, make.ints([2]), 8, make.ints([3, 0, 0, 0]))
    assert out[:, 0].tolist() == [8, 0, 0, 8]
