"""The steps around the GEMMs: expand, activate, combine."""

import math

import pytest
import torch

from support import assert_rows_close, assert_same_bits
from support.moe_reference import gated

ex = torch.ops.ex
WIDTHS = [0, 1, 7, 8, 136, 2056, 4099]


def geglu(x, approximate):
    gate, up = x.chunk(2, -1)
    if approximate == "tanh":
        return gate * (2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).sigmoid() * up
    return gate * torch.erfc(-gate / math.sqrt(2)) / 2 * up


@pytest.mark.parametrize("width", WIDTHS)
def test_expand(make, dtype, width):
    x, dst_src = make.normal(11, width, dtype=dtype), make.permutation(33)
    src_dst = dst_src.argsort().int()
    src_dst[src_dst >= 30], dst_src[30:] = -1, -1
    answer = [x[slot // 3] if slot >= 0 else torch.zeros_like(x[0]) for slot in dst_src.tolist()]
    assert_same_bits(ex.moe_expand_input(x, src_dst, dst_src, 3), torch.stack(answer))


@pytest.mark.parametrize("width", WIDTHS[3:])
@pytest.mark.parametrize("batch", [(), (5,), (2, 3, 4)], ids=str)
def test_activations(make, dtype, batch, width):
    x = make.normal(*batch, 2 * width, scale=2, dtype=dtype)
    assert_rows_close(ex.silu_and_mul(x), gated(x.double()))
    assert_rows_close(ex.gelu_and_mul(x), geglu(x.double(), "none"))
    assert_rows_close(ex.gelu_and_mul(x, "tanh"), geglu(x.double(), "tanh"))


@pytest.mark.parametrize("width", WIDTHS[:3])
def test_activations_of_narrow_rows(make, width):
    x = make.normal(300, 2 * width).abs()
    assert_rows_close(ex.silu_and_mul(x), gated(x.double()) if width else x.double())


def test_activations_of_extreme_gates(make, dtype):
    largest = torch.finfo(dtype).max
    x = make.floats([[-largest, -1000, -100, 0, 100, 1000, largest / 2, 24] + [0.5] * 8], dtype)
    for result in (ex.silu_and_mul(x), ex.gelu_and_mul(x), ex.gelu_and_mul(x, "tanh")):
        torch.testing.assert_close(result, x[:, :8].relu() / 2, rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("topk", [1, 3, 8, 64])
@pytest.mark.parametrize("width", [0, 15, 136, 4104])
def test_combine(make, dtype, width, topk):
    y, weights = make.normal(9 * topk, width, dtype=dtype), make.normal(9, topk, dtype=torch.float32)
    terms = y.double().view(9, topk, width) * weights.double()[..., None]
    assert_rows_close(ex.moe_combine_result(y, weights), terms.sum(1))

    src_dst = make.permutation(9 * topk)
    skipped = make.integers(0, 3, 9, topk) == 0
    skipped[4] = True
    y[skipped.flatten()], weights[skipped] = torch.nan, torch.nan
    result = ex.moe_combine_result(y[src_dst.argsort()], weights, src_dst.masked_fill(skipped.flatten(), -1))
    assert_rows_close(result, terms.masked_fill(skipped[..., None], 0).sum(1))


@pytest.mark.parametrize("weight_dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_combine_sums_in_fp32_with_weights_of_any_float(make, weight_dtype):
    y = make.floats([[60000] * 8, [3] * 8, [60000] * 8])
    assert ex.moe_combine_result(y, make.floats([[2, 0.5, -2]], weight_dtype)).tolist() == [[1.5] * 8]
