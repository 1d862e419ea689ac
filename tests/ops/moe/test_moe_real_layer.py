"""A layer of Granite 3.1 MoE, with its outliers and skewed routing. extract_granite_layer.py makes the file."""

import os
from types import SimpleNamespace

import pytest
import torch

from support import assert_rows_close
from support.moe_chain import chain
from support.moe_reference import expert_layer

ex = torch.ops.ex
PATH = os.environ.get("EX_KERNELS_GRANITE_LAYER")
pytestmark = pytest.mark.skipif(not PATH, reason="needs EX_KERNELS_GRANITE_LAYER: see extract_granite_layer.py")
batches = pytest.mark.parametrize("rows", [slice(1), slice(8), slice(40), slice(None)], ids=["1", "8", "40", "all"])


@pytest.fixture
def layer(device, matrix_dtype):
    layer = SimpleNamespace(**torch.load(PATH, map_location=device, weights_only=True))
    layer.hidden, layer.w13, layer.w2 = (tensor.to(matrix_dtype) for tensor in (layer.hidden, layer.w13, layer.w2))
    # As on one rank of expert parallelism: the other experts' ids become -1.
    local = layer.topk_ids.new_full(layer.router_logits.shape[1:], -1)
    local[layer.kept] = torch.arange(len(layer.kept), device=device)
    layer.arguments = lambda rows: (
        layer.hidden[rows],
        layer.topk_weights[rows],
        local[layer.topk_ids[rows]],
        layer.w13,
        layer.w2,
    )
    return layer


def assert_right(result, layer, rows):
    """Against float64, and against what the model's own code gave in fp32."""
    answer, plain = expert_layer(*layer.arguments(rows))
    assert answer.any()
    assert_rows_close(result, answer, plain, floor=2)
    assert_rows_close(result, layer.output[rows].double(), plain, floor=2)


def test_router_chooses_as_the_model_does(layer):
    weights, ids = ex.topk_softmax(layer.router_logits, layer.topk_ids.shape[1])
    assert torch.equal(ids.long(), layer.topk_ids)
    torch.testing.assert_close(weights, layer.topk_weights)


@batches
def test_fused_experts(layer, rows):
    assert_right(ex.fused_experts(*layer.arguments(rows)), layer, rows)


@batches
def test_chain(layer, rows):
    assert_right(chain(*layer.arguments(rows), unsort_in_gemm=True), layer, rows)


@batches
def test_fused_moe_forward_with_the_other_experts_zero(layer, rows):
    experts, topk = layer.router_logits.shape[1], layer.topk_ids.shape[1]
    w13, w2 = (w.new_zeros(experts, *w.shape[1:]).index_copy_(0, layer.kept, w) for w in (layer.w13, layer.w2))
    result = ex.fused_moe_forward(layer.hidden[rows], layer.router_logits[rows], w13, w2, topk, experts)
    assert_right(result, layer, rows)
