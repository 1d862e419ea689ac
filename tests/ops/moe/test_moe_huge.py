"""Offsets past 2^31 elements."""

import pytest
import torch

from support import Maker, assert_agree, assert_rows_close, assert_same_bits, tier
from support.moe_reference import expert_layer

ex = torch.ops.ex
pytestmark = pytest.mark.huge


@pytest.fixture
def make(cuda):
    torch.cuda.empty_cache()
    if tier(cuda) == "torch" or torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs compiled kernels and 12 GiB of free GPU memory")
    yield Maker(cuda)
    torch.cuda.empty_cache()


def test_fused_layer(make):
    hidden, logits = make.normal(32800, 8192), make.normal(32800, 8)
    w13, w2 = make.normal(8, 32, 8192, scale=8192**-0.5), make.normal(8, 8192, 16, scale=0.25)
    tail = ex.fused_moe_forward(hidden[-64:], logits[-64:], w13, w2, 8, 8)
    assert_agree([ex.fused_moe_forward(hidden, logits, w13, w2, 8, 8)[-64:]], [tail])


@pytest.mark.parametrize("tokens", [1, 40])
def test_last_expert_of_large_weights(make, tokens):
    w13, w2 = make.output(1100, 2048, 1024), make.output(1100, 1024, 1024)
    w13[-1], w2[-1] = make.normal(2048, 1024, scale=1 / 32), make.normal(1024, 1024, scale=1 / 32)
    hidden, ids = make.normal(tokens, 1024), make.full(1099, tokens, 1, dtype=torch.int32)
    arguments = hidden, make.full(1, tokens, 1), ids, w13, w2
    assert_rows_close(ex.fused_experts(*arguments), *expert_layer(*arguments))
    products = ex.moe_expert_gemm(hidden, w13, make.ints([0] * 1099 + [tokens]))
    assert_rows_close(products, hidden.double() @ w13[-1].double().T)


def test_activation(make):
    x = make.full(0, 65537, 32768)
    x[-1, :16384], x[-1, 16384:] = 1, 2
    result = ex.silu_and_mul(x)
    assert result[-1].unique().tolist() == pytest.approx([1.4621], abs=1e-3)
    assert result[:-1].amax() == result[:-1].amin() == 0


def test_expand_and_combine(make):
    x = make.normal(32800, 8192)
    backwards = torch.arange(32800 * 8, device=make.device).flip(0)
    rows = ex.moe_expand_input(x, backwards, backwards, 8)
    assert_same_bits(rows[-1], x[0])
    assert torch.equal(ex.moe_combine_result(rows, make.full(0.125, 32800, 8), backwards), x)


@pytest.mark.parametrize(("columns", "k"), [(32768, 8), (8, 32768)])
def test_hgemm(make, columns, k):
    a, b = make.full(0, 65600, k), make.normal(k, columns)
    a[-100:] = make.normal(100, k)
    assert_rows_close(ex.hgemm(a, b)[-200:], a[-200:].double() @ b.double())
