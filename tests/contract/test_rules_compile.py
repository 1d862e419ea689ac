"""torch.compile and opcheck."""

import pytest
import torch

import ex_kernels
from cases import each_case
from cases.moe import FORWARD
from support import assert_agree, assert_same_bits
from support.judge import without_nan

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.skipif(not hasattr(torch.library, "opcheck"), reason="needs a torch that compiles custom ops"),
]


@each_case
def test_opcheck(device, case, monkeypatch):
    # opcheck looks for writes with allclose, which torch lacks for float8.
    allclose = torch.allclose
    monkeypatch.setattr(
        torch, "allclose", lambda *pair, **kw: allclose(*(t.float() if t.itemsize == 1 else t for t in pair), **kw)
    )
    # opcheck compares buffers with ==, so they start without NaN.
    arguments = case.seeded(device)
    arguments |= {name: without_nan(arguments[name]) for name in case.written if arguments.get(name) is not None}
    outcomes = torch.library.opcheck(case.overload, (), arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


@each_case
def test_one_graph_serves_every_size(device, case):
    function = case.function
    compiled = torch.compile(lambda arguments: function(**arguments), fullgraph=True, dynamic=True)
    for turn, size in enumerate((case.size + 4, case.size + 10)):
        arguments = case.seeded(device, size=size)
        with torch._dynamo.config.patch(error_on_recompile=turn > 0):
            results = case.results(compiled(arguments), arguments)
        assert_same_bits(results, case.run(case.seeded(device, size=size)))


def _route_into(buffer, gating):
    tokens = len(gating)
    weights = gating.new_empty(tokens, 3)
    return ex_kernels.moe_topk_softmax, (weights, *buffer[tokens : 7 * tokens].view(2, tokens, 3), gating)


def _align_into(buffer, gating):
    ids, tokens = gating.argmax(1), len(gating)
    views = buffer[tokens : 3 * tokens], buffer[3 * tokens : 4 * tokens], buffer[4 * tokens : 4 * tokens + 1]
    return ex_kernels.moe_align_block_size, (ids, 6, 2, *views)


@pytest.mark.parametrize("prepare", [_route_into, _align_into])
@pytest.mark.parametrize("cut", ["outside", "inside"])
def test_routing_into_views_of_one_buffer(make, prepare, cut):
    """The views are cut outside the graph and passed in, or inside it at symbolic offsets."""

    def call(function, arguments):
        function(*arguments)

    def cut_and_call(buffer, gating):
        call(*prepare(buffer, gating))

    compiled = torch.compile(call if cut == "outside" else cut_and_call, fullgraph=True, dynamic=True)
    for tokens in (11, 14):
        gating, (written, expected) = make.normal(tokens, 6), (make.output(100, dtype=torch.int32) for _ in range(2))
        compiled(*(prepare(written, gating) if cut == "outside" else (written, gating)))
        cut_and_call(expected, gating)
        assert_same_bits(written, expected)


def test_moe_chain_and_batched_forward_in_one_graph(device):
    def both(hidden, router_logits, w13, w2, topk, num_experts):
        weights, ids = torch.ops.ex.topk_softmax(router_logits, topk)
        src_dst, dst_src, sizes, _ = torch.ops.ex.moe_gen_idx(ids, num_experts)
        rows = torch.ops.ex.moe_expand_input(hidden, src_dst, dst_src, topk)
        inner = torch.ops.ex.silu_and_mul(torch.ops.ex.group_gemm(rows, w13, sizes, w13.shape[1]))
        chained = torch.ops.ex.moe_combine_result(torch.ops.ex.moe_expert_gemm(inner, w2, sizes), weights, src_dst)
        return chained, ex_kernels.moe_forward(hidden[None], router_logits[None], w13, w2, topk)[0]

    compiled = torch.compile(both, fullgraph=True, dynamic=True)
    for tokens in (5, 50):
        arguments = FORWARD.seeded(device, size=tokens)
        chained, fused = compiled(**arguments)
        assert_same_bits((chained, fused), both(**arguments))
        assert_agree([chained], [fused])
