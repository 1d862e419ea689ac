"""`load` on odd or bad settings and values. test_int4_loading_faults.py has the missing and damaged files."""

import codecs
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("transformers.models")

import transformers

from ex_kernels.transformers import CheckpointError, load
from ex_kernels.transformers.checkpoint import files
from ex_kernels.transformers.checkpoint.filling import Filling
from support.checkpoints import Checkpoint, assert_like_stock

COMPRESSED = "compressed-tensors"
EXPERT, ATTENTION = "model.layers.1.mlp.experts.5.up_proj", "model.layers.1.self_attn.o_proj"
each_layer = pytest.mark.parametrize("layer", [EXPERT, ATTENTION])
each_scale = pytest.mark.parametrize(
    ("layout", "part"),
    [
        (COMPRESSED, "weight_scale"),
        ("fp8_block", "weight_scale_inv"),
        ("compressed_mxfp4", "weight_scale"),
        ("modelopt_nvfp4", "weight_scale_2"),
    ],
)


def assert_refused(checkpoint, folder, message, **options):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        load(checkpoint.write(folder), **options)


def rescale(checkpoint, key, exponent):
    scales = checkpoint.tensors[key]
    checkpoint.tensors[key] = scales + exponent if scales.dtype == torch.uint8 else scales.bfloat16() * 2.0**exponent


@each_layer
@pytest.mark.parametrize(
    ("layout", "part", "value", "message"),
    [
        ("gptq", "scales", torch.nan, "NaN or infinity"),
        ("awq", "scales", torch.inf, "NaN or infinity"),
        ("gptq", "g_idx", 99, "value 99, but needs 0 to"),
        ("gptq", "g_idx", 1, "groups of uneven sizes"),
        ("fp8_block", "weight_scale_inv", torch.nan, "NaN or infinity"),
        ("fp8_block", "weight", 0xFF, "a NaN"),
        ("compressed_mxfp4", "weight_scale", 255, "value 255"),
        ("modelopt_nvfp4", "weight_scale", 0x7F, "a NaN or a negative value"),
        ("modelopt_nvfp4", "weight_scale_2", torch.inf, "NaN or infinity"),
        ("compressed_nvfp4", "weight_global_scale", 0, "NaN or infinity"),
    ],
)
def test_a_bad_value_is_named(tmp_path, layer, layout, part, value, message):
    checkpoint = Checkpoint(format=layout)
    tensor = checkpoint.tensors[f"{layer}.{part}"].view(-1)
    (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor)[0] = value
    assert_refused(checkpoint, tmp_path, f"{layer}.{part} has {message}")


@each_layer
@each_scale
def test_scales_beyond_float16(tmp_path, layer, layout, part):
    checkpoint = Checkpoint(format=layout)
    rescale(checkpoint, f"{layer}.{part}", 24)
    with pytest.raises(CheckpointError, match=rf"{layer}\.weight_scale\w* has values beyond the range of float16"):
        load(checkpoint.write(tmp_path), dtype=torch.float16)
    assert load(tmp_path, dtype=torch.bfloat16).dtype == torch.bfloat16


@each_scale
def test_scales_below_float16_matter_unless_their_expert_is_dead(tmp_path, layout, part):
    checkpoint, experts = Checkpoint(format=layout), "model.layers.1.mlp.experts"
    rescale(checkpoint, f"{EXPERT}.{part}", -18)
    checkpoint.plain[f"{EXPERT}.weight"].zero_()
    assert_like_stock(load(checkpoint.write(tmp_path), dtype=torch.float16), checkpoint.stock_model())
    rescale(checkpoint, f"{experts}.5.down_proj.{part}", 14)
    with pytest.raises(CheckpointError, match=rf"{EXPERT}\.weight_scale\w* has values too small for float16"):
        load(checkpoint.write(tmp_path), dtype=torch.float16)
    checkpoint = Checkpoint(format=layout)
    rescale(checkpoint, f"{ATTENTION}.{part}", -18)
    assert_refused(checkpoint, tmp_path, "has values too small for float16", dtype=torch.float16)


@pytest.mark.parametrize(
    ("layout", "key", "spoil", "message"),
    [
        ("fp8_block", f"{EXPERT}.weight_scale_inv", None, f"lacks the tensor {EXPERT}.weight_scale"),
        ("fp8_block", f"{ATTENTION}.weight_scale_inv", None, f"or the tensor {ATTENTION}.weight_scale"),
        ("modelopt_nvfp4", f"{EXPERT}.weight_scale_2", None, f"lacks the tensor {EXPERT}.weight_scale_2"),
        ("compressed_nvfp4", f"{EXPERT}.weight_global_scale", None, f"lacks the tensor {EXPERT}.weight_global_scale"),
        (
            "compressed_nvfp4",
            f"{EXPERT}.weight_scale",
            lambda t: t[:, :4],
            "has shape [64, 4], but needs shape [64, 8]",
        ),
        ("fp8_block", f"{EXPERT}.weight", lambda t: t.to(torch.float8_e5m2), "has dtype float8_e5m2, but needs"),
        ("fp8_block", f"{EXPERT}.weight_scale_inv", lambda t: t.repeat(1, 4), "has 8 groups for 128 values"),
        ("gptq", f"{EXPERT}.qweight", lambda t: t[:12], "has shape [12, 64], but needs [16, 64] in 4 bits or [32, 64]"),
    ],
)
def test_a_bad_tensor_is_named_before_any_is_read(tmp_path, monkeypatch, layout, key, spoil, message):
    checkpoint = Checkpoint(format=layout)
    tensor = checkpoint.tensors.pop(key)
    if spoil:
        checkpoint.tensors[key], message = spoil(tensor).contiguous(), f"{key} {message}"
    monkeypatch.setattr(Filling, "fill", None)
    assert_refused(checkpoint, tmp_path, message)


def test_awqs_scaled_activation_is_not_dropped(tmp_path):
    checkpoint, key = Checkpoint("llama"), "model.layers.0.mlp.act_fn.scales"
    checkpoint.tensors[key] = torch.full((64,), 2.0)
    assert_refused(checkpoint, tmp_path, f"has the tensor {key}, which the model of config.json cannot use")


def test_what_cannot_be_known_or_joined(tmp_path, monkeypatch):
    monkeypatch.setattr(Filling, "fill", None)
    checkpoint = Checkpoint(format=lambda key: "compressed_mxfp4" if EXPERT in key else "compressed_nvfp4")
    assert_refused(checkpoint, tmp_path, f"{EXPERT}.weight is in mxfp4")
    checkpoint = Checkpoint(format=COMPRESSED, group_size=lambda key: 96 if key else 32, hidden_size=192)
    assert_refused(checkpoint, tmp_path, "needs the settings to say whether a group is 96 or 128")
    checkpoint = Checkpoint(format="gptq")
    del checkpoint.config["quantization_config"]
    assert_refused(checkpoint, tmp_path, "but no quantization_config in config.json")


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "auto"},
        {"dtype": None, "torch_dtype": "torch.float16"},
        {"attn_implementation": "flash_attention_2"},
        {"_attn_implementation": "someone/kernel", "experts_implementation": "sonicmoe"},
        {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}},
    ],
)
def test_odd_settings(tmp_path, settings):
    checkpoint = Checkpoint()
    checkpoint.config |= settings
    path = checkpoint.write(tmp_path) / "config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    model = load(tmp_path)
    assert model.dtype == torch.float16
    assert_like_stock(model, checkpoint.stock_model())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_act": "wiggle"}, "has hidden_act = 'wiggle', which transformers does not know"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"model_type": ["llama"]}, "has model_type = ['llama']"),
        ({"num_attention_heads": 0}, "config.json of"),
        ({"quantization_config": "gptq"}, "quantization_config has its value = 'gptq', but needs a JSON object"),
        ({"quantization_config": {"quant_method": "gptq", "bits": "4"}}, "bits = '4', but needs an integer"),
        ({"quantization_config": {"quant_method": "gptq", "sym": "false"}}, "sym = 'false', but needs true or false"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [0]}}, "needs two positive integers"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}}, "quant_algo = 'INT4_AWQ'"),
    ],
)
def test_bad_settings_are_named_before_the_weights_are_fetched(tmp_path, monkeypatch, settings, message):
    checkpoint = Checkpoint()
    checkpoint.config |= settings
    monkeypatch.setattr(files.Files, "open_tensors", None)
    assert_refused(checkpoint, tmp_path, message)


def test_two_loads_at_once(tmp_path, monkeypatch):
    """Each thread waits for the other in the middle of building its model, if both can be there."""
    folder, meeting = Checkpoint().write(tmp_path), threading.Barrier(2)
    kind = transformers.Qwen3MoeModel
    build = kind.__init__

    def meet(self, config):
        try:
            first = meeting.wait(0.5) == 0
        except threading.BrokenBarrierError:
            first = True
        threading.Event().wait(0 if first else 0.3)
        build(self, config)

    monkeypatch.setattr(kind, "__init__", meet)
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(load, [folder] * 2))
    assert {parameter.dtype for model in models for parameter in model.parameters()} == {torch.float16}
    assert torch.get_default_dtype() == torch.float32
