"""topk_softmax, and the two sorts of slots by expert."""

import itertools
from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ex_kernels
from support import FLOATS, Guarded, Maker, assert_same_bits
from support.moe_reference import route, slots_by_expert

ex = torch.ops.ex
EXPERT_COUNTS = [1, 7, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 511, 512, 513, 1025, 4096]


def assert_routed(logits, topk, renormalize):
    weights, ids = ex.topk_softmax(logits, topk, renormalize)
    right_weights, right_ids = route(logits, topk, renormalize)
    assert_same_bits(ids, right_ids)
    torch.testing.assert_close(weights, right_weights.float(), rtol=2e-5, atol=1e-9)


@pytest.mark.parametrize("experts", EXPERT_COUNTS)
def test_topk(make, dtype, experts):
    logits = make.normal(37, experts, scale=3, dtype=dtype)
    for topk, renormalize in ((1, False), (8, True), (9, False), (33, True), (64, False)):
        assert_routed(logits, min(topk, experts), renormalize)


@pytest.mark.sanitize
@pytest.mark.parametrize("experts", [8, 64, 100, 256, 384, 1500])
def test_topk_of_ties_and_special_values(make, experts):
    palette = make.floats([nan, -inf, -65504, -1, -0.0, 0.0, 1, 65504, inf], torch.float32)
    rows = [palette[make.integers(0, colours, 4, experts).long()] for colours in range(1, len(palette) + 1)]
    lone = make.full(nan, 2, experts, dtype=torch.float32)
    lone[0, -1], lone[1, experts // 2] = -3e38, inf
    for renormalize in (False, True):
        assert_routed(torch.cat([*rows, lone]), 6, renormalize)


def test_logits_one_bit_apart_are_told_apart(make):
    for experts in (64, 256, 1000):
        steps = torch.stack([make.permutation(experts) for _ in range(5)])
        assert_routed((steps + 0x3F800000).view(torch.float32), 8, True)
        assert_routed(-(steps + 0x3F800000).view(torch.float32), 8, True)


def test_best_logits_all_in_one_lane(make):
    logits = make.normal(4, 512, dtype=torch.float32)
    logits[0, 5::32] += 10
    logits[1, 16:32] += 10
    logits[2, 3::16] += 10
    logits[3, -16:] += 10
    assert_routed(logits, 16, False)


def test_rows_without_a_finite_logit(make):
    rows = [[nan] * 8, [-inf] * 8, [0, 1, 2, 3, 4, inf, 6, 7], [inf, 0, inf, 0, 0, 0, 0, 0], [0] * 8]
    weights, ids = ex.topk_softmax(make.floats(rows), 4)
    assert ids.tolist() == [[0, 1, 2, 3], [0, 1, 2, 3], [5, 7, 6, 4], [0, 2, 1, 3], [0, 1, 2, 3]]
    assert weights.tolist() == [[0] * 4, [0] * 4, [1, 0, 0, 0], [0.5, 0.5, 0, 0], [0.25] * 4]


def test_one_nan_does_not_spoil_its_row(make):
    weights, ids = ex.topk_softmax(make.floats([[1, nan, 3, 2]]), 2)
    assert ids.tolist() == [[2, 3]]
    assert weights[0].tolist() == pytest.approx([0.7311, 0.2689], abs=1e-4)


def test_ties_and_underflow(make):
    assert ex.topk_softmax(make.full(0, 1, 384, dtype=torch.bfloat16), 4)[1].tolist() == [[0, 1, 2, 3]]
    assert ex.topk_softmax(make.floats([[0, -200, -150, -300]], torch.bfloat16), 2)[1].tolist() == [[0, 2]]


@pytest.mark.parametrize("experts", [60, 128, 256, 600])
def test_a_row_has_the_same_bits_in_any_batch(make, experts):
    logits = make.normal(20000 if make.device.type == "cuda" else 500, experts)
    assert_routed(logits, 8, False)
    weights, ids = ex.topk_softmax(logits, 8, False)
    for rows in (slice(0, 1), slice(3, 70), slice(-5, None)):
        assert_same_bits(ex.topk_softmax(logits[rows].clone(), 8, False), (weights[rows], ids[rows]))


@pytest.mark.parametrize("function", [ex.topk_softmax, ex_kernels.topk_softmax, ex_kernels.moe_topk_softmax], ids="opm")
def test_vllm_form(make, function):
    logits = make.normal(5, 20)
    for renormalize in ((), (True,)):
        weights, (ids, indices) = make.output(5, 3, dtype=torch.float32), make.output(2, 5, 3, dtype=torch.int32)
        assert function(weights, ids, indices, logits, *renormalize) is None
        assert_same_bits((weights, ids), ex_kernels.topk_softmax(logits, 3, bool(renormalize)))
        assert indices.tolist() == [[j * 5 + t for j in range(3)] for t in range(5)]


@pytest.mark.parametrize("weight_dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_vllm_form_with_other_weight_dtypes(make, weight_dtype):
    logits, weights = make.normal(5, 20), make.output(5, 3, dtype=weight_dtype)
    ex.topk_softmax(weights, *make.output(2, 5, 3, dtype=torch.int64), logits)
    assert_same_bits(weights, ex.topk_softmax(logits, 3, False)[0].to(weight_dtype))


@given(st.integers(0, 70), st.integers(1, 600), st.integers(1, 20), st.sampled_from(FLOATS), st.booleans())
def test_topk_of_any_shape(device, tokens, experts, topk, dtype, renormalize):
    assert_routed(Maker(device, dtype, seed=experts).normal(tokens, experts), min(topk, experts), renormalize)


def assert_sorted(ids, experts):
    groups = slots_by_expert(ids, experts)
    order, sizes = list(itertools.chain(*groups)), list(map(len, groups))
    rows = [-1] * ids.numel()
    for row, slot in enumerate(order):
        rows[slot] = row
    answers = [torch.tensor(x, dtype=torch.int32) for x in (rows, order + [-1] * (len(rows) - len(order)), sizes)]
    assert_same_bits(ex.moe_gen_idx(ids, experts), [*answers, torch.tensor(sizes).cumsum(0)])


def aligned(ids, experts, block, length, blocks):
    buffers = [Guarded(Maker(ids.device).output(size, dtype=torch.int32)) for size in (length, blocks, 1)]
    ex.moe_align_block_size(ids, experts, block, *(buffer.view for buffer in buffers))
    for buffer in buffers:
        buffer.assert_intact()
    return [buffer.view for buffer in buffers]


def assert_aligned(ids, experts, block, length=None, round_up=False):
    slots, listed, owners = ids.numel(), [], []
    for expert, group in enumerate(slots_by_expert(ids, experts)):
        listed += group + [slots] * (-len(group) % block)
        owners += [expert] * (len(listed) // block - len(owners))
    length = slots + experts * (block - 1) if length is None else length
    blocks = (length + round_up * (block - 1)) // block
    answers = (listed + [slots] * (length - len(listed)), owners + [-1] * (blocks - len(owners)), [len(listed)])
    assert_same_bits(aligned(ids, experts, block, length, blocks), [torch.tensor(x).int() for x in answers])


@pytest.mark.parametrize("slots", [1, 31, 33, 1023, 1025, 4095, 4096, 4097, 8193, 70001], ids=lambda slots: f"S{slots}")
@pytest.mark.parametrize("experts", [1, 8, 129, 1025, 4096])
def test_sorts(make, slots, experts):
    ids = make.integers(-1, experts + 1, slots)
    assert_sorted(ids, experts)
    assert_aligned(ids, experts, 16)


@pytest.mark.sanitize
@pytest.mark.parametrize(("tokens", "experts"), [(40, 64), (700, 64), (40, 4096), (700, 4096)])
def test_sorts_of_skewed_routing(make, tokens, experts):
    ids = torch.minimum(*make.integers(0, experts, 2, tokens, 8)) // 7 * 7
    ids[:, 0] = experts - 1
    assert_sorted(ids, experts)
    assert_aligned(ids, experts, 5)


def test_wide_ids_do_not_wrap_into_range(make):
    ids = make.ints([2**32, 1, 2**32 + 1, -(2**32), 0, 2**63 - 1, -(2**63), 65536], torch.int64)
    assert_sorted(ids, 4)
    assert_aligned(ids, 4, 2)


@pytest.mark.parametrize("round_up", [False, True])
@pytest.mark.parametrize("block", [1, 4, 48, 128])
def test_align_with_every_size_that_callers_use(make, block, round_up):
    for slots, experts in ((5, 9), (9, 9), (9 + 3 * block, 9)):
        worst = torch.arange(slots, device=make.device).clamp(max=experts - 1)  # each is one into its last block
        lengths = [slots + experts * (block - 1), slots + experts * block] + [slots * block] * (slots < experts)
        for length in lengths:
            assert_aligned(worst, experts, block, length, round_up)


def test_align_with_many_experts(make):
    sorted_ids, expert_ids, total = aligned(make.ints([[0, 1024]]), 1025, 4, 8, 2)
    assert (sorted_ids.tolist(), expert_ids.tolist(), total.item()) == ([0, 2, 2, 2, 1, 2, 2, 2], [0, 1024], 8)


def test_align_counts_past_16_bits(make):
    ids = make.full(255, 8193, 8, dtype=torch.int32)
    assert aligned(ids, 256, 16, 70000, 4375)[2].item() == 65552
    assert_aligned(ids, 256, 16)


@given(st.integers(0, 700), st.integers(1, 9), st.integers(1, 300), st.integers(1, 70))
def test_sorts_of_any_shape(device, tokens, topk, experts, block):
    ids = Maker(device, seed=tokens).integers(-2, experts + 2, tokens, topk)
    assert_sorted(ids, experts)
    assert_aligned(ids, experts, block)
