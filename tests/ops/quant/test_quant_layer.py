"""The expert layer in every format, judged like the 16-bit layer on the weights' values."""

import pytest
import torch

import ex_kernels
from support import Maker, assert_rows_close, assert_same_bits, matrix_dtypes
from support.moe_reference import expert_layer, route
from support.quant import OTHER_GROUPS, SCHEMES, Scheme, assert_at_each, each_scheme, random_experts

EXPERTS, TOPK = 12, 2
FEW_TOKENS = (1, 3, 8)
TOKENS = (*FEW_TOKENS, *(mean * EXPERTS // TOPK for mean in (2, 12, 40, 300)))  # means of rows an expert
GPT_OSS = {"alpha": 1.702, "limit": 1.5, "up_offset": 1.0}
GATINGS = [GPT_OSS, {"activation": "gelu"}, {"activation": "gelu_tanh", "limit": 0.5}, {}]


def token_counts(device):
    return TOKENS if device.type == "cuda" else (1, 12)


def assert_layer(make, schemes, width, inner, tokens, experts=EXPERTS, **options):
    """Without options, `moe_forward` too."""
    w13, w2 = random_experts(make, schemes, experts, width, inner)
    values = w13.dequantize(), w2.dequantize()
    popularity = make.normal(experts, scale=0.5, dtype=torch.float32)

    def check(count):
        hidden, logits = make.normal(count, width), make.normal(count, experts, dtype=torch.float32) + popularity
        weights, ids = route(logits, TOPK)
        answers = expert_layer(hidden, weights, ids, *values, **options)
        arguments = hidden, weights.float(), ids, *w13.operands, *w2.operands
        assert_rows_close(ex_kernels.fused_experts_quantized(*arguments, **options), *answers)
        if not options:
            assert_rows_close(ex_kernels.moe_forward(hidden, logits, w13, w2, TOPK), *answers)

    assert_at_each(tokens, check)


def biases(make, width, inner, experts=EXPERTS):
    return {"w13_bias": make.normal(experts, 2 * inner), "w2_bias": make.normal(experts, width, scale=0.3)}


@each_scheme(SCHEMES + OTHER_GROUPS)
def test_one_format(device, matrix_dtype, scheme):
    assert_layer(Maker(device, matrix_dtype), (scheme, scheme), 352, 160, token_counts(device))


@each_scheme()
@pytest.mark.parametrize(("width", "inner"), [(32, 96), (2880, 96), (96, 2880), (1024, 512), (64, 8256)])
def test_sums_of_any_length(cuda, scheme, width, inner):
    dtype = matrix_dtypes(cuda)[:2][-1] if inner > 500 else torch.float16
    assert_layer(Maker(cuda, dtype), (scheme, scheme), width, inner, TOKENS)


@pytest.mark.parametrize("shift", [2, 4])
@each_scheme()
def test_two_formats(make, scheme, shift):
    other = SCHEMES[(SCHEMES.index(scheme) + shift) % len(SCHEMES)]
    assert_layer(make, (scheme, other), 288, 224, token_counts(make.device))


@each_scheme()
@pytest.mark.parametrize("gating", GATINGS, ids=lambda gating: "-".join(gating) or "silu")
def test_biases_and_gatings(make, scheme, gating):
    """nvfp4's global scales must reach the product alone, and not the bias."""
    assert_layer(make, (scheme, scheme), 288, 160, token_counts(make.device), **gating, **biases(make, 288, 160))


@pytest.mark.sanitize
@each_scheme()
def test_each_kernel(cuda, scheme):
    make = Maker(cuda)
    assert_layer(make, (scheme, scheme), 352, 160, (1, 8, 24, 96, 600), 4, **GPT_OSS, **biases(make, 352, 160, 4))


@each_scheme()
def test_many_experts(cuda, scheme):
    assert_layer(Maker(cuda), (scheme, scheme), 160, 96, (20, 100, 700, 2500), 80)


def test_the_sizes_of_gpt_oss(cuda):
    make, schemes = Maker(cuda, matrix_dtypes(cuda)[:2][-1]), [Scheme("mxfp4")] * 2
    assert_layer(make, schemes, 2880, 2880, (1, 8, 64, 600), 4, **GPT_OSS, **biases(make, 2880, 2880, 4))


@pytest.mark.parametrize("entries", [1, 4, 64, 192])
def test_any_number_of_global_scales(make, entries):
    """Joining and selecting rows give from one entry for all rows to one for each."""
    w13, w2 = random_experts(make, [Scheme("nvfp4")] * 2, 3, 192, 96)
    for weight in (w13, w2):
        weight.global_scales = weight.global_scales[:, :1] * (1 + make.normal(3, entries, scale=0.2).float().abs())

    def check(count):
        hidden, logits = make.normal(count, 192), make.normal(count, 3, dtype=torch.float32)
        answers = expert_layer(hidden, *route(logits, TOPK), w13.dequantize(), w2.dequantize())
        assert_rows_close(ex_kernels.moe_forward(hidden, logits, w13, w2, TOPK), *answers)
        assert_rows_close(
            ex_kernels.linear(hidden, w13.select(0, slice(1))), hidden.double() @ w13.dequantize()[0].double().T
        )

    assert_at_each((2, 20, 300), check)


def test_the_4_bit_ops_take_a_short_last_group(make):
    w13, w2 = random_experts(make, (Scheme("int4", 128, True), Scheme("int4", 64)), 3, 160, 96)
    for count in (2, 40):
        hidden, logits = make.normal(count, 160), make.normal(count, 3)
        result = ex_kernels.fused_moe_forward_int4(hidden, logits, *w13.operands[1:4], *w2.operands[1:4], TOPK)
        assert_same_bits(result, ex_kernels.moe_forward(hidden, logits, w13, w2, TOPK))


def test_both_weights_have_the_dtype_of_hidden(make):
    w13, w2 = random_experts(make, (Scheme("fp8"), Scheme("mxfp4")), 3, 64, 32)
    with pytest.raises(RuntimeError, match=r"^moe_forward: w2 has dtype bfloat16, but needs float16$"):
        ex_kernels.moe_forward(make.normal(2, 64), make.normal(2, 3), w13, w2.to(torch.bfloat16), TOPK)


@pytest.mark.slow
def test_moe_forward_compiles_on_two_formats(make):
    torch.compiler.reset()
    w13, w2 = random_experts(make, (Scheme("nvfp4"), Scheme("fp8", 64)), 4, 64, 96)
    compiled = torch.compile(ex_kernels.moe_forward, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 20):
        arguments = make.normal(tokens, 64), make.normal(tokens, 4), w13, w2, TOPK
        assert_same_bits(compiled(*arguments), ex_kernels.moe_forward(*arguments))
