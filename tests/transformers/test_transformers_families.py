"""Where a patched model runs its own layers, their single parts give stock transformers' logits through our ops."""

import functools
import logging

import pytest
import torch

pytest.importorskip("transformers.models")

from ex_kernels.transformers import patch
from support.model_logits import CHUNKS, assert_logits_match, experts_of, logits_in_chunks, worst_error
from support.models import FAMILIES, in_single_parts, padded_batch, recorded_ops, tiny_model

each_cache = pytest.mark.parametrize("cache", ["dynamic", "static"])


# The other families' single parts are replaced too, where they pass their trials.
RELATIVES = [
    "gemma", "gemma2", "glm4_moe", "granite", "granitemoeshared", "llama", "mistral", "phi3", "qwen2", "qwen2_moe",
    "qwen3", "qwen3_next",
]  # fmt: skip


def in_parts(*arguments, **settings):
    return in_single_parts(patch(tiny_model(*arguments, **settings)))


@functools.cache
def stock_logits(family):
    return logits_in_chunks(tiny_model(family), "dynamic")


def expected_calls(family):
    attention_layers = {"deepseek_v3": 0, "qwen3_5_moe_text": 1}.get(family, 2)
    norms = 7 if family == "qwen3_5_moe_text" else 9 if family in ("qwen3_moe", "olmoe", "deepseek_v3") else 5
    passes, steps = len(CHUNKS), CHUNKS.count(1)
    calls = {
        "fused_experts": 2 * passes,
        "grouped_topk" if family == "deepseek_v3" else "topk_softmax": 2 * passes,
        "rms_norm": norms * passes,
        "rotary_embedding": attention_layers * passes,
        "paged_attention": attention_layers * steps,
        "flash_attn_prefill": attention_layers * (passes - steps),
    }
    return {op: count for op, count in calls.items() if count}


@each_cache
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_and_our_ops_ran(device, matrix_dtype, family, cache):
    calls = assert_logits_match(in_parts(family, device, matrix_dtype), tiny_model(family), cache)
    assert calls == expected_calls(family)


@each_cache
@pytest.mark.parametrize("family", RELATIVES)
def test_related_models_match(family, cache):
    model = in_parts(family)
    with recorded_ops() as calls:
        assert worst_error(logits_in_chunks(model, cache), stock_logits(family)) < 2e-5
    assert {"paged_attention", "flash_attn_prefill", "rms_norm", "rotary_embedding"} <= set(calls)
    if experts_of(model):
        assert calls["fused_experts"] == calls["topk_softmax"] + calls["grouped_topk"] == 2 * len(CHUNKS)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss"])
def test_no_part_is_left_behind(device, family, caplog):
    model = in_single_parts(tiny_model(family, device, torch.float16))
    with caplog.at_level(logging.INFO, "ex_kernels.transformers"):
        calls = assert_logits_match(patch(model), tiny_model(family))
    assert calls == expected_calls(family)
    lines = [record.getMessage() for record in caplog.records if record.name == "ex_kernels.transformers"]
    assert sorted(line.partition(" of ")[0] for line in lines) == [
        "ex_kernels left the forward",
        *(f"ex_kernels replaced the {part}" for part in ("attention", "experts", "norm", "rotary", "routing")),
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_interfaces_work_without_patch(family):
    with recorded_ops() as calls:
        logits = logits_in_chunks(tiny_model(family, attention="ex", experts="ex"), "dynamic")
    assert worst_error(logits, stock_logits(family)) < 2e-5
    interfaces = ("fused_experts", "paged_attention", "flash_attn_prefill")
    assert calls == {op: count for op, count in expected_calls(family).items() if op in interfaces}


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "gelu_new", "swish"])
def test_other_activations(activation):
    stock, model = (tiny_model("qwen2_moe", hidden_act=activation) for _ in range(2))
    answer = logits_in_chunks(stock, "dynamic")
    for change, op in ((patch, "fused_moe_forward"), (in_single_parts, "fused_experts")):
        with recorded_ops() as calls:
            torch.testing.assert_close(logits_in_chunks(change(model), "dynamic"), answer, atol=3e-5, rtol=0)
        assert calls[op] == 2 * len(CHUNKS)


def test_gpt_oss_clamps():
    stock, model = (tiny_model("gpt_oss") for _ in range(2))
    for layer in (*stock.model.layers, *model.model.layers):
        layer.mlp.experts.gate_up_proj.data *= 8
    for change in (patch, in_single_parts):
        torch.testing.assert_close(*(logits_in_chunks(m, "dynamic") for m in (change(model), stock)), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"num_beams": 3}, {"use_cache": False}], ids=str
)
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_gives_the_same_tokens(family, options):
    settings = padded_batch() | options | {"max_new_tokens": 6, "do_sample": False}
    model = in_parts(family)
    with recorded_ops() as calls:
        tokens = model.generate(**settings)
    assert torch.equal(tokens, tiny_model(family).generate(**settings))
    attention_layers = {"deepseek_v3": 0, "qwen3_5_moe_text": 1}.get(family, 2)
    assert calls["paged_attention"] + calls["flash_attn_prefill"] == 6 * attention_layers
