"""The fused expert layer, and the same layer step by step."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ex_kernels
from support import Maker, assert_rows_close, assert_same_bits, matrix_dtypes, tier
from support.moe_chain import chain
from support.moe_reference import expert_layer, route

ex = torch.ops.ex


def make_layer(make, tokens, experts, width, inner, skew=0.0):
    """hidden, router logits, w13 and w2."""
    logits = make.normal(tokens, experts, dtype=torch.float32) + skew * make.normal(experts, dtype=torch.float32)
    w13 = make.normal(experts, 2 * inner, width, scale=max(width, 1) ** -0.5)
    w2 = make.normal(experts, width, inner, scale=max(inner, 1) ** -0.5)
    tensors = make.normal(tokens, width), logits, w13, w2
    # Sums that cancel leave a row of few numbers no size to be judged against.
    return [tensor.abs() for tensor in tensors] if min(width, inner) < 16 else tensors


def assert_layer(make, tokens, topk, experts, width, inner, skew=0.0, renormalize=True):
    print(f"T={tokens} k={topk} E={experts} H={width} I={inner} {make.dtype}")
    hidden, logits, w13, w2 = make_layer(make, tokens, experts, width, inner, skew)
    weights, ids = route(logits, topk, renormalize)
    answer, plain = expert_layer(hidden, weights, ids, w13, w2)
    assert_rows_close(ex.fused_moe_forward(hidden, logits, w13, w2, topk, experts, renormalize), answer, plain)
    assert_rows_close(ex.fused_experts(hidden, weights.float(), ids, w13, w2), answer, plain)


def assert_experts(*arguments):
    result = ex.fused_experts(*arguments)
    assert_rows_close(result, *expert_layer(*arguments))
    return result


@pytest.mark.parametrize("tokens", [1, 2, 3, 7, 8, 9])
@pytest.mark.parametrize(("width", "inner"), [(24, 40), (32, 32), (120, 136), (256, 128), (264, 248), (1032, 520)])
def test_few_tokens(device, matrix_dtype, tokens, width, inner):
    assert_layer(Maker(device, matrix_dtype), tokens, 3, 5, width, inner)


@pytest.mark.parametrize(("width", "inner"), [(2040, 24), (2056, 24), (24, 3064), (24, 3080)])
def test_few_tokens_with_a_sum_about_as_long_as_a_block_covers(make, width, inner):
    assert_layer(make, 2, 1, 2, width, inner)


@pytest.mark.parametrize(("tokens", "topk"), [(2, 64), (8, 16), (3, 43), (8, 17)])
def test_few_tokens_with_about_128_slots(make, tokens, topk):
    assert_layer(make, tokens, topk, 500, 40, 24)


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 4, 8, 9, 24, 48, 96, 192, 300, 440, 660, 2100])
def test_each_tile_shape(make, tokens):
    assert_layer(make, tokens, 2, 4, 200 if tokens > 1000 else 392, 136, skew=0.5)


@pytest.mark.parametrize("mean", [1, 5, 12, 24, 48, 96, 150, 220, 330, 700])
@pytest.mark.parametrize(("width", "inner"), [(648, 328), (4096, 200), (136, 4096)])
def test_many_tiles_with_skewed_routing(cuda, mean, width, inner):
    for dtype in matrix_dtypes(cuda):
        assert_layer(Maker(cuda, dtype, seed=mean), 10 * mean, 4, 40, width, inner, skew=0.7)


@pytest.mark.sanitize
def test_gathering_blocks_claim_more_tiles_than_their_queue_holds(hopper):
    assert_layer(Maker(hopper), 600, 2, 32, 40, 5000, skew=0.5)


@pytest.mark.parametrize("width", [33, pytest.param(264, marks=pytest.mark.sanitize), 1024, 1032])
@pytest.mark.parametrize("inner", [1080, 2048, 2056, 6152])
def test_wide_experts_with_tall_groups(cuda, width, inner):
    """Hopper's blocks gather their rows in pairs, or copy the widest's into order first. Some slots are skipped."""
    make = Maker(cuda, matrix_dtypes(cuda)[-1])
    hidden, _, w13, w2 = make_layer(make, 1602, 4, width, inner)
    weights, ids = make.normal(801, 2, dtype=torch.float32).abs(), make.integers(-1, 5, 801, 2)
    assert_experts(hidden[::2], weights, ids, w13, w2)


@pytest.mark.parametrize("tokens", [1, 3, 8, 64, 1000])
@pytest.mark.parametrize("layer", [(8, 32, 2048, 768), (2, 4, 4096, 14336), (8, 16, 1536, 2304)], ids=str)
def test_sizes_of_real_models(cuda, tokens, layer):
    assert_layer(Maker(cuda, matrix_dtypes(cuda)[tokens % 2 - 1]), tokens, *layer)


@pytest.mark.parametrize("tokens", [1, 8, 20])
@pytest.mark.parametrize(
    ("topk", "experts"), [(1, 1), (8, 64), (6, 65), (8, 128), (10, 256), (33, 257), (64, 64), (8, 513), (4, 4096)]
)
def test_each_width_of_the_router(make, tokens, topk, experts):
    assert_layer(make, tokens, topk, experts, 40, 24, renormalize=experts % 2 == 0)


@pytest.mark.parametrize("tokens", [128, 129, 511, 512, 513, 1024, 1025, 3000])
def test_each_length_of_the_sort(make, tokens):
    assert_layer(make, tokens, 8, 24, 40, 24)


@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize(
    ("tokens", "experts"),
    [(20, 65), pytest.param(600, 70, marks=pytest.mark.sanitize), (300, 1024), (300, 1025), (2100, 97), (2100, 4096)],
)
def test_many_groups_of_which_some_are_empty_and_some_tall(cuda, tokens, experts, index):
    """Up to sm80 a block then finds its tile from the groups' starts. Some slots are skipped."""
    make = Maker(cuda)
    hidden, _, w13, w2 = make_layer(make, tokens, experts, 136, 72)
    ids = make.integers(-1, experts + 1, tokens, 4)
    ids[ids % 5 == 3] = experts - 1
    ids[ids % 7 == 2] = 33
    assert_experts(hidden, make.normal(tokens, 4, dtype=torch.float32).abs(), ids.to(index), w13, w2)


@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize(("width", "inner"), [(1, 1), (7, 20), (33, 5), (100, 77), (0, 8), (8, 0)])
def test_odd_and_empty_sizes(make, tokens, width, inner):
    assert_layer(make, tokens, 2, 3, width, inner)


@pytest.mark.parametrize("repeats", [1, 30])
def test_ids_of_padding_and_other_ranks(make, repeats):
    hidden, _, w13, w2 = make_layer(make, 3 * repeats, 4, 72, 40)
    ids = make.ints([[0, -1], [-1, -1], [2, 4]] * repeats)
    weights = make.floats([[0.5, torch.nan], [torch.inf, 1], [0.25, 1]] * repeats, torch.float32)
    hidden[1], w13[1], w13[3], w2[1], w2[3] = (torch.nan,) * 5
    assert not assert_experts(hidden, weights, ids, w13, w2)[1].any()
    assert not assert_experts(hidden, weights, ids.long() + 2**32, w13, w2).any()


@pytest.mark.parametrize(("tokens", "topk"), [(1, 2), (1, 64), (8, 8), (8, 64), (50, 8)])
def test_a_token_may_name_an_expert_twice(make, tokens, topk):
    hidden, _, w13, w2 = make_layer(make, tokens, 3, 72, 40)
    weights = make.normal(tokens, topk, dtype=torch.float32).abs()
    for ids in (make.integers(0, 3, tokens, topk), make.full(2, tokens, topk, dtype=torch.int32)):
        assert_experts(hidden, weights, ids, w13, w2)


@pytest.mark.parametrize("tokens", [1, 40])
def test_weight_is_applied_before_narrowing(make, tokens):
    hidden, w13, w2 = make.full(1, tokens, 16), make.full(1, 4, 32, 16), make.full(32, 4, 16, 16)
    weights, ids = make.full(0.25, tokens, 1, dtype=torch.float32), make.full(0, tokens, 1, dtype=torch.int32)
    assert ex.fused_experts(hidden, weights, ids, w13, w2).unique().tolist() == [32768]
    assert ex.fused_moe_forward(hidden, make.full(0, tokens, 4), w13, w2, 1, 4, False).unique().tolist() == [32768]


@pytest.mark.parametrize("tokens", [6, 60])
def test_nan_in_one_token_harms_no_other(make, tokens):
    hidden, logits, w13, w2 = make_layer(make, tokens, 4, 72, 40)
    clean = ex.fused_moe_forward(hidden, logits, w13, w2, 2, 4)
    hidden[1, 0] = logits[2] = torch.nan
    result = ex.fused_moe_forward(hidden, logits, w13, w2, 2, 4)
    assert result[1].isnan().all()
    assert not result[2].any()
    assert_same_bits((result[0], result[3:]), (clean[0], clean[3:]))


@pytest.mark.parametrize("tokens", [2, 30])
@pytest.mark.parametrize("float_type", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_routing_in_any_float(make, tokens, float_type):
    hidden, logits, w13, w2 = make_layer(make, tokens, 6, 72, 40)
    weights, ids = route(logits, 3)
    assert_experts(hidden, weights.to(float_type), ids, w13, w2)
    if float_type != torch.float64:
        logits = logits.round().to(float_type)  # with ties
        answers = expert_layer(hidden, *route(logits, 3), w13, w2)
        assert_rows_close(ex.fused_moe_forward(hidden, logits, w13, w2, 3, 6), *answers)


@pytest.mark.parametrize("shape", [(-1,), (1, -1)], ids=str)
def test_decode(device, matrix_dtype, shape):
    make = Maker(device, matrix_dtype)
    hidden, _, w13, w2 = make_layer(make, 1, 6, 264, 136)
    ids, weights = make.ints([5, 0, -1, 5, 3], torch.int64), make.normal(5)
    answer, plain = expert_layer(hidden, weights[None], ids[None], w13, w2)
    assert_rows_close(ex.moe_decode(hidden.view(shape), w13, w2, ids, weights), answer.view(shape), plain)


@pytest.mark.parametrize("unsort_in_gemm", [False, True])
@pytest.mark.parametrize("tokens", [1, 150])
def test_chain(device, matrix_dtype, tokens, unsort_in_gemm):
    hidden, logits, w13, w2 = make_layer(Maker(device, matrix_dtype), tokens, 6, 136, 72)
    weights, ids = ex.topk_softmax(logits, 3)
    ids[::2, 1] = -1
    result = chain(hidden, weights, ids, w13, w2, unsort_in_gemm)
    assert_rows_close(result, *expert_layer(hidden, weights, ids, w13, w2))


@pytest.mark.parametrize("batch", [(), (6,), (2, 3), (2, 0), (1, 2, 3)], ids=str)
def test_moe_forward_takes_leading_dimensions(make, batch):
    hidden, logits, w13, w2 = make_layer(make, torch.Size(batch).numel(), 10, 40, 24)
    result = ex_kernels.moe_forward(hidden.view(*batch, 40), logits.view(*batch, 10), w13, w2)
    assert_same_bits(result, ex.fused_moe_forward(hidden, logits, w13, w2, 8, 10).view(*batch, 40))


def test_moe_forward_refuses_other_leading_dimensions(make):
    hidden, logits, w13, w2 = make_layer(make, 6, 10, 40, 24)
    with pytest.raises(RuntimeError, match=r"moe_forward: gate has shape \[3, 2, 10\], but needs shape \[2, 3, E\]"):
        ex_kernels.moe_forward(hidden.view(2, 3, 40), logits.view(3, 2, 10), w13, w2)


@pytest.mark.parametrize("tokens", [8, 5000])
def test_a_hundred_calls_give_the_same_bits(cuda, tokens):
    arguments = make_layer(Maker(cuda), tokens, 64, 264, 136)
    first = ex.fused_moe_forward(*arguments, 8, 64)
    differences = sum((ex.fused_moe_forward(*arguments, 8, 64) != first).sum() for _ in range(100))
    assert differences == 0


@pytest.mark.parametrize("tokens", [8, 4096])
def test_scratch_is_bounded(cuda, tokens):
    if tier(cuda) == "torch" or (tier(cuda) == "portable" and tokens > 8):
        pytest.skip("the bound is the kernels'")
    topk, width, inner = 8, 1024, 512
    arguments = make_layer(Maker(cuda), tokens, 16, width, inner)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = ex.fused_moe_forward(*arguments, topk, 16)
    scratch = torch.cuda.max_memory_allocated() - before - result.nbytes
    assert scratch <= tokens * topk * (2 * (width + inner) + 32) + 2**22


@given(
    st.integers(1, 10) | st.integers(1, 400),
    st.tuples(st.integers(1, 9), st.integers(1, 20), st.integers(1, 300), st.integers(1, 200)),
    st.sampled_from([0.0, 3.0]),
)
def test_any_shape(device, tokens, shape, skew):
    topk, experts, width, inner = shape
    assert_layer(Maker(device, seed=tokens), tokens, min(topk, experts), experts, width, inner, skew)
