"""Compiled generation with a static cache: one graph, which holds our ops and follows new lengths and padding."""

import pytest
import torch

pytest.importorskip("transformers.models")

import transformers

from ex_kernels.transformers import patch
from support.models import CACHE, padded_batch, tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def generate(model, lengths, **options):
    settings = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**padded_batch(model.device, lengths), **settings, **options).logits)


def compiled(**options):
    config = transformers.CompileConfig(fullgraph=True, **options)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


def recording_backend(graphs):
    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if str(node.target).startswith("ex.")])
        return graph

    return backend


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text", "deepseek_v3", "gpt_oss"])
def test_one_graph_serves_every_step(family):
    settings = {"sliding_window": 32} if family == "gpt_oss" else {}
    stock, model, graphs = tiny_model(family, **settings), patch(tiny_model(family, **settings)), []
    options = compiled(backend=recording_backend(graphs), mode=None)
    for lengths in ((11, 4, 9), (11, 11, 11), (3, 11, 2)):
        torch.testing.assert_close(generate(model, lengths, **options), generate(stock, lengths), atol=5e-5, rtol=0)
    # A static sliding cache counts on the host, so it is traced once more, with that count as a symbol.
    assert len(graphs) == (2 if family == "gpt_oss" else 1)
    assert graphs[0].count("ex.fused_experts.default") == 2
    assert graphs[0].count("ex.paged_attention.default") == {"deepseek_v3": 0, "qwen3_5_moe_text": 1}.get(family, 2)


def test_a_sliding_cache_that_fills_on_the_way():
    stock, model, graphs = tiny_model("mixtral", sliding_window=13), tiny_model("mixtral", sliding_window=13), []
    ours = generate(patch(model), (11, 4, 9), **compiled(backend=recording_backend(graphs), mode=None))
    torch.testing.assert_close(ours, generate(stock, (11, 4, 9)), atol=5e-5, rtol=0)
    assert {graph.count("ex.paged_attention.default") for graph in graphs} == {2}


def test_4_bit_experts():
    model, graphs = patch(tiny_model("granitemoe"), int4=True, group_size=32), []
    ours = generate(model, (11, 4, 9), **compiled(backend=recording_backend(graphs), mode=None))
    torch.testing.assert_close(ours, generate(model, (11, 4, 9)), atol=5e-5, rtol=0)
    assert [graph.count("ex.fused_experts_quantized.default") for graph in graphs] == [2]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_the_interfaces_compile_without_patch_and_with_a_growing_cache(family):
    stock, model, graphs = tiny_model(family), tiny_model(family, attention="ex", experts="ex"), []
    step = torch.compile(model, fullgraph=True, dynamic=True, backend=recording_backend(graphs))
    ids = padded_batch(lengths=(5, 5))["input_ids"]
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    with torch.no_grad():
        for new in (ids, *ids.split(1, dim=1)):
            ours, theirs = (
                m(new.contiguous(), **{CACHE: c}).logits for m, c in zip((step, stock), caches, strict=True)
            )
            torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=0)
        assert len(graphs) <= 3
        assert "ex.flash_attn_prefill.default" in graphs[0]
        assert "ex.paged_attention.default" in graphs[1]
        # A graph cannot look at the padding, so it builds the whole mask.
        inputs = padded_batch(lengths=(11, 7, 9), side="right")
        torch.testing.assert_close(step(**inputs).logits, stock(**inputs).logits, atol=5e-5, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_inductor_with_graphs(cuda, family):
    model, counters = patch(tiny_model(family, cuda, torch.float16)), torch._dynamo.utils.counters["inductor"]
    skips = counters["cudagraph_skips"]
    for lengths in ((11, 4, 9), (3, 11, 11)):
        eager, replayed = generate(model, lengths), generate(model, lengths, **compiled())
        assert ((replayed - eager).norm(dim=2) / eager.norm(dim=2)).quantile(0.6) < 0.01
    assert counters["cudagraph_skips"] == skips
