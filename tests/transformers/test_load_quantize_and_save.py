"""`quantize=`, and `save_pretrained` of a model with packed layers."""

import json
import re
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("transformers.models")

import transformers

import ex_kernels
from ex_kernels.quant import FORMATS
from ex_kernels.transformers import CheckpointError, load, patch
from ex_kernels.transformers.checkpoint import saving
from ex_kernels.transformers.layers.linear import QuantizedLinear
from support import assert_same_bits
from support.checkpoints import INDEX, LINEAR, Checkpoint, assert_like_stock, logits
from support.models import tiny_model

each_format = pytest.mark.parametrize("format", FORMATS)
ROUNDED = r"layers.*(proj\w*\.weight|experts\.\w+_proj)$"


def assert_same_state(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    assert ours.keys() == theirs.keys()
    assert_same_bits(ours.values(), [theirs[name] for name in ours])


def assert_round_trip(model, folder, **options):
    model.save_pretrained(folder, **options)
    copy = load(folder, device_map=model.device)
    assert_same_state(copy, model)
    assert torch.equal(logits(copy), logits(model))
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@each_format
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss", "llama"])
def test_quantize_rounds_the_decoders_linear_layers_and_experts(tmp_path, device, family, format):
    stock = tiny_model(family)
    stock.save_pretrained(tmp_path)
    model = load(tmp_path, quantize=format, device_map=device, dtype=torch.float16)
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16).to(device)
    assert_same_state(patch(twin, quantize=format), model)
    for name, parameter in stock.named_parameters():
        if re.search(ROUNDED, name):
            rows = parameter.data.mT if family == "gpt_oss" and parameter.dim() == 3 else parameter.data
            rows.copy_(ex_kernels.quantize(rows.to(device).half(), format).dequantize())
            assert set(model.get_submodule(name.rpartition(".")[0]).formats.values()) == {format}
    assert_like_stock(model, stock)
    assert_round_trip(model, tmp_path / "saved")


def test_quantize_holds_one_layer_in_16_bits(tmp_path):
    tiny_model("mixtral", dtype=torch.float16, num_hidden_layers=4).save_pretrained(tmp_path)
    made, alive = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if "empty" in op.name() and result.shape == (8, 128, 128) and result.is_floating_point() and result.is_cpu:
                made.append(weakref.ref(result.untyped_storage()))
                alive.append(sum(storage() is not None for storage in made))
            return result

    with Watch():
        load(tmp_path, quantize="int8")
    assert alive == [1] * 4


def test_quantize_leaves_what_is_packed_or_does_not_fit(tmp_path, caplog):
    checkpoint = Checkpoint("qwen3_moe", "compressed_mxfp4", pack="experts.*weight", head_dim=20)
    layer = load(checkpoint.write(tmp_path), quantize="int8", group_size=64).model.layers[0]
    assert (layer.mlp.experts.w13.format, layer.self_attn.q_proj.packed.group_size) == ("mxfp4", 64)
    assert type(layer.self_attn.o_proj) is torch.nn.Linear
    assert "does not quantise 2 layers, such as model.layers.0.self_attn.o_proj" in caplog.text


@pytest.mark.parametrize(
    "key", ["model.layers.1.mlp.experts.3.up_proj.weight", "model.layers.1.self_attn.q_proj.weight"]
)
def test_quantize_names_a_value_that_is_not_finite(tmp_path, key):
    checkpoint = Checkpoint(pack="^$")
    checkpoint.tensors[key][1, 2] = torch.nan
    with pytest.raises(CheckpointError, match=f"{key} has NaN or infinity"):
        load(checkpoint.write(tmp_path), quantize="fp8")


def test_quantize_says_what_it_cannot_round(tmp_path, caplog):
    tiny_model("gpt2").save_pretrained(tmp_path / "gpt2")
    with pytest.raises(ValueError, match="load: quantize is given, but a GPT2LMHeadModel has no layer to quantise"):
        load(tmp_path / "gpt2", quantize="int8")
    assert "because a Conv1D has code of its own" in caplog.text
    tiny_model("llama4_text", num_local_experts=2, intermediate_size_mlp=64).save_pretrained(tmp_path / "llama4")
    with pytest.raises(ValueError, match=r"load: cannot quantise model\.layers\.0\.feed_forward\.experts"):
        load(tmp_path / "llama4", quantize="int8")
    model = tiny_model("llama", dtype=torch.float16)
    wide = model.model.layers[1].mlp.up_proj.float()
    assert patch(model, quantize="int8").model.layers[1].mlp.up_proj is wide
    assert "model.layers.1.mlp.up_proj, because the model keeps them in another dtype" in caplog.text


def test_a_refusal_of_patch_leaves_the_model_as_it_was():
    model = tiny_model("qwen3_moe")
    before = list(model.modules())
    model.model.layers[1].self_attn.v_proj.weight.data[0, 0] = torch.inf
    for options, message in (
        ({"quantize": "fp8"}, "layers.1.self_attn.v_proj, because its weight holds NaN or infinity"),
        ({"quantize": "int3"}, "patch: quantize has value 'int3', but needs one of fp8, int4"),
        ({"quantize": "mxfp4", "group_size": 64}, "group_size has value 64, but needs 32 in mxfp4"),
        ({"quantize": "int4", "int4": True}, "pass one"),
    ):
        with pytest.raises(ValueError, match=message):
            patch(model, **options)
    assert list(model.modules()) == before
    with pytest.raises(ValueError, match="load: quantize has value True"):
        load("not/fetched", quantize=True)


@pytest.mark.parametrize(
    ("family", "settings", "has_additions"),
    [
        ("mixtral", {"format": "gptq", "order_seed": len}, False),
        ("mixtral", {"format": "gptq", "order_seed": lambda key: sum(key.encode())}, False),
        ("granitemoe", {"format": "awq", "tie_word_embeddings": True}, False),
        ("gpt_oss", {"format": "gptq", "bits": lambda key: 8 if "attn" in key else 4, "symmetric": True}, False),
        ("qwen3_moe", {"format": "gptq", "group_size": 128, "hidden_size": 160, "order_seed": 3}, True),
        ("qwen3_moe", {"format": "compressed_fp8_channel", "pack": LINEAR + "|lm_head"}, False),
        ("qwen3_moe", {"format": "fp8_block", "hidden_size": 160}, True),
        ("deepseek_v3", {"format": "compressed_nvfp4"}, False),
    ],
)
def test_a_saved_checkpoint_gives_the_same_bits(tmp_path, device, family, settings, has_additions):
    model = load(Checkpoint(family, **settings).write(tmp_path / "first"), device_map=device)
    model.generation_config.max_new_tokens = 7
    scheme = assert_round_trip(model, tmp_path / "second", max_shard_size="100KB")
    assert ("ex_kernels_additions" in scheme) == (tmp_path / "second/additions.ex_kernels").exists() == has_additions
    assert len(list((tmp_path / "second").glob("model-*"))) > 1
    assert load(tmp_path / "second").generation_config.max_new_tokens == 7
    if family == "mixtral":
        assert "model.layers.0.block_sparse_moe.experts.7.w3.weight_packed" in (tmp_path / "second" / INDEX).read_text()


def test_a_factor_that_no_divisor_gives_is_an_addition(tmp_path):
    checkpoint = Checkpoint(format="modelopt_nvfp4")
    factors = torch.linspace(0.003, 0.0039, 100)
    checkpoint.tensors["model.layers.0.mlp.experts.1.up_proj.weight_scale_2"] = factors[1 / (1 / factors) != factors][0]
    assert assert_round_trip(load(checkpoint.write(tmp_path)), tmp_path)["ex_kernels_additions"] == 1
    config = tmp_path / "config.json"
    config.write_text((text := config.read_text()).replace('additions": 1', 'additions": 2'))
    with pytest.raises(CheckpointError, match="a later version needs a later ex_kernels"):
        load(tmp_path)
    config.write_text(text)
    (tmp_path / "additions.ex_kernels").unlink()
    with pytest.raises(CheckpointError, match=r"additions\.ex_kernels is missing"):
        load(tmp_path)


def test_a_save_that_stops_anywhere_leaves_the_old_checkpoint_or_none(tmp_path, monkeypatch):
    old, new = (patch(tiny_model("llama"), quantize="int4", group_size=size) for size in (32, 64))
    new.model.norm.weight.data += 1
    steps, outcomes = [0], set()

    def interrupted(function):
        def call(*args, **kwargs):
            steps[0] -= 1
            if steps[0] == 0:
                raise KeyboardInterrupt
            return function(*args, **kwargs)

        return call

    for owner, name in ((saving, "save_file"), (Path, "unlink"), (Path, "replace"), (Path, "rename")):
        monkeypatch.setattr(owner, name, interrupted(getattr(owner, name)))
    for count in range(1, 99):
        folder = tmp_path / str(count)
        old.save_pretrained(folder, max_shard_size="150KB")
        steps[0] = count
        try:
            new.save_pretrained(folder, max_shard_size="150KB")
            break
        except KeyboardInterrupt:
            outcomes.add(opens := (folder / "config.json").exists())
        if opens:
            assert_same_state(load(folder), old)
            assert not list(folder.glob(".saving*"))
    assert outcomes == {True, False}
    assert_same_state(load(folder), new)


def test_a_save_replaces_the_older_weights_and_keeps_other_files(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    model = load(tmp_path, quantize="mxfp4")
    with pytest.raises(TypeError, match="does not take push_to_hub"):
        model.save_pretrained(tmp_path, push_to_hub=True)
    assert_round_trip(model, tmp_path)
    kept = {"config.json", "generation_config.json", INDEX, "model-00001-of-00001.safetensors", "tokenizer.json"}
    assert {path.name for path in tmp_path.iterdir()} == kept


@each_format
def test_transformers_reads_a_dense_model(tmp_path, format):
    pytest.importorskip("compressed_tensors")
    model = patch(tiny_model("llama", dtype=torch.bfloat16, hidden_size=160), quantize=format)
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_like_stock(model, theirs)
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear):
            assert torch.equal(theirs.get_submodule(name).weight, module.dequantize())


@pytest.mark.parametrize(
    "layout", ["awq", "gptq", "fp8_block", "modelopt_fp8_tensor", "compressed_nvfp4", "compressed_mxfp4"]
)
def test_the_compressed_tensors_package_reads_every_layer(tmp_path, layout):
    package = pytest.importorskip("compressed_tensors")
    checkpoint = Checkpoint("mixtral", layout, 128, bits=8 if layout == "gptq" else 4, hidden_size=160)
    load(checkpoint.write(tmp_path)).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    groups = package.quantization.QuantizationConfig.model_validate(settings).config_groups.values()
    schemes, tensors = (
        {target: group for group in groups for target in group.targets},
        load_file(next(tmp_path.glob("model-*"))),
    )
    for key in filter(re.compile(LINEAR).search, checkpoint.plain):
        layer = key.removesuffix(".weight")
        scheme = schemes[package.utils.match_targets(layer, torch.nn.Linear(1, 1), schemes)[0]]
        own = {name.removeprefix(f"{layer}."): t for name, t in tensors.items() if name.startswith(f"{layer}.")}
        values = package.compressors.BaseCompressor.get_value_from_registry(scheme.format).decompress(own, scheme)
        assert torch.equal(values["weight"].half(), checkpoint.plain[key])
