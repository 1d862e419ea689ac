"""rms_norm and fused_add_rms_norm against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ex_kernels
from support import FLOATS, LAYOUTS, Guarded, Maker, assert_rows_close, assert_same_bits

EPS = 1e-6
# Around the widths where a row outgrows a thread, a warp, a block and the registers.
WIDTHS = (1, 7, 8, 16, 24, 128, 136, 512, 520, 1001, 2048, 2056, 4096, 8200, 16384, 16392, 32768, 32776, 70001)


def assert_normed(out, x, weight, eps=EPS):
    x = x.double()
    answer = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()
    assert_rows_close(out, answer, floor=1.0 if out.dtype == torch.float32 else 0.1)


def normed(x, weight, eps=EPS):
    out = torch.full(x.shape, torch.nan, dtype=x.dtype, device=x.device)
    ex_kernels.rms_norm(out, x, weight, eps)
    return out


def check_fused(x, residual, weight):
    total = (residual.float() + x.float()).to(residual.dtype)
    ex_kernels.fused_add_rms_norm(x, residual, weight, EPS)
    assert_same_bits(residual.contiguous(), total.contiguous())
    assert_normed(x, total, weight)


@pytest.mark.parametrize("width", WIDTHS)
def test_widths(device, dtype, width):
    make = Maker(device, dtype)
    rows = 259 if width < 600 else 3
    x, weight = make.normal(rows, width) * (1 + make.normal(rows, 1).abs()), make.normal(width)
    assert_normed(normed(x, weight), x, weight)
    for residual_dtype in dict.fromkeys([dtype, torch.float32]):
        check_fused(x.clone(), make.normal(rows, width, dtype=residual_dtype), weight)


@pytest.mark.sanitize
@pytest.mark.parametrize("weight_dtype", FLOATS, ids=str)
def test_weight_in_any_float(device, dtype, weight_dtype):
    make = Maker(device, dtype)
    x, weight = make.normal(3, 2104), make.normal(2104, dtype=weight_dtype)
    for width in (2104, 520, 7):
        assert_normed(normed(x[:, :width], weight[:width]), x[:, :width], weight[:width])
    check_fused(x, make.normal(3, 2104), weight)
    check_fused(x, make.normal(3, 2104, dtype=torch.float32), weight)


def test_the_result_is_rounded_once(make):
    x, weight = make.normal(64, 512), make.normal(512)
    answer = x.double() * (x.double().square().mean(-1, keepdim=True) + EPS).rsqrt() * weight.double()
    assert (normed(x, weight) != answer.half()).float().mean() < 0.005  # two roundings change one in four


def test_extreme_rows_and_eps(make):
    x = make.floats([60000, 0, 2**-24, torch.nan, 1])[:, None].repeat(1, 64)
    out = normed(x, make.full(1, 64), eps=2**-48)
    assert out[3].isnan().all()
    assert torch.equal(out[[0, 1, 2, 4]], make.floats([1, 0, 0.5**0.5, 1])[:, None].expand(-1, 64))


@pytest.mark.parametrize("width", [128, 1001, 4096, 20000])
def test_in_place(make, width):
    x, weight = make.normal(9, width), make.normal(width)
    expected = normed(x, weight)
    ex_kernels.rms_norm(x, x, weight, EPS)
    assert_same_bits(x, expected)


def added_and_normed(x, weight):
    out = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    ex_kernels.fused_add_rms_norm(out, x, weight, EPS)
    return out


@pytest.mark.parametrize("norm", [normed, added_and_normed])
@pytest.mark.parametrize("width", [100, 128, 4096, 20000])
def test_a_row_has_the_same_bits_in_any_batch_and_layout(device, norm, width):
    make = Maker(device, torch.float32)
    x, weight = make.normal(300, width), make.normal(width)
    expected = norm(x, weight)
    for rows in (slice(0, 1), slice(7, 10), slice(100, 233)):
        assert_same_bits(norm(x[rows], weight), expected[rows])
    for layout in LAYOUTS:
        assert_same_bits(norm(Guarded(x[:5], layout).view, weight), expected[:5])


def test_heads_of_a_projection_in_place(make):
    qkv, weight = make.normal(5, 768), make.normal(128)
    before, query = qkv.clone(), qkv[:, :512].unflatten(1, (4, 128))
    ex_kernels.rms_norm(query, query, weight, EPS)
    assert_normed(query, before[:, :512].unflatten(1, (4, 128)), weight)
    assert_same_bits(qkv[:, 512:], before[:, 512:])


def test_rows_without_columns(make):
    assert normed(make.normal(3, 0), make.normal(0)).shape == (3, 0)


@given(data=st.data())
def test_any_shape_and_order_of_axes(device, data):
    make = Maker(device, data.draw(st.sampled_from(FLOATS)))
    width = data.draw(st.integers(1, 40).map(lambda n: 8 * n) | st.integers(1, 3000))
    shape = [*data.draw(st.lists(st.integers(1, 4), max_size=4)), width]

    def tensor():
        order = [*data.draw(st.permutations(range(len(shape) - 1))), len(shape) - 1]
        guard = Guarded(make.normal(*(shape[axis] for axis in order)), data.draw(st.sampled_from(LAYOUTS)))
        return guard, guard.view.permute([order.index(axis) for axis in range(len(shape))])

    (x_guard, x), (other_guard, other), weight = tensor(), tensor(), make.normal(width)
    ex_kernels.rms_norm(other, x, weight, EPS)
    assert_normed(other, x, weight)
    check_fused(x, other, weight)
    x_guard.assert_intact()
    other_guard.assert_intact()


@pytest.mark.huge
def test_offsets_beyond_32_bits(cuda):
    make = Maker(cuda)
    x, last, weight = make.full(1, 2**19 + 2, 4096), make.normal(2, 4096), make.normal(4096)
    x[-2:] = last
    ex_kernels.rms_norm(x, x, weight, EPS)
    assert_normed(x[-2:], last, weight)
    spread = x.view(-1).as_strided((2, 4096), (1, 2**19 + 2**7)).copy_(last)
    ex_kernels.rms_norm(spread, spread, weight, EPS)
    assert_normed(spread, last, weight)
