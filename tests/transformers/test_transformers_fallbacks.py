"""What our ops cannot compute exactly stays with the model's own code, and the log says so."""

import copy
import functools
import logging

import pytest
import torch
from torch import nn

pytest.importorskip("transformers.models")

import transformers
from transformers.models.mixtral.modeling_mixtral import MixtralAttention, MixtralRMSNorm, MixtralTopKRouter

from ex_kernels.transformers import patch
from support import matrix_dtypes, tier
from support.models import FAMILIES, look, padded_batch, recorded_ops, tiny_model
from support.process import run_python

ATTENTION_OPS = {"paged_attention", "flash_attn_prefill"}


@torch.no_grad()
def assert_same_logits(model, stock, atol=5e-5, **inputs):
    """Returns the ops that `model` ran. Rows of left padding see no key, and mean nothing."""
    inputs = inputs or padded_batch(stock.device)
    with recorded_ops() as calls:
        logits = model(**inputs).logits
    mask = inputs.get("attention_mask")
    rows = mask.cumsum(1) > 0 if mask is not None and mask.dim() == 2 else slice(None)
    torch.testing.assert_close(logits[rows], stock(**inputs).logits[rows], atol=atol, rtol=0)
    return calls


def odd_inputs(kind):
    inputs = padded_batch(lengths=(11, 7, 9), side="right")
    ids = inputs["input_ids"][:1]
    if kind == "hole":
        inputs = padded_batch()
        inputs["attention_mask"][0, 4] = 0
    elif kind == "packed":
        inputs = {"input_ids": ids, "position_ids": torch.arange(11)[None] % 6, "use_cache": False}
    elif kind == "4-D":
        inputs = {"input_ids": ids, "attention_mask": torch.linspace(-2, 0, 121).view(1, 1, 11, 11)}
    elif kind == "bidirectional":
        inputs = {"input_ids": ids, "is_causal": False}
    return inputs


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("kind", ["right", "hole", "packed", "4-D", "bidirectional"])
def test_other_masks_are_honoured(family, kind):
    calls = assert_same_logits(patch(tiny_model(family)), tiny_model(family), **odd_inputs(kind))
    if calls["fused_moe_forward"]:
        assert (family, kind) == ("gpt_oss", "packed")  # in some releases, gpt-oss ignores packing
    else:
        assert calls["fused_experts"] == 2
        assert not ATTENTION_OPS & set(calls)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_no_mask_at_all(device, family):
    stock, model = tiny_model(family, device), patch(tiny_model(family, device, torch.float16))
    ids = padded_batch(device)["input_ids"][:1]
    with torch.no_grad(), recorded_ops() as calls:
        errors = (model(ids).logits - stock(ids).logits).norm(dim=2)
    assert calls["flash_attn_prefill"] == 2
    assert errors.median() < 0.05


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_come_from_the_models_own_code(family, padded, caplog):
    inputs = padded_batch(lengths=(11, 4) if padded else (11, 11))
    stock, model = tiny_model(family), patch(tiny_model(family))
    with recorded_ops() as calls:
        for each in (stock, model):
            each.train()(**inputs).logits[inputs["attention_mask"].bool()].square().mean().backward()
    assert not calls
    for part in ("layers", "experts", "routing", "norm", "attention", *([] if family == "deepseek_v3" else ["rotary"])):
        assert caplog.text.count(f"runs the model's own {part}, because gradients are needed") == 1
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)


def test_a_dtype_that_the_kernels_refuse(cuda, dtype, caplog):
    if dtype in matrix_dtypes(cuda) or tier(cuda) == "portable":
        pytest.skip("this tier takes the dtype")
    stock, model = tiny_model("qwen3_moe", cuda), patch(tiny_model("qwen3_moe", cuda, dtype))
    inputs = padded_batch(cuda)
    with torch.no_grad(), recorded_ops() as calls:
        errors = (model(**inputs).logits - stock(**inputs).logits).norm(dim=2)[inputs["attention_mask"].bool()]
    assert errors.median() < 40 * torch.finfo(dtype).eps + 1e-3
    assert set(calls) == {"rms_norm", "rotary_embedding", "topk_softmax"}
    assert "dtype=torch.float16" in caplog.text


def test_autocast_and_float64():
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_logits(patch(tiny_model("granitemoe")), tiny_model("granitemoe"), atol=0.5)
    assert not assert_same_logits(patch(tiny_model("olmoe")).double(), tiny_model("olmoe", attention="sdpa").double())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_recorded_outputs(family):
    inputs = padded_batch(lengths=(9, 9)) | {"output_hidden_states": True, "output_router_logits": True}
    with torch.no_grad():
        for more in ({}, {"output_attentions": True}):
            ours, theirs = (model(**inputs, **more) for model in (patch(tiny_model(family)), tiny_model(family)))
            for name in ("hidden_states", "router_logits", *(["attentions"] if more else [])):
                assert len(ours[name]) >= 2
                torch.testing.assert_close(ours[name], theirs[name], atol=5e-5, rtol=0)


def test_a_hook_keeps_what_it_saw(caplog):
    seen = []
    for model in (patch(tiny_model("mixtral")), tiny_model("mixtral")):
        model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda module, args, output: seen.append(output))
        with torch.no_grad():
            model(**padded_batch())
    torch.testing.assert_close(*seen)
    assert "own rotary, because a hook may hold" in caplog.text


def test_the_log_names_what_was_replaced_and_left(caplog):
    with caplog.at_level(logging.INFO, "ex_kernels.transformers"):
        patch(tiny_model("deepseek_v3"))
        patch(tiny_model("deepseek_v3", qk_rope_head_dim=8))
    assert caplog.messages == [
        "ex_kernels replaced the norm of 1 DeepseekV3RMSNorm.",
        "ex_kernels replaced the forward of 2 DeepseekV3DecoderLayer.",
        "ex_kernels replaced the experts of 2 DeepseekV3Experts.",
        "ex_kernels left the attention of 2 DeepseekV3Attention, because keys and values differ in head size.",
        "ex_kernels replaced the norm of 9 DeepseekV3RMSNorm.",
        "ex_kernels replaced the routing of 2 DeepseekV3TopkRouter.",
        "ex_kernels left the forward of 2 DeepseekV3DecoderLayer, because its qk_rope_head_dim 8 is not a multiple of "
        "16 up to 64.",
    ]


class CentredRMSNorm(MixtralRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class LateEpsRMSNorm(MixtralRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


@pytest.mark.parametrize("kind", [CentredRMSNorm, LateEpsRMSNorm])
def test_a_norm_is_not_matched_by_its_name(kind, caplog):
    stock, model = tiny_model("mixtral"), tiny_model("mixtral")
    stock.model.norm.__class__ = model.model.norm.__class__ = kind
    assert assert_same_logits(patch(model), stock).keys() & {"rms_norm", "fused_norm_linear"} == {"fused_norm_linear"}
    assert f"left the norm of 1 {kind.__name__}" in caplog.text


def test_a_router_that_has_changed_is_left(monkeypatch, caplog):
    own = MixtralTopKRouter.forward
    monkeypatch.setattr(MixtralTopKRouter, "forward", lambda self, hidden: own(self, 2 * hidden))
    assert "topk_softmax" not in assert_same_logits(patch(tiny_model("mixtral")), tiny_model("mixtral"))
    assert "routes a trial input differently" in caplog.text


def test_experts_that_have_changed_are_left(monkeypatch, caplog):
    monkeypatch.setattr("transformers.activations.SiLUActivation.forward", lambda self, x: x * torch.sigmoid(2 * x))
    assert "fused_experts" not in assert_same_logits(patch(tiny_model("mixtral")), tiny_model("mixtral"))
    assert "left the experts of 2 MixtralExperts, because its own code gives another result" in caplog.text


def test_a_decorator_on_attention_still_runs_around_our_rotary(monkeypatch):
    def halving(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            output, weights = function(*args, **kwargs)
            return output / 2, weights

        return wrapper

    monkeypatch.setattr(MixtralAttention, "forward", halving(halving(MixtralAttention.forward)))
    assert assert_same_logits(patch(tiny_model("mixtral")), tiny_model("mixtral"))["rotary_embedding"] == 2


def test_a_decorator_that_hides_its_function_keeps_the_rotary(monkeypatch, caplog):
    @functools.wraps(MixtralAttention.forward)
    def wrapper(*args, **kwargs):
        return wrapper.__wrapped__(*args, **kwargs)

    monkeypatch.setattr(MixtralAttention, "forward", wrapper)
    assert "rotary_embedding" not in assert_same_logits(patch(tiny_model("mixtral")), tiny_model("mixtral"))
    assert "left the rotary of 2 MixtralAttention, because its forward has a decorator" in caplog.text


def test_an_argument_that_only_sdpa_reads(caplog):
    inputs = padded_batch(lengths=(11, 11)) | {"position_bias": torch.linspace(-3, 3, 484).view(1, 4, 11, 11).sin()}
    assert_same_logits(patch(tiny_model("qwen3_moe")), tiny_model("qwen3_moe", attention="sdpa"), **inputs)
    assert "own attention, because it is given position_bias" in caplog.text


@pytest.mark.parametrize(
    ("family", "settings", "left", "reason"),
    [
        ("mixtral", {"hidden_act": "relu"}, {"fused_experts", "fused_moe_forward"}, "not SiLU or GELU"),
        ("qwen3_moe", {"head_dim": 20}, ATTENTION_OPS, "not a multiple of 8"),
        ("cohere", {}, ATTENTION_OPS, "model type"),
        ("gpt_neox", {}, ATTENTION_OPS, "model type"),
    ],
)
def test_unsupported_parts(family, settings, left, reason, caplog):
    stock = tiny_model(family, **settings)
    assert not left & set(assert_same_logits(patch(tiny_model(family, **settings)), stock))
    assert reason in caplog.text
    experts = "ex" if family in FAMILIES else "eager"
    assert not left & set(assert_same_logits(tiny_model(family, attention="ex", experts=experts, **settings), stock))


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_a_saved_model_loads_in_stock_transformers(family, tmp_path):
    stock, model = tiny_model(family), patch(tiny_model(family))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert '"ex"' not in (tmp_path / "config.json").read_text()
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), atol=0, rtol=0)
    assert not assert_same_logits(loaded, stock)


@pytest.mark.filterwarnings("error:.* is copied on every call")
@pytest.mark.parametrize("patched", [True, False])
def test_transposed_experts_are_reordered_once(device, patched):
    model = tiny_model("gpt_oss", device, torch.float16, experts="ex")
    experts = (patch(model) if patched else model).model.layers[0].mlp.experts
    places = []
    for _ in range(2):
        with torch.inference_mode():
            model(**padded_batch(device))
        places.append(
            [(p.data_ptr(), p.stride(1), p.is_inference()) for p in (experts.gate_up_proj, experts.down_proj)]
        )
    assert places[0] == places[1]
    assert [place[1:] for place in places[0]] == [(1, False)] * 2


def test_patching_twice_changes_nothing_and_no_other_model():
    stock, model = tiny_model("qwen3_moe"), patch(tiny_model("qwen3_moe"))
    calls = assert_same_logits(model, stock)
    assert assert_same_logits(patch(model), stock) == calls
    assert not assert_same_logits(stock, stock)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_layers_offloaded_by_accelerate(family, tmp_path):
    pytest.importorskip("accelerate")
    stock = tiny_model(family)
    stock.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.0"], "cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "disk"
    )
    in_memory = patch(tiny_model(family))
    in_memory.model.layers[1].register_forward_pre_hook(look)
    calls = assert_same_logits(patch(model), stock)
    assert calls == assert_same_logits(in_memory, stock)
    assert calls["fused_moe_forward"] == calls["fused_experts"] == 1


def test_the_vision_tower_keeps_its_attention():
    text = tiny_model("qwen3_5_moe_text").config.to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    stock = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model = patch(copy.deepcopy(stock))
    assert assert_same_logits(model, stock)["flash_attn_prefill"] == 1
    assert model.config.vision_config._attn_implementation == "sdpa"


def test_patch_refuses_what_is_not_a_model():
    with pytest.raises(TypeError, match="patch: model has type Linear, but needs a transformers model"):
        patch(nn.Linear(2, 2))


@pytest.mark.slow
def test_transformers_is_optional():
    script = """
import sys, ex_kernels
assert "transformers" not in sys.modules
sys.modules["transformers"] = None
try:
    ex_kernels.transformers
except ImportError as error:
    print(error)
"""
    assert "needs transformers: pip install" in run_python("-c", script)
