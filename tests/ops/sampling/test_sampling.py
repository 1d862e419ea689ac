"""sample against float64 and transformers' processors. Inputs are made on the host, so every device gets the same."""

import math

import pytest
import torch

import ex_kernels
from support import Maker

INF, NAN = math.inf, math.nan
LAST_UNIFORM = 1 - 2**-24
FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 50, "temperature": 0.7},
    {"top_k": 3000, "temperature": 2.0},
    {"top_p": 0.9},
    {"top_p": 0.5, "temperature": 3.0},
    {"min_p": 0.01, "temperature": 1.3},
    {"top_k": 20, "top_p": 0.95, "temperature": 0.6},
    {"top_k": 2000, "top_p": 0.999, "temperature": 4.0},
    {"top_k": 900, "top_p": 0.8, "min_p": 0.1, "temperature": 2.5, "repetition_penalty": 1.3},
]


def draw(device, row, uniforms, seen=None, **settings):
    """The choice from one row of logits at each of `uniforms`."""
    uniform = torch.as_tensor(uniforms, dtype=torch.float32).to(device)
    rows = len(uniform)
    named = {
        name: torch.full((rows,), value, dtype=torch.int64 if name == "top_k" else torch.float32, device=device)
        for name, value in settings.items()
    }
    seen = None if seen is None else seen.to(device).expand(rows, -1)
    return ex_kernels.sample(torch.as_tensor(row).to(device).expand(rows, -1), uniform, seen=seen, **named).cpu()


def reachable(device, row, **settings):
    """The tokens that a fine sweep of `uniform` draws from a short row."""
    return draw(device, row, [*(step / 64 for step in range(64)), LAST_UNIFORM], **settings).unique().tolist()


def exact_probabilities(row, seen=None, repetition_penalty=1.0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = row.float()
    if seen is not None:  # in float32, which decides what ties
        scores = torch.where(seen & (scores < 0), scores * repetition_penalty, scores)
        scores = torch.where(seen & (scores > 0), scores / repetition_penalty, scores)
    scores = scores.double()
    weights = ((scores - scores.max()) / temperature).exp()
    if 0 < top_k < len(row):
        weights[scores < scores.topk(top_k).values[-1]] = 0
    rising = scores.argsort(stable=True)
    weights[rising[:-1][weights[rising].cumsum(0)[:-1] <= (1 - top_p) * weights.sum()]] = 0
    weights[weights < min_p] = 0
    return weights / weights.sum()


def assert_draws(device, row, probabilities, **settings):
    """Aims at the middle of the narrowest kept tokens that float32 can hit, and of others.

    One token more or less in the kept set would move those aims by about a token's width.
    """
    tokens = (probabilities > 1e-6).nonzero()[:, 0]
    tokens = tokens[probabilities[tokens].argsort(stable=True)]
    tokens = torch.cat(
        [tokens[:4], tokens[len(tokens) // 2 :][:2], tokens[-2:], tokens.min()[None], tokens.max()[None]]
    )
    middles = (probabilities.cumsum(0) - probabilities / 2)[tokens]
    *aimed, first, last = draw(device, row, [*middles.tolist(), 0.0, LAST_UNIFORM], **settings).tolist()
    assert aimed == tokens.tolist(), settings
    assert probabilities[first] > 0 and first <= tokens.min()
    assert probabilities[last] > 0 and last >= tokens.max()


def assert_exact(device, row, **settings):
    assert_draws(device, row, exact_probabilities(row, **settings), **settings)


def seen_for(size, settings):
    return {"seen": torch.arange(size) % 3 == 1} if "repetition_penalty" in settings else {}


@pytest.mark.parametrize("size", [1, 7, 4096, 9001])
def test_filters(device, dtype, size):
    make = Maker("cpu", dtype)
    for settings in FILTERS:
        assert_exact(device, make.normal(size, scale=3.0), **settings, **seen_for(size, settings))


@pytest.mark.parametrize("size", [32000, 151936, 262144, 300007])
def test_real_vocabularies(cuda, dtype, size):
    make = Maker("cpu", dtype)
    for settings in FILTERS:
        assert_exact(cuda, make.normal(size, scale=4.0), **settings, **seen_for(size, settings))


def test_the_largest_vocabulary_of_equal_logits(cuda):
    row = torch.zeros(2**22, dtype=torch.float16)
    assert draw(cuda, row, [0.0, 0.5, LAST_UNIFORM]).tolist() == [0, 2**21, 2**22 - 1]
    assert draw(cuda, row, [0.0, LAST_UNIFORM], top_k=5, top_p=0.25).tolist() == [3 * 2**20, 2**22 - 1]


@pytest.mark.sanitize
def test_crowded_bins(device):
    """Few distinct logits; and many that differ only in their last bits, far from the best and the worst."""
    make = Maker("cpu", torch.float32)
    close = 1 + make.integers(0, 3000, 9001) * 2.0**-23
    close[:2] = torch.tensor([5.0, -20.0])
    for row in (make.normal(9001).round(), torch.zeros(9001), close):
        for settings in ({"top_k": 700}, {"top_p": 0.4}, {"top_k": 5000, "top_p": 0.7}):
            assert_exact(device, row, **settings)


def test_transformers_keeps_the_same_tokens(device):
    processors = pytest.importorskip("transformers.generation.logits_process")
    make = Maker("cpu", torch.float32)
    for settings in FILTERS:
        row, seen = make.normal(3001, scale=3.0), seen_for(3001, settings)
        history = seen["seen"].nonzero().T if seen else None
        scores = row[None].clone()
        for name, processor in (
            ("repetition_penalty", processors.RepetitionPenaltyLogitsProcessor),
            ("temperature", processors.TemperatureLogitsWarper),
            ("top_k", processors.TopKLogitsWarper),
            ("top_p", processors.TopPLogitsWarper),
            ("min_p", processors.MinPLogitsWarper),
        ):
            if name in settings:
                scores = processor(settings[name])(history, scores)
        probabilities = scores[0].double().softmax(0)
        assert torch.equal(probabilities > 0, exact_probabilities(row, **settings, **seen) > 0)
        assert_draws(device, row, probabilities, **settings, **seen)


def test_the_distribution(device):
    make, draws = Maker("cpu"), 4000
    row, settings = make.normal(60), {"temperature": 1.5, "top_k": 30, "top_p": 0.9}
    uniforms = torch.rand(draws, generator=make.generator)
    counts = draw(device, row, uniforms, **settings).bincount(minlength=60)
    expected = exact_probabilities(row, **settings) * draws
    kept = expected > 0
    assert torch.equal(counts > 0, kept)
    assert ((counts - expected).square() / expected)[kept].sum() < 2.5 * kept.sum()  # chi-squared


@pytest.mark.sanitize
@pytest.mark.parametrize("size", [1, 9, 20011])
def test_greedy_takes_the_first_largest_after_the_penalty(device, dtype, size):
    make = Maker("cpu", dtype)
    logits, seen = make.normal(5, size).round(), make.integers(0, 2, 5, size, dtype=torch.bool)
    logits[1] -= 10
    logits[2, -1] = 9
    penalty = torch.tensor([2.0, 2.0, 1.0, 0.5, 1.3])
    scores = logits.double() * torch.where(seen, penalty.double()[:, None] ** -logits.double().sign(), 1.0)
    assert ex_kernels.sample(logits.to(device)).tolist() == logits.argmax(1).tolist()
    tokens = ex_kernels.sample(logits.to(device), repetition_penalty=penalty.to(device), seen=seen.to(device))
    assert tokens.tolist() == scores.argmax(1).tolist()


@pytest.mark.sanitize
def test_each_row_has_its_own_settings_and_the_same_choice_in_any_batch(device):
    make, rows = Maker("cpu"), 70
    turn = torch.arange(rows)
    batch = {
        "logits": make.normal(rows, 20000, scale=2.0),
        "uniform": torch.rand(rows, generator=make.generator),
        "temperature": torch.tensor([0.0, 1.0, 0.6])[turn % 3],
        "top_k": torch.tensor([0, 40])[turn % 2].int(),
        "top_p": torch.tensor([1.0, 1.0, 0.9, 0.5, 0.8])[turn % 5],
    }
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    tokens = ex_kernels.sample(**batch)
    assert torch.equal(tokens[::3], batch["logits"][::3].argmax(1))
    for row in range(0, rows, 4):
        assert ex_kernels.sample(**{name: tensor[row : row + 1] for name, tensor in batch.items()}) == tokens[row]


def test_ties(device):
    row = [1.0, 2.0, 1.0, 2.0, 0.0, 1.0]
    assert reachable(device, row, top_k=1) == [1, 3]
    assert reachable(device, row, top_k=3) == [0, 1, 2, 3, 5]
    assert reachable(device, row, top_p=0.0) == [3]
    assert reachable(device, row, top_p=0.65) == [1, 3, 5]
    assert reachable(device, row, min_p=1.0) == [1, 3]
    assert reachable(device, [-0.0, 0.0, -1.0], top_k=1) == [0, 1]
    assert reachable(device, [-0.0, 0.0, -1.0], temperature=0.0) == [0]


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 3}, {"top_p": 0.99}, {"min_p": 1e-3}, {"temperature": INF, "top_k": 4, "top_p": 0.99}],
    ids=str,
)
def test_logits_that_are_not_finite(device, settings):
    assert reachable(device, [-INF, 1.0, NAN, 1.5, -INF], **settings) == [1, 3]
    assert reachable(device, [0.0, INF, NAN, 3e38, INF], **settings) == [1, 4]
    assert reachable(device, [NAN, -INF, NAN, -INF, -INF], **settings) == [0]
    assert reachable(device, [-INF, NAN, -3e38, -INF, -INF], **settings) == [2]


def test_greedy_on_logits_that_are_not_finite(make):
    logits = make.floats([[NAN, 1, 2], [NAN, -INF, NAN], [1, INF, INF], [-INF, NAN, -5]])
    assert ex_kernels.sample(logits).tolist() == [2, 0, 1, 2]


def test_settings_out_of_range(device):
    row, seen = [0.5, 1.0, -0.5, 0.0], torch.tensor([True, True, False, True])
    sweep = [step / 32 for step in range(32)]
    plain = draw(device, row, sweep)
    assert plain.unique().tolist() == [0, 1, 2, 3]
    for name, neutral in {
        "temperature": [1.0],
        "top_k": [0, -1, 4, 2**32 + 1, -(2**32) + 1],
        "top_p": [1.0, 2.0, INF, NAN],
        "min_p": [0.0, -1.0, -INF, NAN],
        "repetition_penalty": [1.0, 0.0, -2.0, INF, NAN],
    }.items():
        for value in neutral:
            assert torch.equal(draw(device, row, sweep, seen, **{name: value}), plain), (name, value)
    for name, strictest in {"temperature": [0.0, -1.0, NAN, 1e-40], "top_p": [-1.0, -INF], "min_p": [2.0, INF]}.items():
        for value in strictest:
            assert draw(device, row, sweep, **{name: value}).unique().tolist() == [1], (name, value)
    assert draw(device, row, sweep, temperature=INF).bincount().tolist() == [8] * 4
    assert draw(device, [-INF, *row, -INF], [-1.0, -INF, NAN, 1.0, 7.0, INF]).tolist() == [1, 1, 1, 4, 4, 4]
