"""`residual_norm`, `norm_linear` and `gated_linear`, against float64."""

import pytest
import torch
from torch.nn import functional

import ex_kernels
from support import Maker, assert_rows_close, assert_same_bits
from support.quant import SCHEMES, assert_at_each, each_scheme, random_weight

ROWS = (1, 2, 3, 5, 8, 9, 70)  # up to 8 take one launch, and share a block's warps in different ways
EVERY_WEIGHT = each_scheme([None, *SCHEMES])
EPS = 1e-5
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def matrix(make, scheme, n, k):
    """A weight and its values."""
    if scheme is None:
        weight = make.normal(n, k, scale=max(k, 1) ** -0.5)
        return weight, weight.double()
    weight = random_weight(make, scheme, 1, n, k).as_matrix()
    return weight, weight.dequantize().double()


def normalized(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def assert_stream(results, x, residual, weight, extra=None, scale=1.0, weight_offset=0.0):
    total = scale * (x.double() + (0 if extra is None else extra)) + (0 if residual is None else residual)
    assert [result.dtype for result in results] == [x.dtype, torch.float32]
    assert_rows_close(results[0], normalized(total, weight.double() + weight_offset))
    assert_rows_close(results[1], total)


@pytest.mark.parametrize("width", [1, 20, pytest.param(264, marks=pytest.mark.sanitize), 2880, 4104, 13000])
def test_residual_norm(device, dtype, width):
    make = Maker(device, dtype)
    x, extra, residual = make.normal(7, width), make.normal(7, width), make.normal(7, width, dtype=torch.float32) + 9
    for weight in (make.normal(width) + 4, make.normal(width, dtype=torch.float32) + 4):
        for stream, options in ((None, {}), (residual, {"extra": extra, "scale": 0.22, "weight_offset": 1.0})):
            assert_stream(ex_kernels.residual_norm(x, stream, weight, EPS, **options), x, stream, weight, **options)


@pytest.mark.parametrize("rows", [1, 40])
def test_the_stream_may_pass_float16(make, rows):
    x, weight = make.full(40960.0, rows, 64), make.full(1.0, 64)
    _, total = ex_kernels.residual_norm(x, None, weight, EPS, extra=x)
    normed, total, (out,) = ex_kernels.norm_linear(x, total, weight, EPS, [make.full(1.0, 16, 64)])
    assert (total == 3 * 40960).all()
    assert (normed == 1).all()
    assert (out == 64).all()


def assert_norm_linear(make, scheme, k, widths, row_counts):
    weights, values = zip(*(matrix(make, scheme, n, k) for n in widths), strict=True)
    biases = [None if i % 2 else make.normal(n, scale=0.3) for i, n in enumerate(widths)]
    norm_weight = make.normal(k, scale=0.2, dtype=torch.float32 if len(widths) % 2 else None)

    def check(rows):
        x, residual = make.normal(rows, k), make.normal(rows, k, scale=3, dtype=torch.float32)
        options = {"weight_offset": 1.0} | ({"extra": make.normal(rows, k), "scale": 0.5} if rows % 2 else {})
        *stream, outputs = ex_kernels.norm_linear(x, residual, norm_weight, EPS, weights, biases, **options)
        assert_stream(stream, x, residual, norm_weight, **options)
        assert [output.shape for output in outputs] == [(rows, n) for n in widths]
        answers = [stream[0].double() @ v.T + (0 if b is None else b) for v, b in zip(values, biases, strict=True)]
        for output, answer in zip(outputs, answers, strict=True):
            if output.shape[1] >= 16:
                assert_rows_close(output, answer)
            else:  # a few sums may all cancel
                epsilon = max(torch.finfo(x.dtype).eps, 1e-5)
                torch.testing.assert_close(output.double(), answer, rtol=epsilon, atol=2 * epsilon)

    assert_at_each(row_counts, check)


@pytest.mark.sanitize
@EVERY_WEIGHT
def test_norm_linear_in_each_format(device, matrix_dtype, scheme):
    assert_norm_linear(Maker(device, matrix_dtype), scheme, 352, (200, 48, 1, 70), ROWS)


@each_scheme([None, SCHEMES[0]])
@pytest.mark.parametrize(
    ("k", "widths"),
    [
        (2048, (4096, 512, 512)),
        (2048, (128,)),
        (2048, (8192, 4096, 32, 32)),
        (2048, (256, 512, 512, 1)),
        (2880, (32,)),
        (4096, (16, 14336)),
        (7168, (1536, 576)),
        (32, (40000,)),
    ],
    ids=str,
)
def test_norm_linear_at_models_widths(cuda, scheme, k, widths):
    assert_norm_linear(Maker(cuda), scheme, k, widths, (1, 2, 3, 4, 6, 7, 8, 300))


@pytest.mark.parametrize(("k", "widths"), [(20, (17, 0, 33)), (64, (0,))], ids=str)
def test_norm_linear_at_odd_widths(make, k, widths):
    assert_norm_linear(make, None, k, widths, (1, 5, 12))


def test_no_columns_leave_the_bias(make):
    x, weight, bias = make.normal(3, 0), make.normal(5, 0), make.normal(5)
    assert_same_bits(ex_kernels.norm_linear(x, None, make.normal(0), EPS, [weight], [bias])[2][0], bias.expand(3, 5))
    assert_same_bits(ex_kernels.gated_linear(x, x, weight, bias), bias.expand(3, 5))


def test_norm_linear_refuses_what_one_launch_cannot_take():
    make = Maker("cpu")
    x, plain = make.normal(2, 32), make.normal(16, 32)
    packed = ex_kernels.quantize(plain, "int8", 32)
    for weights, biases, message in (
        ([], None, "weights has length 0, but needs 1 to 4"),
        ([plain] * 5, None, "weights has length 5, but needs 1 to 4"),
        ([plain, packed], None, "weights has formats unpacked, int8, but needs one format"),
        ([plain, plain], [None], "biases has length 1, but needs 2, that of weights"),
        ([plain, None], None, r"weights\[1\] has value None, but needs a tensor or a QuantizedWeight"),
        ([packed.to(torch.bfloat16)], None, r"weights\[0\] has dtype bfloat16, but needs float16"),
    ):
        with pytest.raises(RuntimeError, match=f"^norm_linear: {message}$"):
            ex_kernels.norm_linear(x, None, x[0], EPS, weights, biases)


def assert_gated_linear(make, scheme, shape, n, row_counts, activation="silu", normalizes=False):
    (weight, values), bias = matrix(make, scheme, n, torch.Size(shape).numel()), make.normal(n, scale=0.1)
    norm_weight = make.normal(shape[-1]) if normalizes else None

    def check(rows):
        x, gate = make.normal(rows, *shape[:-1], 2 * shape[-1], scale=2).chunk(2, -1)  # as one projection gives them
        row_gate = make.normal(rows, 8)[:, 0] if rows % 2 else None
        inner = normalized(x.double(), norm_weight) if normalizes else x.double()
        inner = (inner * ACTIVATIONS[activation](gate.double())).flatten(1)
        inner = inner if row_gate is None else inner * row_gate.double().sigmoid()[:, None]
        options = {"activation": activation, "row_gate": row_gate, "norm_weight": norm_weight, "eps": EPS}
        plain = (inner.to(x.dtype).double() @ values.T + bias).to(x.dtype)
        assert_rows_close(ex_kernels.gated_linear(x, gate, weight, bias, **options), inner @ values.T + bias, plain)

    assert_at_each(row_counts, check)


@pytest.mark.sanitize
@EVERY_WEIGHT
def test_gated_linear_in_each_format(device, matrix_dtype, scheme):
    assert_gated_linear(Maker(device, matrix_dtype), scheme, (11, 32), 70, ROWS, normalizes=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(100,), (5, 12), (16, 256)], ids=str)
def test_each_activation(make, activation, shape):
    assert_gated_linear(make, None, shape, 40, (1, 8, 9), activation)


@pytest.mark.parametrize("rows", [1, 9])
def test_the_two_gelus_are_told_apart(make, rows):
    x, gate, weight = make.full(100.0, rows, 16), make.full(-3.0, rows, 16), make.full(1.0, 16, 16)
    for activation in ("gelu", "gelu_tanh"):
        answer = 1600 * ACTIVATIONS[activation](gate.double())
        assert_rows_close(ex_kernels.gated_linear(x, gate, weight, activation=activation), answer)


@pytest.mark.parametrize(
    "shape", [(8,), (32, 128), (3, 256), pytest.param((5, 96), marks=pytest.mark.sanitize), (9, 512)], ids=str
)
def test_each_head_is_normalised_by_itself(make, shape):
    assert_gated_linear(make, None, shape, 40, (1, 3, 8, 140), normalizes=True)


@each_scheme([None, SCHEMES[0]])
@pytest.mark.parametrize(("k", "n"), [(512, 2048), (4096, 2048), (14336, 4096), (33024, 64)])
def test_gated_linear_at_models_widths(cuda, scheme, k, n):
    assert_gated_linear(Maker(cuda), scheme, (k,), n, (1, 2, 3, 4, 6, 7, 8, 300))


@pytest.mark.sanitize
@each_scheme([None, SCHEMES[0]])
@pytest.mark.filterwarnings("ignore:.*is copied on every call")
@pytest.mark.parametrize(("rows", "n"), [(1, 272), (8, 272), (3, 70), (20, 272)])  # scales of 70 rows are copied
def test_ready_weights_give_the_same_bits(device, scheme, rows, n):
    make = Maker(device, torch.float16)
    (weight, _), bias, x = matrix(make, scheme, n, 1056), make.normal(n), make.normal(rows, 1056)

    def products(ready):
        """The last one's input is still being written when its launch begins."""
        gated = ex_kernels.gated_linear(x, x, weight, bias, weights_ready=ready)
        normed, _, (out,) = ex_kernels.norm_linear(x, None, x[0], EPS, [weight], [bias], weights_ready=ready)
        return [gated, out, ex_kernels.linear(normed, weight, bias, weights_ready=ready)]

    assert_same_bits(products(True), products(False))
