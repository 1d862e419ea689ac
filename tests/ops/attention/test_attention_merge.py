"""The log-sum-exp of both attention ops, and merge_attention."""

from dataclasses import replace

import pytest
import torch

import ex_kernels
from support import Maker, assert_same_bits
from support.attention import Instance, Problem, solve_and_check
from support.judge import assert_rows_close

FORMS = {
    "decode": Problem(keys=(1, 0, 65, 1100)),
    "packed": Problem(queries=(1, 0, 129, 70, 3), keys=(1, 5, 129, 33, 0), page=None, margin=2),
    "split": Problem(queries=(9,), keys=(1100,), head_size=128),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "change", [{}, {"sinks": True}, {"scale": 4.0}, {"scale": -0.2, "alibi": True, "softcap": 2.0}], ids=str
)
def test_the_log_sum_exp(make, form, change):
    problem = replace(FORMS[form], **change)
    solve_and_check(make, replace(problem, lse=True))
    with_it, without = (Instance(Maker(make.device), replace(problem, lse=lse)).run() for lse in (True, False))
    assert_same_bits(with_it, without)


def test_a_shared_prefix_and_its_suffix_give_the_whole(device, matrix_dtype):
    make = Maker(device, matrix_dtype)
    whole = Instance(make, Problem(queries=(20,), keys=(300,), page=None, sinks=True, lse=True))
    arguments = whole.arguments()
    parts = []
    for keys, causal, sinks in ((slice(0, 270), False, whole.sinks), (slice(270, 300), True, None)):
        part = {name: arguments[name][keys] for name in ("key", "value")}
        part |= {name: torch.empty_like(arguments[name]) for name in ("out", "lse")}
        whole.run(
            arguments | part | {"cu_seqlens_k": make.ints([0, len(part["key"])]), "causal": causal, "sinks": sinks}
        )
        parts += [part["out"], part["lse"]]
    ex_kernels.merge_attention(arguments["out"], *parts, arguments["lse"])
    whole.lse = arguments["lse"]
    whole.check(arguments["out"])


@pytest.mark.sanitize
@pytest.mark.parametrize("size", [5, 128, 520])
def test_merge_against_float64_and_in_place(device, dtype, size):
    make = Maker(device, dtype)
    values, sums = make.normal(2, 7, 3, size), make.normal(2, 7, 3, scale=3.0, dtype=torch.float32)
    sums[:, 0] += 5000
    sums[0, 1] -= 200
    answer = (values.double() * sums.double().softmax(0)[..., None]).sum(0)
    out, lse = make.output(7, 3, size), make.output(7, 3, dtype=torch.float32)
    ex_kernels.merge_attention(out, values[0], sums[0], values[1], sums[1], lse)
    assert_rows_close(out, answer)
    torch.testing.assert_close(lse.double(), sums.double().logsumexp(0), rtol=1e-6, atol=1e-6)
    ex_kernels.merge_attention(values[1], values[0], sums[0], values[1], sums[1], sums[0])
    assert_same_bits([values[1], sums[0]], [out, lse])


def test_a_part_without_keys_may_hold_anything(make):
    kept, poison = make.normal(1, 64), make.output(1, 64)
    first, second = torch.stack([kept, poison, poison]), torch.stack([poison, kept, poison])
    sums = make.floats([[1.5, -torch.inf, -torch.inf], [-torch.inf, -70.0, -torch.inf]], torch.float32)[..., None]
    out, lse = make.output(3, 1, 64), make.output(3, 1, dtype=torch.float32)
    ex_kernels.merge_attention(out, first, sums[0], second, sums[1], lse)
    assert torch.equal(out, torch.stack([kept, kept, torch.zeros_like(kept)]))
    assert lse.flatten().tolist() == [1.5, -70.0, -torch.inf]
