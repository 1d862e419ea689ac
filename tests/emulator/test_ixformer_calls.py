"""The calls that docs/migration.md gives for ixformer's reach the portable tier's kernels, emulated or on a GPU."""

import re
from pathlib import Path

import pytest
import torch

import ex_kernels as ex
from cases import CASES
from ex_kernels.portable.library import PortableCall
from support import assert_rows_close, tier
from support.moe_reference import expert_layer

PAGE = (Path(__file__).parents[2] / "docs/migration.md").read_text().partition("## From ixformer")[2]
NAMED = set(re.findall(r"\bex\.(\w+)", PAGE))


@pytest.fixture
def launches(device, monkeypatch):
    """The op of each call of a C entry point."""
    if tier(device) != "portable":
        pytest.skip("needs the portable tier")
    ops, launch = [], PortableCall.launch

    def noting(call, *arguments):
        ops.append(call.op)
        launch(call, *arguments)

    monkeypatch.setattr(PortableCall, "launch", noting)
    return ops


@pytest.mark.parametrize("name", sorted(NAMED - {"hgemm", "flash_attn_prefill"}))
def test_each_op_of_the_page(device, launches, name):
    case = next(case for case in CASES if case.name == name)
    case.run(case.seeded(device, size=3))
    assert name in launches


def test_ixformer_linear(make, launches):
    x, weight = make.normal(3, 64), make.normal(40, 64)
    assert_rows_close(ex.hgemm(x, weight.T), x.double() @ weight.double().T)
    assert launches == ["hgemm"]


def test_the_six_steps_of_the_expert_layer(make, launches):
    tokens, experts, topk, width, inner = 3, 8, 2, 64, 32
    hidden, logits = make.normal(tokens, width), make.normal(tokens, experts, dtype=torch.float32)
    w13, w2 = make.normal(experts, 2 * inner, width, scale=1 / 8), make.normal(experts, width, inner, scale=1 / 6)
    weights = make.output(tokens, topk, dtype=torch.float32)
    ids, indices = make.output(2, tokens, topk, dtype=torch.int32)

    ex.moe_topk_softmax(weights, ids, indices, logits)
    src_dst, dst_src, sizes, _ = ex.moe_gen_idx(ids, experts)
    rows = ex.moe_expand_input(hidden, src_dst, dst_src, topk)
    gated = ex.silu_and_mul(ex.group_gemm(rows, w13, sizes, 2 * inner))
    out = ex.moe_combine_result(ex.group_gemm(gated, w2, sizes, width, dst_src), weights)

    steps = "topk_softmax moe_gen_idx moe_expand_input group_gemm silu_and_mul group_gemm moe_combine_result"
    assert launches == steps.split()
    best = logits.double().softmax(1).topk(topk)
    assert_rows_close(out, *expert_layer(hidden, best.values, best.indices, w13, w2))
