"""causal_conv1d against float64."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ex_kernels
from support import FLOATS, Maker, assert_rows_close, assert_same_bits
from support.linear_attention import batch, sequences


def conv_arguments(make, lengths, channels=136, width=4, history=3, ids=None):
    return batch(make, lengths, ids) | {
        "x": make.normal(sum(lengths), channels),
        "weight": make.normal(channels, width),
        "bias": make.normal(channels),
        "state": make.normal(len(lengths) + 1, channels, history),
    }


def run(arguments):
    out, state = torch.full_like(arguments["x"], torch.nan), arguments["state"].clone()
    ex_kernels.causal_conv1d(out, **arguments | {"state": state})
    return out, state


def check(arguments):
    x, weight, states = (arguments[name].cpu().double() for name in ("x", "weight", "state"))
    bias = 0 if arguments["bias"] is None else arguments["bias"].cpu().double()
    answer = torch.zeros_like(x)
    for slot, (begin, end) in sequences(arguments):
        for t in range(begin, end) if slot >= 0 else ():
            seen = torch.cat([states[slot], x[t, :, None]], dim=1)
            states[slot] = seen[:, 1:]
            answer[t] = (seen[:, -weight.shape[1] :] * weight).sum(1) + bias
    out, state = run(arguments)
    assert_rows_close(out, answer * answer.sigmoid() if arguments.get("activation", "silu") else answer)
    assert_same_bits(state, states.to(state.dtype))


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [4, 7])
def test_a_mixed_batch(device, dtype, width):
    lengths, ids = [1, 75, 0, 40, 2, 1, 5], [3, 0, 2, -1, 5, -7, 1]
    check(conv_arguments(Maker(device, dtype), lengths, width=width, history=width, ids=ids))


@pytest.mark.parametrize("width", range(1, 9))
def test_widths_and_lengths_of_state(make, width):
    for history in (width - 1, width, 21):
        check(conv_arguments(make, [1, 2, 3, 6, 7, 8, 33], 24, width, history))


@settings(max_examples=20)
@given(st.lists(st.integers(0, 70), min_size=1, max_size=5), st.integers(16, 1100), st.booleans(), st.booleans())
def test_any_batch(device, lengths, channels, biased, activated):
    arguments = conv_arguments(Maker(device), lengths, channels) | {"activation": "silu" if activated else None}
    check(arguments if biased else arguments | {"bias": None})


def test_many_sequences(make):
    check(conv_arguments(make, [1, 0, 37, 4] * 20, 16))


@pytest.mark.parametrize("other", FLOATS, ids=str)
def test_weight_and_bias_in_any_float(make, other):
    arguments = conv_arguments(make, [9, 1])
    for name in ("weight", "bias"):
        check(arguments | {name: arguments[name].to(other)})


def test_pieces_give_the_bits_of_the_whole(make):
    whole = conv_arguments(make, [100], 128) | {"activation": None}
    outputs, state = [], whole["state"]
    for begin, end in pairwise([0, 1, 2, 2, 4, 41, 44, 45, 100]):
        out, state = run(whole | batch(make, [end - begin]) | {"x": whole["x"][begin:end], "state": state})
        outputs.append(out)
    assert_same_bits((torch.cat(outputs), state), run(whole))


def test_in_place(make):
    arguments = conv_arguments(make, [200, 1, 70])
    expected = run(arguments)
    ex_kernels.causal_conv1d(arguments["x"], **arguments)
    assert_same_bits((arguments["x"], arguments["state"]), expected)


def test_an_infinity_reaches_only_its_window(make):
    arguments = conv_arguments(make, [20, 5], width=2) | {"activation": None}
    arguments["x"][[9, 19]], arguments["state"][:, :, :2] = torch.inf, torch.inf
    out, _ = run(arguments)
    assert (~out.isfinite()).any(1).nonzero().flatten().tolist() == [9, 10, 19]
