"""The keyword arguments of fused_experts: activations, biases, interleaved rows and the clamped SwiGLU."""

import pytest
import torch

import ex_kernels
from support import Guarded, Maker, assert_rows_close
from support.moe_reference import expert_layer, route

EXPERTS, WIDTH, INNER = 5, 200, 136
CLAMPED = {"alpha": 1.702, "limit": 1.5, "up_offset": 1.0}  # gpt-oss's, with a limit that these inputs pass
GATINGS = [
    {"activation": "gelu"},
    {"activation": "gelu_tanh"},
    {"alpha": 1.702},
    {"limit": 0.5},
    {"up_offset": -0.75},
    {"activation": "gelu", "limit": 1.0, "up_offset": 1.0},
]
# 1 and 3 tokens stream the weights; 70 and 300 run the grouped GEMMs.
each_path = pytest.mark.parametrize("tokens", [1, 3, 70, 300])


def random_layer(make, tokens, width=WIDTH, inner=INNER):
    """The positional arguments, and both biases."""
    weights, ids = route(make.normal(tokens, EXPERTS, dtype=torch.float32), 2)
    w13 = make.normal(EXPERTS, 2 * inner, width, scale=width**-0.5)
    w2 = make.normal(EXPERTS, width, inner, scale=inner**-0.5)
    biases = {"w13_bias": make.normal(EXPERTS, 2 * inner), "w2_bias": make.normal(EXPERTS, width, scale=0.5)}
    return [make.normal(tokens, width), weights.float(), ids, w13, w2], biases


def interleave(rows):
    return torch.stack(rows.chunk(2, dim=1), dim=2).flatten(1, 2)


def assert_matches(arguments, interleaved=False, **options):
    answer, plain = expert_layer(*arguments, **options)
    *routed, w13, w2 = arguments
    if interleaved:
        w13 = interleave(w13)
        if "w13_bias" in options:
            options["w13_bias"] = interleave(options["w13_bias"])
    assert_rows_close(ex_kernels.fused_experts(*routed, w13, w2, interleaved=interleaved, **options), answer, plain)


@each_path
@pytest.mark.parametrize("gating", GATINGS, ids="-".join)
def test_each_gating(make, tokens, gating):
    assert_matches(random_layer(make, tokens)[0], **gating)


@each_path
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_the_two_gelus_are_told_apart(make, tokens, activation):
    """They differ by less than fp16's rounding, except in the negative tail."""
    (hidden, weights, ids, w13, w2), _ = random_layer(make, tokens)
    w13[:, :INNER] *= 0.1
    bias = torch.cat([make.full(-3.0, EXPERTS, INNER), make.full(20.0, EXPERTS, INNER)], dim=1)
    arguments = hidden, weights, ids, w13, w2
    answer, _ = expert_layer(*arguments, w13_bias=bias, activation=activation)
    result = ex_kernels.fused_experts(*arguments, w13_bias=bias, activation=activation)
    assert ((result - answer).norm(dim=1) / answer.norm(dim=1)).max() < 0.02  # the other one is 10% away


@each_path
@pytest.mark.parametrize("name", ["w13_bias", "w2_bias"])
def test_each_bias_alone_in_any_layout(make, tokens, name):
    arguments, biases = random_layer(make, tokens)
    for layout in ("dense", "unaligned", "ragged", "transposed"):
        assert_matches(arguments, **{name: Guarded(biases[name], layout).view})


@each_path
@pytest.mark.parametrize(("width", "inner"), [(WIDTH, INNER), (512, 384), (44, 21)])
def test_interleaved_rows(make, tokens, width, inner):
    assert_matches(random_layer(make, tokens, width, inner)[0], interleaved=True)


@pytest.mark.sanitize
@each_path
@pytest.mark.parametrize("interleaved", [False, True])
def test_everything_at_once(device, matrix_dtype, tokens, interleaved):
    arguments, biases = random_layer(Maker(device, matrix_dtype), tokens)
    assert_matches(arguments, interleaved, **biases, **CLAMPED)


@pytest.mark.sanitize
@pytest.mark.parametrize("interleaved", [False, True])
def test_everything_at_once_in_many_tall_tiles(cuda, interleaved):
    """Turing multiplies them in pairs. The last pair has a ragged tile and an empty one."""
    arguments, biases = random_layer(Maker(cuda), 400, 1064, 536)
    assert_matches(arguments, interleaved, **biases, **CLAMPED)


@each_path
def test_a_bias_counts_once_for_each_slot_that_is_here(make, tokens):
    arguments, biases = random_layer(make, tokens)
    ids = arguments[2]
    ids[0::3, 1] = ids[0::3, 0]
    ids[1::3, 0] = -1
    ids[2::3] = EXPERTS
    assert_matches(arguments, **biases)


@pytest.mark.sanitize
@each_path
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_the_ops_that_route_take_the_same_options(make, tokens, format):
    (hidden, _, ids, w13, w2), biases = random_layer(make, tokens, 64, 32)
    logits, topk, options = make.normal(tokens, EXPERTS), ids.shape[1], biases | CLAMPED
    if format is None:
        result = ex_kernels.fused_moe_forward(hidden, logits, w13, w2, topk, EXPERTS, **options)
    else:
        w13, w2 = ex_kernels.quantize(w13, format), ex_kernels.quantize(w2, format)
        result = ex_kernels.fused_moe_forward_quantized(hidden, logits, *w13.operands, *w2.operands, topk, **options)
        w13, w2 = w13.dequantize(), w2.dequantize()
    top, ids = logits.double().sort(dim=1, descending=True, stable=True)
    assert_rows_close(result, *expert_layer(hidden, top[:, :topk].softmax(1), ids[:, :topk], w13, w2, **options))
