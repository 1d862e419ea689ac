"""The fused layer on 4-bit weights, judged like the 16-bit layer on their dequantised values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ex_kernels
from ex_kernels import Int4Weight
from ex_kernels.portable.blas import FEW_ROWS
from support import Maker, assert_rows_close, assert_same_bits, matrix_dtypes, tier
from support.int4 import as_arguments, random_experts
from support.moe_reference import expert_layer, route

ex = torch.ops.ex
BOTH_PATHS = pytest.mark.parametrize("tokens", [1, 7, 90])


def assert_experts(hidden, weights, ids, w13, w2, **options):
    result = ex.fused_experts_int4(hidden, weights, ids, **as_arguments(w13, w2), **options)
    assert_rows_close(result, *expert_layer(hidden, weights, ids, w13.dequantize(), w2.dequantize(), **options))
    return result


def assert_layer(make, tokens, topk, experts, width, inner, groups=(32, 32), zeros=(True, False), skew=0.0):
    print(f"T={tokens} k={topk} E={experts} H={width} I={inner} groups={groups} zeros={zeros} {make.dtype}")
    hidden, (w13, w2) = make.normal(tokens, width), random_experts(make, experts, width, inner, groups, zeros)
    logits = make.normal(tokens, experts, dtype=torch.float32) + skew * make.normal(experts, dtype=torch.float32)
    renormalize = experts % 2 == 0
    weights, ids = route(logits, topk, renormalize)
    unrounded = tier(make.device) == "portable" and tokens * topk <= FEW_ROWS * experts  # see docs/formats.md
    values = [weight.to(torch.float32 if unrounded else make.dtype).dequantize() for weight in (w13, w2)]
    answers = expert_layer(hidden, weights, ids, *values)
    assert_rows_close(ex_kernels.moe_forward(hidden, logits, w13, w2, topk, renormalize), *answers)
    assert_rows_close(ex.fused_experts_int4(hidden, weights.float(), ids, **as_arguments(w13, w2)), *answers)


def routed(make, tokens, topk, experts):
    weights, ids = route(make.normal(tokens, experts), topk)
    return weights.float(), ids


def last_dtype(device, seed=0):
    """A maker of bfloat16 where the tier has it."""
    return Maker(device, matrix_dtypes(device)[:2][-1], seed)


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("groups", [(32, 64), (64, 128), (128, 32), (128, 128)], ids=str)
@pytest.mark.parametrize("zeros", [(False, True), (True, False)], ids=str)
def test_groups_and_zero_points(device, matrix_dtype, tokens, groups, zeros):
    assert_layer(Maker(device, matrix_dtype), tokens, 2, 3, 640, 384, groups, zeros)


@pytest.mark.parametrize("tokens", [1, 3, 8, 9])
@pytest.mark.parametrize(
    ("width", "inner", "group"),
    [(32, 32, 32), (96, 160, 32), (480, 544, 32), (576, 448, 64), (512, 1024, 128), (2080, 96, 32), (64, 8256, 64)],
)
def test_few_tokens_with_sums_of_any_length(device, tokens, width, inner, group):
    make = last_dtype(device) if tokens == 3 else Maker(device)
    assert_layer(make, tokens, 2, 3, width, inner, (group, group), (tokens % 2 == 0, tokens > 2))


@pytest.mark.parametrize(
    ("tokens", "topk", "experts"), [(2, 64, 64), (8, 16, 300), (8, 17, 129), (1, 1, 1), (20, 4, 600)]
)
def test_many_choices_and_experts(make, tokens, topk, experts):
    assert_layer(make, tokens, topk, experts, 64, 32)


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 8, 9, 24, 48, 96, 192, 300, 660, 2100])
def test_each_tile_shape(make, tokens):
    assert_layer(make, tokens, 2, 4, 352, 160, zeros=(tokens % 3 == 0, tokens % 2 == 0), skew=0.5)


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize(("width", "inner", "group"), [(576, 192, 64), (384, 640, 128)])
def test_wider_groups_end_within_a_tile(device, tokens, width, inner, group):
    assert_layer(last_dtype(device), tokens, 2, 3, width, inner, (group, group), (True, True))


@pytest.mark.sanitize
@pytest.mark.parametrize(("tokens", "inner"), [(200, 9600), (800, 4800)], ids=["short", "tall"])
def test_blocks_claim_more_tiles_than_their_queue_holds(hopper, tokens, inner):
    assert_layer(Maker(hopper), tokens, 2, 64, 32, inner)


def test_each_count_of_rows(make):
    counts = [0, 1, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 0, 127, 128, 129, 191, 193, 255, 256, 257, 300]
    for most in (17, 65, 129, 300):  # the mean chooses the tile
        sizes = make.ints([count for count in counts if count <= most])
        ids = torch.repeat_interleave(sizes)[make.permutation(int(sizes.sum()), torch.long), None]
        weights = make.normal(len(ids), 1, dtype=torch.float32)
        assert_experts(make.normal(len(ids), 160), weights, ids, *random_experts(make, len(sizes), 160, 96))


@pytest.mark.parametrize("mean", [1, 5, 12, 24, 48, 96, 150, 300])
@pytest.mark.parametrize(("width", "inner", "group"), [(1376, 736, 32), (640, 1664, 128), (2880, 320, 64)])
def test_many_tiles_with_skewed_routing(cuda, mean, width, inner, group):
    make = last_dtype(cuda, mean) if mean in (5, 24, 96, 300) else Maker(cuda, seed=mean)
    assert_layer(make, 10 * mean, 4, 40, width, inner, (group, group), (mean % 3 == 0, mean % 2 == 0), skew=0.7)


@pytest.mark.parametrize("tokens", [1, 8, 64, 1000])
@pytest.mark.parametrize("layer", [(8, 32, 2048, 768), (2, 4, 4096, 14336)], ids=str)
def test_sizes_of_real_models(cuda, tokens, layer):
    assert_layer(last_dtype(cuda), tokens, *layer, (128, 128), (False, False))


@BOTH_PATHS
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "gelu"},
        {"activation": "gelu_tanh", "limit": 0.5},
        pytest.param({"alpha": 1.702, "limit": 1.5, "up_offset": 1.0}, marks=pytest.mark.sanitize),
    ],
    ids=lambda options: "-".join(options),
)
def test_biases_and_activations(make, tokens, options):
    biases = {"w13_bias": make.normal(5, 320), "w2_bias": make.normal(288, 5, scale=0.3).T}
    arguments = make.normal(tokens, 288), *routed(make, tokens, 2, 5), *random_experts(make, 5, 288, 160)
    assert_experts(*arguments, **options, **biases)
    for name, bias in biases.items():
        assert_experts(*arguments, **options, **{name: bias})


@BOTH_PATHS
def test_a_large_scale_does_not_overflow_past_the_end_of_k(make, tokens):
    """With this scale a code of 0 would be -inf, but no weight has it."""
    w13, w2 = random_experts(make, 2, 32, 32, (32, 32), (False, False))
    w2.codes |= 0x11111111
    w2.scales.fill_(8192)
    assert_experts(make.normal(tokens, 32, scale=0.1), *routed(make, tokens, 1, 2), w13, w2)


@pytest.mark.parametrize("tokens", [4, 256])
@pytest.mark.parametrize("group", [32, 64, 128])
def test_each_value_is_unpacked_exactly(device, matrix_dtype, tokens, group):
    """Token t picks one column of w2, through an activation that is exactly 32 there and 0 elsewhere."""
    make, size = Maker(device, matrix_dtype), 256
    _, w2 = random_experts(make, 1, size, size, (group, group), (True, True))
    w2.scales *= 64  # no subnormal product
    w13 = ex_kernels.quantize_int4(torch.eye(size, device=device, dtype=matrix_dtype).repeat(2, 1)[None], group)
    w13.scales[..., :size] *= 32
    columns = make.permutation(size, torch.long)[:tokens]
    hidden = torch.eye(size, device=device, dtype=matrix_dtype)[columns]
    routing = make.full(1 / 32, tokens, 1, dtype=torch.float32), make.full(0, tokens, 1, dtype=torch.int32)
    result = ex.fused_experts_int4(hidden, *routing, **as_arguments(w13, w2))
    assert torch.equal(result, w2.dequantize()[0].T[columns])


@pytest.mark.parametrize("repeats", [1, 30])
def test_absent_ids_and_unused_experts_reach_nothing(make, repeats):
    hidden, (w13, w2) = make.normal(3 * repeats, 96), random_experts(make, 4, 96, 32)
    ids = make.ints([[0, -1], [-1, -1], [2, 4]] * repeats)
    weights = make.floats([[0.5, torch.nan], [torch.inf, 1], [0.25, 1]] * repeats, torch.float32)
    hidden[1], w13.scales[1::2], w2.scales[1::2] = (torch.nan,) * 3
    assert not assert_experts(hidden, weights, ids, w13, w2)[1].any()


@pytest.mark.parametrize(("tokens", "topk"), [(1, 2), (8, 8), (50, 8)])
def test_a_token_may_name_an_expert_twice(make, tokens, topk):
    weights, ids = make.normal(tokens, topk, dtype=torch.float32).abs(), make.integers(0, 2, tokens, topk)
    assert_experts(make.normal(tokens, 96), weights, ids, *random_experts(make, 2, 96, 32))


@BOTH_PATHS
def test_the_routing_weight_comes_before_narrowing(make, tokens):
    w13, w2 = (ex_kernels.quantize_int4(make.full(value, 1, rows, 32), 32) for value, rows in ((0.5, 64), (16, 32)))
    routing = make.full(0.25, tokens, 1, dtype=torch.float32), make.full(0, tokens, 1, dtype=torch.int32)
    result = ex.fused_experts_int4(make.full(1, tokens, 32), *routing, **as_arguments(w13, w2))
    assert_same_bits(result, make.full(32768, tokens, 32))


@BOTH_PATHS
def test_subnormal_scales(make, tokens):
    w13, w2 = random_experts(make, 3, 96, 64, zeros=(True, True))
    w13.scales /= 1024
    assert_experts(make.normal(tokens, 96, scale=1024), *routed(make, tokens, 2, 3), w13, w2)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(("width", "inner"), [(0, 32), (32, 0)])
def test_empty_sizes(make, tokens, width, inner):
    assert_layer(make, tokens, 2, 3, width, inner)


@given(st.data())
def test_random_shapes(device, data):
    groups = data.draw(st.tuples(*[st.sampled_from([32, 64, 128])] * 2))
    width, inner = (group * data.draw(st.integers(1, 9)) for group in groups)
    tokens, experts = data.draw(st.integers(1, 10) | st.integers(11, 200)), data.draw(st.integers(1, 6))
    topk, zeros = data.draw(st.integers(1, min(experts, 3))), data.draw(st.tuples(st.booleans(), st.booleans()))
    assert_layer(Maker(device), tokens, topk, experts, width, inner, groups, zeros, skew=1.0)


@pytest.mark.huge
def test_weights_past_32_bit_offsets(cuda):
    make, experts = Maker(cuda), 1040  # w13 has more than 2**32 bytes
    used = random_experts(make, 2, 4096, 1024, (128, 128), (True, True))
    w13, w2 = (
        Int4Weight(*(torch.cat([t.new_zeros(experts - 2, *t.shape[1:]), t]) for t in (w.codes, w.scales, w.zeros)))
        for w in used
    )
    for tokens in (2, 40):
        hidden, (weights, ids) = make.normal(tokens, 4096), routed(make, tokens, 2, 2)
        result = ex.fused_experts_int4(hidden, weights, ids + experts - 2, **as_arguments(w13, w2))
        assert_rows_close(result, *expert_layer(hidden, weights, ids, *(w.dequantize() for w in used)))


def test_moe_forward_takes_batches_and_two_weights_of_one_kind(make):
    hidden, logits, (w13, w2) = make.normal(2, 3, 64), make.normal(2, 3, 4), random_experts(make, 4, 64, 32)
    flat = ex_kernels.moe_forward(hidden.flatten(0, 1), logits.flatten(0, 1), w13, w2, 2)
    assert_same_bits(ex_kernels.moe_forward(hidden, logits, w13, w2, 2, num_experts=4), flat.view(2, 3, 64))
    with pytest.raises(RuntimeError, match="w2 has type Tensor, but needs Int4Weight, like w13"):
        ex_kernels.moe_forward(hidden, logits, w13, w2.dequantize(), 2)
    with pytest.raises(RuntimeError, match="num_experts has value 5, but needs 4"):
        ex_kernels.moe_forward(hidden, logits, w13, w2, 2, num_experts=5)
    with pytest.raises(RuntimeError, match="moe_forward: hidden has requires_grad"):
        ex_kernels.moe_forward(hidden.requires_grad_(), logits, w13, w2, 2)


@pytest.mark.slow
def test_moe_forward_compiles(make):
    w13, w2 = random_experts(make, 4, 64, 32, zeros=(True, False))
    compiled = torch.compile(ex_kernels.moe_forward, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 20):
        arguments = make.normal(2, tokens, 64), make.normal(2, tokens, 4), w13, w2, 2
        assert_same_bits(compiled(*arguments), ex_kernels.moe_forward(*arguments))
