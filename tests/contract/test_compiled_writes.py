"""torch.compile keeps what the in-place ops write, also when two of their arguments are views of one tensor."""

import pytest
import torch

import ex_kernels
from ex_kernels import _written_views
from support import Maker, assert_same_bits

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.skipif(not hasattr(torch.library, "register_torch_dispatch"), reason="needs torch 2.5"),
]


def test_a_write_is_declared(make):
    def zero_norm_add(out, x, weight):
        out.zero_()
        torch.ops.ex.rms_norm(out, x, weight, 0.0)
        return out + 1

    result = torch.compile(zero_norm_add, fullgraph=True)(make.output(3, 64), make.full(1, 3, 64), make.full(1, 64))
    assert (result == 2).all()


def _rotary(make, tokens):
    qkv, positions = make.normal(tokens, 768), make.integers(0, 40, tokens)
    return qkv, (positions, qkv[:, :512], qkv[:, 512:640], 128, make.normal(40, 128), True)


def _cache(make, tokens):
    kv, rows = make.normal(2, 3, 4, 16, 64), make.normal(2, tokens, 4, 64)
    return kv, (rows[0], rows[1], kv[0], kv[1], make.permutation(48)[:tokens])


def _fused_add(make, tokens):
    both = make.normal(2, tokens, 256)
    return both, (both[0], both[1], make.normal(256), 1e-6)


CALLS = {"rotary_embedding": _rotary, "reshape_and_cache": _cache, "fused_add_rms_norm": _fused_add}


@pytest.mark.parametrize("op", CALLS)
@pytest.mark.parametrize("raw", [False, True], ids=["function", "torch.ops"])
def test_two_written_views_as_graph_inputs(device, op, raw):
    function = getattr(torch.ops.ex if raw else ex_kernels, op)
    compiled = torch.compile(lambda *arguments: function(*arguments), fullgraph=True, dynamic=True)
    for tokens in (5, 9):
        (written, arguments), (expected, same) = (CALLS[op](Maker(device), tokens) for _ in range(2))
        with torch.inference_mode(not raw):
            compiled(*arguments)
        function(*same)
        assert_same_bits(written, expected)


def test_an_output_at_a_symbolic_offset(device):
    def into_the_tail(buffer, x, weight):
        ex_kernels.rms_norm(buffer[len(buffer) - len(x) :], x, weight, 0.0)

    make, compiled = Maker(device), torch.compile(into_the_tail, fullgraph=True, dynamic=True)
    for rows, tail in ((7, 3), (9, 4)):
        buffer = make.full(0, rows, 64)
        compiled(buffer, make.full(2, tail, 64), make.full(1, 64))
        assert buffer[:, 0].tolist() == [0] * (rows - tail) + [1] * tail


def test_two_written_views_cut_inside_the_graph(device):
    def step(qkv, kv, positions, table, weight):
        query, key, value = (qkv * 2).unflatten(1, (8, 64)).split([4, 2, 2], dim=1)
        ex_kernels.rms_norm(key, key, weight, 1e-6)
        ex_kernels.rotary_embedding(positions, query, key, 64, table, True)
        ex_kernels.reshape_and_cache(key, value, kv[0], kv[1], positions)
        return query.contiguous(), kv

    def arguments(tokens):
        make = Maker(device)
        qkv, kv = make.normal(tokens, 512), make.normal(2, 3, 2, 16, 64)
        return qkv, kv, make.permutation(48)[:tokens], make.normal(48, 64), make.normal(64)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for tokens in (5, 9):
        assert_same_bits(compiled(*arguments(tokens)), step(*arguments(tokens)))


def test_an_op_without_steps_keeps_what_it_reads_and_writes(device):
    def add_both(first, second, *, amount):
        first.add_(amount)
        second.add_(first)

    with torch.library._scoped_library("ex_test", "FRAGMENT") as library:
        library.define("add_both(Tensor(a!) first, Tensor(b!) second, *, float amount) -> ()")
        library.impl("add_both", add_both, "CompositeExplicitAutograd")
        op = torch.ops.ex_test.add_both.default
        _written_views.protect_written_views(op, None, library)
        compiled = torch.compile(lambda first, second: op(first, second, amount=2.0), fullgraph=True, dynamic=True)
        for rows in (5, 9):
            written, expected = (Maker(device).normal(3, rows, 8) for _ in range(2))
            compiled(written[1], written[2])
            add_both(expected[1], expected[2], amount=2.0)
            assert_same_bits(written, expected)
