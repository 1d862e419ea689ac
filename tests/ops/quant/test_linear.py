"""`linear` and `group_gemm_quantized`, against the float64 answer from the weights' values."""

import pytest
import torch

import ex_kernels
from ex_kernels import QuantizedWeight
from ex_kernels.torch_tier.gemm import multiply
from support import Maker, assert_rows_close, assert_same_bits, matrix_dtypes
from support.memory import FloatTemporaries
from support.quant import OTHER_GROUPS, SCHEMES, Scheme, assert_at_each, each_scheme, random_weight

ROWS = (1, 3, 8, 9, 17, 33, 48, 65, 100, 130, 257, 600, 3000)  # every kernel, and most of their tiles
EVERY_WEIGHT = each_scheme([None, *SCHEMES])  # None is a 16-bit weight
NARROW = 16  # with fewer columns, a row's size is too often that of a sum that cancelled


def matrix(make, scheme, n, k):
    """A weight and its values."""
    if scheme is None:
        weight = make.normal(n, k, scale=max(k, 1) ** -0.5)
        return weight, weight
    weight = random_weight(make, scheme, 1, n, k, global_entries=2 - n % 2).as_matrix()
    return weight, weight.dequantize()


def assert_linear(make, scheme, k, n, row_counts):
    (weight, values), bias = matrix(make, scheme, n, k), make.normal(n, scale=0.3)
    exact = values.double().T

    def check(rows):
        x = make.normal(rows, k) + (2 * values[0].sign() if n < NARROW else 0)
        product = x.double() @ exact
        assert_rows_close(ex_kernels.linear(x, weight), product)
        assert_rows_close(ex_kernels.linear(x, weight, bias), product + bias)

    assert_at_each(row_counts, check)


def assert_grouped(make, scheme, k, n, largest_counts):
    sizes = [0, 1, 2, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 0, 127, 128, 129, 191, 193, 255, 256, 257, 300, 600]

    def check(largest):  # the mean chooses the tile
        counts = [size for size in sizes if size <= largest]
        weights = random_weight(make, scheme, len(counts), n, k, global_entries=2 - n % 2)
        x, dst_src = make.normal(sum(counts) + 3, k), make.permutation(sum(counts) + 3)
        parts = zip(x[:-3].double().split(counts), weights.dequantize().double(), strict=True)
        answer = torch.cat([*(rows @ values.T for rows, values in parts), x.new_zeros(3, n, dtype=torch.float64)])
        arguments = x, *weights.operands, make.ints(counts)
        assert_rows_close(ex_kernels.group_gemm_quantized(*arguments), answer)
        assert_rows_close(ex_kernels.group_gemm_quantized(*arguments, dst_src)[dst_src.long()], answer)

    assert_at_each(largest_counts, check)


@EVERY_WEIGHT
@pytest.mark.parametrize(("k", "n"), [(32, 1), (32, 24), (96, 50), (352, 333)])
def test_small_sizes(device, matrix_dtype, scheme, k, n):
    assert_linear(Maker(device, matrix_dtype), scheme, k, n, ROWS if device.type == "cuda" else (1, 9, 65))


@EVERY_WEIGHT
@pytest.mark.parametrize(
    ("k", "n"),
    [(2880, 50), (2880, 528), (1376, 4112), (4096, 1), (16416, 24), (8192, 128)],  # the last three split K
)
def test_long_sums_and_many_tiles(cuda, scheme, k, n):
    for dtype in matrix_dtypes(cuda)[:2]:
        assert_linear(Maker(cuda, dtype), scheme, k, n, ROWS)


@each_scheme(OTHER_GROUPS)
def test_other_groups_with_a_short_last_one(device, matrix_dtype, scheme):
    assert_linear(Maker(device, matrix_dtype), scheme, 2912, 80, ROWS if device.type == "cuda" else (3,))


@EVERY_WEIGHT
@pytest.mark.parametrize(("k", "n"), [(32, 151_936), (160, 201_088)])
def test_vocabularies(cuda, scheme, k, n):
    assert_linear(Maker(cuda, matrix_dtypes(cuda)[:2][-1]), scheme, k, n, (1, 8, 17, 65, 130))


@pytest.mark.parametrize(("k", "n"), [(1, 24), (7, 33), (100, 50), (4100, 72)])
def test_16_bit_weights_take_any_k(make, k, n):
    assert_linear(make, None, k, n, ROWS if make.device.type == "cuda" else (3,))


@EVERY_WEIGHT
def test_the_torch_tier_widens_a_piece_at_a_time(scheme, monkeypatch):
    monkeypatch.setattr(ex_kernels.quant.layout, "_CPU_PIECE", 1000)
    make = Maker("cpu")
    assert_linear(make, scheme, 96, 54, (5,))
    x, (weight, _) = make.normal(1, 128), matrix(make, scheme, 100, 128)
    weights = weight[None] if scheme is None else QuantizedWeight.cat([weight])
    with FloatTemporaries() as temporaries:
        multiply(x, weights, 0)  # a mode would not see inside the op
    assert 128 < temporaries.largest <= 1000


@pytest.mark.sanitize
@EVERY_WEIGHT
@pytest.mark.parametrize(("k", "n"), [(352, 200), (4128, 24)])
def test_each_kernel(make, scheme, k, n):
    assert_linear(make, scheme, k, n, (3, 17, 65, 257))


@each_scheme()
@pytest.mark.parametrize(("k", "n"), [(32, 24), (352, 333), (2880, 272)])
def test_grouped(device, matrix_dtype, scheme, k, n):
    if device.type == "cpu" and k > 1000:
        pytest.skip("the torch tier has no tiles")
    assert_grouped(Maker(device, matrix_dtype), scheme, k, n, (2, 17, 65, 129, 600) if device.type == "cuda" else (9,))


@pytest.mark.sanitize
@each_scheme()
def test_each_grouped_kernel(cuda, scheme):
    assert_grouped(Maker(cuda), scheme, 160, 50, (9, 65, 600))


@EVERY_WEIGHT
def test_leading_dimensions(make, scheme):
    (weight, _), bias, x = matrix(make, scheme, 24, 64), make.normal(24), make.normal(3, 2, 64)
    flat = ex_kernels.linear(x.view(6, 64), weight, bias)
    assert_same_bits(ex_kernels.linear(x, weight, bias), flat.view(3, 2, 24))
    assert_rows_close(ex_kernels.linear(x.transpose(0, 1), weight, bias), flat.view(3, 2, 24).transpose(0, 1).double())
    assert_rows_close(ex_kernels.linear(x[1, 0], weight, bias), flat[2].double(), floor=2)


@EVERY_WEIGHT
@pytest.mark.parametrize(("rows", "k", "n"), [(0, 32, 24), (3, 0, 24), (40, 0, 24), (3, 32, 0)])
def test_empty_sizes_leave_the_bias(make, scheme, rows, k, n):
    (weight, _), bias = matrix(make, scheme, n, k), make.normal(n)
    assert torch.equal(ex_kernels.linear(make.normal(rows, k), weight, bias), bias.expand(rows, n))


@EVERY_WEIGHT
def test_the_bias_is_added_before_narrowing(make, scheme):
    """The product alone, 98,304, is past float16."""
    weight = make.full(3, 24, 32)
    if scheme:
        weight = ex_kernels.quantize(weight, scheme.format, scheme.group_size, symmetric=not scheme.zeros)
    values, bias = weight.dequantize() if scheme else weight, make.full(-60_000, 24)
    for rows in (1, 20, 200):
        x = make.full(1024, rows, 32)
        assert_rows_close(ex_kernels.linear(x, weight, bias), x.double() @ values.double().T + bias)


def test_a_packed_weight_has_the_dtype_of_x_and_one_matrix(make):
    weights = random_weight(make, Scheme("mxfp4"), 2, 24, 64)
    with pytest.raises(RuntimeError, match=r"^linear: weight has dtype float16, but needs bfloat16$"):
        ex_kernels.linear(make.normal(3, 64, dtype=torch.bfloat16), weights.select(0, slice(1)))
    with pytest.raises(RuntimeError, match=r"codes has shape \[2, 24, 8\], but needs shape \[1, N, 8\]"):
        ex_kernels.linear(make.normal(3, 64), weights)
    with pytest.raises(RuntimeError, match="x has value None, but needs a tensor"):
        ex_kernels.linear(None, weights)


@pytest.mark.slow
@EVERY_WEIGHT
def test_linear_compiles(make, scheme):
    torch.compiler.reset()
    (weight, _), bias = matrix(make, scheme, 48, 160), make.normal(48)
    compiled = torch.compile(ex_kernels.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    for turn, rows in enumerate((7, 20)):
        x = make.normal(3, rows, 160)
        with torch._dynamo.config.patch(error_on_recompile=turn > 0):
            assert_same_bits(compiled(x, weight, bias), ex_kernels.linear(x, weight, bias))
