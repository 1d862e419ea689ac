"""Gated products beyond float16's range, as in models that were trained in bfloat16."""

import pytest
import torch

import ex_kernels
from support import assert_rows_close, assert_same_bits
from support.moe_reference import expert_layer, route

EXPERTS, WIDTH, INNER = 4, 128, 608
each_format = pytest.mark.parametrize("format", [None, "int4", "fp8", "nvfp4"])
# The few-token kernels, then short, tall and several tiles.
each_path = pytest.mark.parametrize("tokens", [1, 7, 24, 40, 300, 900])


def experts_of(format, w13, w2):
    """The op on these weights, and the values that it multiplies by."""
    if format is None:
        return (lambda *routed, **options: ex_kernels.fused_experts(*routed, w13, w2, **options)), (w13, w2)
    packed = [ex_kernels.quantize(weight, format) for weight in (w13, w2)]
    operands = (*packed[0].operands, *packed[1].operands)
    values = [weight.dequantize() for weight in packed]
    return (lambda *routed, **options: ex_kernels.fused_experts_quantized(*routed, *operands, **options)), values


def random_layer(make, format, tokens):
    w13 = make.normal(EXPERTS, 2 * INNER, WIDTH, scale=WIDTH**-0.5)
    w2 = make.normal(EXPERTS, WIDTH, INNER, scale=INNER**-0.5)
    weights, ids = route(make.normal(tokens, EXPERTS, dtype=torch.float32), 2)
    return *experts_of(format, w13, w2), make.normal(tokens, WIDTH), weights.float(), ids


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(("gate", "up"), [(320, 320), (256, 256), (1024, -1000), (255, 257)])
def test_a_known_product(make, format, tokens, gate, up):
    w13, w2 = make.full(0, EXPERTS, 256, 128), make.full(0, EXPERTS, 128, 128)
    w13[:, :128, 0], w13[:, 128:, 0], w2[:, :, 5] = gate, up, 1 / 128
    weights, ids = make.full(0.5, tokens, 2, dtype=torch.float32), make.ints([[0, 3]] * tokens)
    out = experts_of(format, w13, w2)[0](make.full(1, tokens, 128), weights, ids)
    assert_same_bits(out, make.full(gate * up / 128, tokens, 128))


@each_format
@each_path
def test_large_and_small_products_side_by_side(make, format, tokens):
    run, values, hidden, weights, ids = random_layer(make, format, tokens)
    large = (torch.arange(tokens, device=make.device) % 3 == 0)[:, None]
    small_hidden, weights = hidden * 0.015, torch.where(large, weights / 16, weights * 1000)
    mixed = torch.where(large, hidden * 170, small_hidden)  # some products of each large row pass 65,504
    out = run(mixed, weights, ids)
    assert_rows_close(out, expert_layer(mixed, weights, ids, *values)[0], floor=1.5)
    if tokens > 8:  # with escapes the GEMV adds in another order
        assert_same_bits(out[~large[:, 0]], run(small_hidden, weights, ids)[~large[:, 0]])


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [3, 40])
def test_the_second_bias_is_not_scaled_with_a_large_row(make, tokens):
    run, values, hidden, weights, ids = random_layer(make, None, tokens)
    routed, options = (hidden * 170, weights / 16, ids), {"w2_bias": make.normal(EXPERTS, WIDTH, scale=8000)}
    assert_rows_close(run(*routed, **options), expert_layer(*routed, *values, **options)[0], floor=1.5)


@pytest.mark.parametrize("tokens", [2, 40])
def test_a_product_past_the_limit_is_never_a_wrong_number(make, tokens):
    w13, w2 = make.full(0, EXPERTS, 256, 128), make.full(2.0**-14, EXPERTS, 128, 128)
    w13[:, :, 0] = 2048
    hidden = make.full(1, tokens, 128)
    hidden[1:] /= 16
    routed = (hidden, make.full(1, tokens, 1), make.ints([[2]] * tokens))
    out = ex_kernels.fused_experts(*routed, w13, w2)
    assert (out[0].isnan() | (out[0] == 2**15)).all()
    assert (out[1:] == 128).all()
