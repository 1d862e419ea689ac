"""Experts without a gate, whose activation is ReLU squared."""

import math

import pytest
import torch

import ex_kernels
from support import Maker, assert_rows_close
from support.moe_reference import expert_layer, route
from support.quant import assert_at_each, each_scheme, random_weight

EXPERTS, TOPK = 6, 2
TOKENS = (1, 3, 8, 20, 70, 900)  # the GEMV, then short, tall and several tiles


def routed(make, tokens, width):
    weights, ids = route(make.normal(tokens, EXPERTS, dtype=torch.float32), TOPK)
    return make.normal(tokens, width), weights.float(), ids


def plain_experts(make, width, inner):
    return make.normal(EXPERTS, inner, width, scale=width**-0.5), make.normal(EXPERTS, width, inner, scale=inner**-0.5)


def options(make, width, inner):
    biases = {"w13_bias": make.normal(EXPERTS, inner), "w2_bias": make.normal(EXPERTS, width, scale=0.5)}
    return {"activation": "relu2", **biases}


@pytest.mark.parametrize(("width", "inner"), [(200, 136), (512, 464), (44, 37)])
def test_16_bit_weights(device, matrix_dtype, width, inner):
    make = Maker(device, matrix_dtype)
    weights = plain_experts(make, width, inner)

    def check(tokens):
        arguments = *routed(make, tokens, width), *weights
        for chosen in ({"activation": "relu2"}, options(make, width, inner)):
            assert_rows_close(ex_kernels.fused_experts(*arguments, **chosen), *expert_layer(*arguments, **chosen))

    assert_at_each(TOKENS, check)


@pytest.mark.sanitize
@each_scheme()
def test_packed_weights(make, scheme):
    width, inner = 160, 288
    w13, w2 = random_weight(make, scheme, EXPERTS, inner, width), random_weight(make, scheme, EXPERTS, width, inner)
    chosen = options(make, width, inner)

    def check(tokens):
        arguments = routed(make, tokens, width)
        out = ex_kernels.fused_experts_quantized(*arguments, *w13.operands, *w2.operands, **chosen)
        assert_rows_close(out, *expert_layer(*arguments, w13.dequantize(), w2.dequantize(), **chosen))

    assert_at_each((3, 20, 300), check)


@pytest.mark.parametrize("tokens", TOKENS)
def test_squares_past_float16(make, tokens):
    hidden, weights, ids = routed(make, tokens, 128)
    arguments = hidden * 150, weights / 16, ids, *plain_experts(make, 128, 608)
    out = ex_kernels.fused_experts(*arguments, activation="relu2")
    assert_rows_close(out, expert_layer(*arguments, activation="relu2")[0], floor=1.5)


@pytest.mark.parametrize("tokens", [3, 70])
def test_a_nan_reaches_its_own_token_alone(make, tokens):
    hidden, *choices = routed(make, tokens, 64)
    hidden[1, 5] = math.nan
    out = ex_kernels.fused_experts(hidden, *choices, *plain_experts(make, 64, 64), activation="relu2")
    assert out[1].isnan().all()
    assert out.isnan().any(1).sum() == 1


@pytest.mark.parametrize("option", [{"interleaved": True}, {"limit": 7.0}, {"up_offset": 1.0}], ids="".join)
def test_the_options_of_a_gate_are_refused(make, option):
    with pytest.raises(RuntimeError, match=r'"relu2", which has no gate, but needs no interleaved, limit or up_offset'):
        ex_kernels.fused_experts(*routed(make, 2, 64), *plain_experts(make, 64, 32), activation="relu2", **option)


def test_gated_weights_are_refused(make):
    w13, w2 = make.normal(EXPERTS, 64, 48), make.normal(EXPERTS, 48, 32)
    with pytest.raises(RuntimeError, match=r"w2 has shape \[6, 48, 32\], but needs shape \[6, 48, 64\]"):
        ex_kernels.fused_experts(*routed(make, 2, 48), w13, w2, activation="relu2")
