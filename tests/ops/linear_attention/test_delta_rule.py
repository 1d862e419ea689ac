"""gated_delta_rule against the float64 recurrence."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ex_kernels
from support import Maker, assert_rows_close, assert_same_bits, tier
from support.graphs import capture
from support.linear_attention import TOKEN_INPUTS, batch, delta_arguments, recurrence, run_delta_rule, sequences


def assert_close(results, answers, floor=2.0):
    """A chunk's products take 16-bit operands, so a state is judged in the inputs' dtype too, head by head."""
    (out, state), (exact_out, exact_state) = results, answers
    assert_rows_close(out, exact_out, floor=floor)
    assert_rows_close(state.flatten(2).to(out.dtype), exact_state.flatten(2), floor=floor)


def check(arguments, floor=2.0):
    out, state = run_delta_rule(arguments)
    assert_close((out, state), recurrence(arguments), floor)
    used = {slot for slot, (begin, end) in sequences(arguments) if end > begin}
    spare = [slot for slot in range(len(state)) if slot not in used]
    assert_same_bits(state[spare], arguments["state"][spare])


@pytest.mark.sanitize
@pytest.mark.parametrize("sizes", [(128, 128), (144, 80)], ids=str)
def test_a_mixed_batch(device, matrix_dtype, sizes):
    lengths, ids = [1, 210, 0, 19, 3, 1, 17], [3, 0, 2, -1, 5, -7, 1]
    check(delta_arguments(Maker(device, matrix_dtype), lengths, sizes=sizes, ids=ids))


@pytest.mark.sanitize
@pytest.mark.parametrize("lengths", [[1] * 5, [1, 70, 0, 3, 17]], ids=["decode", "mixed"])
@pytest.mark.parametrize("constants", [torch.float16, torch.float32], ids=str)
def test_raw_gates(make, lengths, constants):
    arguments = delta_arguments(make, lengths, heads=(2, 4), sizes=(32, 48))
    a, b = make.normal(sum(lengths), 8, scale=2).chunk(2, 1)
    a_log, dt_bias = torch.tensor([[-6.0, -2.0, 2.5, 0.0], [25.0, 0.0, -8.0, -3.0]]).to(make.device, constants)
    check(arguments | {"log_decay": a, "beta": b, "a_log": a_log, "dt_bias": dt_bias})


def test_a_slow_decay_from_raw_gates_keeps_its_precision(make):
    """With beta 0 the state only decays, so it shows the gate. Each head's rate undoes its softplus."""
    arguments = delta_arguments(make, [1], heads=(1, 64), sizes=(16, 16))
    dt_bias = torch.linspace(-18, 30, 64, dtype=torch.float64, device=make.device).float()
    a_log = -torch.nn.functional.softplus(dt_bias.double()).log().float()
    gates = {"log_decay": make.full(0, 1, 64), "beta": make.full(-math.inf, 1, 64), "a_log": a_log, "dt_bias": dt_bias}
    _, state = run_delta_rule(arguments | gates)
    torch.testing.assert_close(state[1], arguments["state"][1] / math.e, rtol=3e-5, atol=0)


def test_lengths_around_the_kernels_limits(make):
    check(delta_arguments(make, [2, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 127, 128, 129, 257], sizes=(64, 32)))


@pytest.mark.parametrize("sizes", [(16, 256), (96, 192), (256, 16), (256, 256)], ids=str)
def test_head_sizes(make, sizes):
    check(delta_arguments(make, [75, 2], heads=(1, 1), sizes=sizes))


@settings(max_examples=12)
@given(st.lists(st.integers(0, 90), min_size=1, max_size=5), st.integers(1, 3), st.integers(1, 3), st.data())
def test_any_batch(device, lengths, key_heads, group, data):
    sizes = [16 * data.draw(st.integers(2, 10)) for _ in "kv"]
    ids = data.draw(st.permutations(range(-1, len(lengths))))[: len(lengths)]
    check(delta_arguments(Maker(device), lengths, (key_heads, key_heads * group), sizes, ids))


@pytest.mark.sanitize
def test_more_long_sequences_than_blocks(make):
    check(delta_arguments(make, [17, 1, 40, 18, 0, 66] * 7, heads=(1, 6), sizes=(32, 80)))


def test_a_few_prompts_among_many_decodes(make):
    lengths = [1] * 1100
    lengths[0], lengths[700], lengths[1099] = 40, 130, 70
    check(delta_arguments(make, lengths, heads=(1, 1), sizes=(32, 32)))


def test_decode_keeps_the_state_in_float32(make):
    arguments = delta_arguments(make, [1, 1, 4, 16], heads=(2, 4))
    (out, state), (exact_out, exact_state) = run_delta_rule(arguments), recurrence(arguments)
    assert_rows_close(out, exact_out, floor=0.1)
    assert_rows_close(state.flatten(2), exact_state.flatten(2))


def test_without_normalising(make):
    arguments = delta_arguments(make, [150, 5]) | {"normalize_qk": False, "scale": -3.0}
    arguments["key"] *= 0.07
    check(arguments)


def test_gates_in_any_float(make):
    arguments = delta_arguments(make, [70, 2], sizes=(32, 32))
    for first, second in ((torch.float16, torch.float64), (torch.float64, torch.bfloat16)):
        check(arguments | {"log_decay": arguments["log_decay"].to(first), "beta": arguments["beta"].to(second)})


@pytest.mark.parametrize("log_decay", [0.0, -1e-6, -5.0, -100.0, -1e30, -math.inf])
def test_very_weak_and_very_strong_decay(make, log_decay):
    arguments = delta_arguments(make, [200, 9])
    arguments["log_decay"].fill_(log_decay)
    check(arguments | {"scale": 1.0})


def test_weak_decay_between_resets(make):
    arguments = delta_arguments(make, [300])
    arguments["log_decay"][::7], arguments["log_decay"][64:110] = -math.inf, -1e4
    check(arguments | {"scale": 1.0})


@pytest.mark.parametrize(("distinct", "noise", "beta"), [(1, 0, 1), (1, 0, 0.99), (1, 0.05, 0.97), (3, 0, 0.99)])
def test_repeated_keys_with_beta_near_one(device, matrix_dtype, distinct, noise, beta):
    """Each output is then a sum of up to 64 rounded deltas that mostly cancel."""
    make = Maker(device, matrix_dtype)
    arguments = delta_arguments(make, [300])
    arguments["key"] = arguments["key"][make.integers(0, distinct, 300).long()] + noise * arguments["key"]
    arguments["query"] += arguments["key"]
    arguments["beta"].fill_(beta)
    arguments["log_decay"] *= 1e-4
    check(arguments, floor=5)


@pytest.mark.parametrize(("keys", "values"), [(1e-4, 2000), (5000, 0.01), (0, 2000)])
def test_keys_and_values_at_the_ends_of_float16(make, keys, values):
    arguments = delta_arguments(make, [100, 3]) | {"scale": 1.0}
    for name, factor in (("key", keys), ("query", keys or 1), ("value", values), ("state", values)):
        arguments[name] *= factor
    check(arguments)


@pytest.mark.slow
def test_32768_tokens(make):
    """The first head never forgets, and the second also learns slowly, so errors have every chance to add up."""
    arguments = delta_arguments(make, [32768], sizes=(64, 32))
    arguments["log_decay"][:, 0], arguments["log_decay"][:, 1] = 0, -1e-5
    arguments["beta"][:, 1] *= 0.01
    check(arguments, floor=3)


def test_pieces_give_what_the_whole_gives(make):
    whole = delta_arguments(make, [400])
    outputs, state = [], whole["state"]
    for begin, end in pairwise([0, 1, 2, 2, 67, 70, 87, 215, 231, 232, 400]):
        piece = {name: whole[name][begin:end] for name in TOKEN_INPUTS} | batch(make, [end - begin])
        out, state = run_delta_rule(whole | piece | {"state": state, "max_seqlen": end - begin})
        outputs.append(out)
    assert_close((torch.cat(outputs), state), [result.double() for result in run_delta_rule(whole)])


@pytest.mark.sanitize
@pytest.mark.parametrize("sizes", [(128, 128), (48, 64)], ids=str)
@pytest.mark.emulated
def test_a_step_has_the_same_bits_in_a_large_batch(cuda, sizes):
    """There the blocks are wider."""
    make = Maker(cuda)
    large = delta_arguments(make, [3, 2] + [1] * 38, (4, 32), sizes, ids=[0, -1, *range(1, 39)])
    out, state = run_delta_rule(large)
    assert_close((out, state), recurrence(large))
    alone = {name: large[name][:3] for name in TOKEN_INPUTS} | batch(make, [3], ids=[0])
    alone_out, alone_state = run_delta_rule(large | alone)
    assert_same_bits([alone_out, alone_state[0]], [out[:3], state[0]])


def test_a_nan_stays_in_its_sequence(make):
    arguments = delta_arguments(make, [40, 30, 5, 70])
    expected, _ = run_delta_rule(arguments)
    for name in TOKEN_INPUTS:
        spoiled = arguments[name].clone()
        spoiled[40:75] = torch.nan
        out, state = run_delta_rule(arguments | {name: spoiled})
        assert out[40:75].isnan().all()
        assert_same_bits([out[:40], out[75:]], [expected[:40], expected[75:]])
        assert state[[1, 4]].isfinite().all()


def test_rows_that_no_sequence_owns_are_left_alone(make):
    arguments = delta_arguments(make, [50, 10]) | {"cu_seqlens": make.ints([5, 45, 47])}
    (out, _), (answer, _) = run_delta_rule(arguments), recurrence(arguments)
    assert_rows_close(out[5:47], answer[5:47], floor=2)
    assert torch.cat([out[:5], out[47:]]).isnan().all()


def test_a_graph_goes_from_prefill_to_decode(cuda):
    if tier(cuda) == "torch":
        pytest.skip("the torch tier synchronises")
    make = Maker(cuda)
    arguments = delta_arguments(make, [100, 50, 50]) | {"max_seqlen": 200}
    graph, results = capture(lambda: run_delta_rule(arguments))
    for offsets in ([0, 200, 200, 200], [0, 1, 2, 3], [0, 1, 199, 200]):
        arguments["cu_seqlens"].copy_(make.ints(offsets))
        graph.replay()
        assert_same_bits(results, run_delta_rule(arguments))


@pytest.mark.huge
def test_a_pool_of_states_beyond_32_bits(cuda):
    arguments = delta_arguments(Maker(cuda), [40, 1], ids=[0, 1])
    out, expected = run_delta_rule(arguments)
    pool = torch.empty(2**16 + 2, 2, 128, 128, device=cuda)
    pool[-2:] = arguments["state"][:2]
    ex_kernels.gated_delta_rule(out, **arguments | {"state": pool, "state_ids": arguments["state_ids"] + 2**16})
    assert_same_bits(pool[-2:], expected[:2])
