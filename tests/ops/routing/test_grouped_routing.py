"""grouped_topk against a ranking in plain Python."""

import math

import pytest
import torch

import ex_kernels
from support import assert_rows_close, assert_same_bits

NAN, INF = math.nan, math.inf


def choose(scores, topk, groups, kept):
    size = len(scores) // groups
    best_groups = sorted(range(groups), key=lambda g: -sum(sorted(scores[g * size : (g + 1) * size])[-2:]))[:kept]
    return sorted((e for e in range(len(scores)) if e // size in best_groups), key=lambda e: -scores[e])[:topk]


@pytest.mark.sanitize
@pytest.mark.parametrize("biased", [True, False])
@pytest.mark.parametrize(
    ("experts", "topk", "groups", "kept"),
    [
        (256, 8, 8, 4),
        (384, 8, 1, 1),
        (160, 6, 8, 3),
        (1, 1, 1, 1),
        (33, 33, 3, 3),
        (70, 40, 70, 41),
        (4096, 64, 128, 64),
    ],
)
def test_choices_and_weights(make, dtype, experts, topk, groups, kept, biased):
    gating = make.normal(9, experts, dtype=dtype)
    bias = make.normal(experts, scale=0.3, dtype=dtype) if biased else None
    sigmoids = gating.cpu().double().sigmoid()
    scores = sigmoids + bias.cpu().double() if biased else sigmoids
    right_ids = torch.tensor([choose(row, topk, groups, kept) for row in scores.tolist()])
    for renormalize in (True, False):
        weights, ids = ex_kernels.grouped_topk(gating, topk, groups, kept, renormalize, bias=bias, scale=2.5)
        ids = ids.cpu().long()
        assert_same_bits(ids.sort().values, right_ids.sort().values)
        assert scores.gather(1, ids).diff().le(1e-6).all()
        chosen = sigmoids.gather(1, ids)
        assert_rows_close(weights, 2.5 * chosen / (chosen.sum(1, keepdim=True) if renormalize else 1))


@pytest.mark.parametrize(
    ("logits", "bias", "ids", "weights"),
    [
        ([0, 0, 0, 0, 0, 0], None, [0, 1], [0.5, 0.5]),
        ([0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 2], [5, 4], [0.5, 0.5]),
        ([9, -9, 1, 1, 0, 0], None, [2, 3], [0.5, 0.5]),  # the best expert's group loses
        ([30, 40, 0, 0, 0, 0], None, [1, 0], [0.5, 0.5]),  # both sigmoids round to 1
        ([NAN] * 6, None, [0, 1], [0, 0]),
        ([-INF, NAN, NAN, INF, NAN, -INF], None, [3, 2], [1, 0]),
        ([0, 0, 0, 0, 0, 0], [NAN, INF, 0, 0, -INF, INF], [2, 3], [0.5, 0.5]),
        ([0, 0, 0, 0, 0, 0], [-INF] * 6, [0, 1], [0.5, 0.5]),
    ],
)
def test_ties_and_values_that_are_not_finite(device, logits, bias, ids, weights):
    gating = torch.tensor([logits], dtype=torch.float32, device=device)
    bias = None if bias is None else torch.tensor(bias, dtype=torch.float32, device=device)
    got_weights, got_ids = ex_kernels.grouped_topk(gating, 2, 3, 1, bias=bias)
    assert (got_ids.tolist(), got_weights.tolist()) == ([ids], [weights])


def test_a_row_has_the_same_bits_in_any_batch(make):
    gating, bias = make.normal(70000, 12), make.normal(12, scale=0.2)
    whole = ex_kernels.grouped_topk(gating, 4, 4, 2, bias=bias)
    for row in (0, 33, 69999):
        alone = ex_kernels.grouped_topk(gating[row : row + 1], 4, 4, 2, bias=bias)
        assert_same_bits(alone, [result[row : row + 1] for result in whole])
