"""`load_int4` on tiny checkpoints, against stock transformers on their 16-bit twins."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("transformers.models")

from transformers import AutoConfig, AutoModelForCausalLM

from ex_kernels import Int4Weight, Tier
from ex_kernels.transformers import CheckpointError, load, load_int4
from ex_kernels.transformers.checkpoint import devices as checkpoint_devices
from ex_kernels.transformers.layers.experts import QuantizedExperts
from support import assert_same_bits, tier
from support.checkpoints import LINEAR, Checkpoint, assert_like_stock, logits
from support.models import padded_batch, recorded_ops, tiny_model

COMPRESSED = "compressed-tensors"


def assert_loads(checkpoint, folder, int4_layers=2, shards=1, **options):
    model = load_int4(checkpoint.write(folder, shards), dtype=torch.float32, **options)
    stock = checkpoint.stock_model()
    with recorded_ops() as calls:
        assert_like_stock(model, stock)
    assert calls.of_packed_experts == int4_layers
    return model


@pytest.mark.parametrize(
    ("family", "format", "group_size", "symmetric"),
    [
        ("qwen3_moe", "awq", 64, False),
        ("qwen3_moe", "gptq", 128, True),
        ("qwen3_moe", "gptq_v2", 32, False),
        ("qwen3_moe", COMPRESSED, 32, True),
        ("mixtral", "awq", 32, False),
        ("mixtral", "gptq", -1, False),
        ("mixtral", COMPRESSED, -1, False),
        ("qwen2_moe", "gptq", 32, True),
        ("olmoe", COMPRESSED, 64, False),
        ("deepseek_v3", "awq", 32, False),
        ("glm4_moe", COMPRESSED, 32, True),
        ("qwen3_5_moe_text", "gptq", 32, True),
        ("granitemoe", "gptq", 32, False),
        ("gpt_oss", "gptq", 64, True),
    ],
)
def test_logits_match_stock(tmp_path, family, format, group_size, symmetric):
    assert_loads(Checkpoint(family, format, group_size, symmetric), tmp_path, shards=3)


@pytest.mark.parametrize("format", ["awq", "gptq", COMPRESSED])
def test_weights_arrive_bit_for_bit_on_the_device(tmp_path, device, format):
    checkpoint = Checkpoint("mixtral", format)
    model, stock = load_int4(checkpoint.write(tmp_path), device_map=device), checkpoint.stock_model(torch.float16)
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {device}
    ours = model.state_dict()
    for name, module in model.named_modules():
        if isinstance(module, QuantizedExperts):
            ours |= {f"{name}.gate_up_proj": module.w13.dequantize(), f"{name}.down_proj": module.w2.dequantize()}
    for name, tensor in stock.state_dict().items():
        assert_same_bits(ours[name], tensor)
    assert_like_stock(model, checkpoint.stock_model())


def test_generates_like_stock_with_the_checkpoints_settings(tmp_path):
    checkpoint = Checkpoint()
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 5, "pad_token_id": 0}))
    model = load_int4(checkpoint.write(tmp_path), dtype="float32")
    expected = checkpoint.stock_model().generate(**padded_batch(), max_new_tokens=5)
    assert torch.equal(model.generate(**padded_batch()), expected)
    assert not any(module.training for module in model.modules())
    assert not model(**padded_batch()).logits.requires_grad
    model.save_pretrained(tmp_path / "copy")
    assert torch.equal(load_int4(tmp_path / "copy").generate(**padded_batch()), expected)


def test_the_model_outlives_its_files(tmp_path):
    model = load_int4(Checkpoint().write(tmp_path))
    before = logits(model)
    with open(tmp_path / "model.safetensors", "r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert before.any() and torch.equal(logits(model), before)


def test_no_expert_is_ever_in_16_bits(tmp_path, monkeypatch):
    folder = Checkpoint(pack=r"experts.*weight", moe_intermediate_size=256).write(tmp_path)
    monkeypatch.setattr(Int4Weight, "dequantize", None)
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                sizes.append(result.numel())
            return result

    with Watch():
        load_int4(folder)
    assert max(sizes) == 256 * 128, "the largest is q_proj, and a layer's w2 is 8 times that"


def test_progress_bar(tmp_path, capsys):
    folder = Checkpoint().write(tmp_path)
    capsys.readouterr()
    load_int4(folder)
    assert "Loading 4-bit weights: 100%" in capsys.readouterr().err


def test_packed_routers_and_head(tmp_path):
    assert_loads(Checkpoint("olmoe", "gptq", pack=LINEAR + r"|gate\.weight|lm_head"), tmp_path)


def test_tied_embeddings(tmp_path):
    model = assert_loads(Checkpoint(tie_word_embeddings=True), tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_layer_that_the_checkpoint_left_in_16_bits(tmp_path, caplog, family):
    assert_loads(Checkpoint(family, pack=rf"layers\.1\..*({LINEAR})"), tmp_path, int4_layers=1)
    assert "keeps model.layers.0.mlp.experts in 16 bits" in caplog.text


def test_auto_gptq_with_its_file_names_and_biases_of_zeros(tmp_path):
    checkpoint = Checkpoint("qwen2_moe", "gptq")
    for key, scales in list(checkpoint.tensors.items()):
        if key.endswith(".scales"):
            checkpoint.tensors.setdefault(key.replace(".scales", ".bias"), torch.zeros_like(scales[0]))
    del checkpoint.config["quantization_config"]
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": False}))
    (checkpoint.write(tmp_path) / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    torch.testing.assert_close(
        logits(load_int4(tmp_path, dtype=torch.float32)), logits(checkpoint.stock_model()), rtol=0, atol=2e-4
    )


def test_desc_act_whose_groups_keep_their_order(tmp_path):
    checkpoint = Checkpoint(format="gptq")
    checkpoint.scheme.update(desc_act=True, static_groups=True)
    assert_loads(checkpoint, tmp_path)


def test_gptq_settings_by_layer(tmp_path):
    checkpoint = Checkpoint(format="gptq", group_size=lambda key: 32 if "down" in key else 128)
    checkpoint.scheme["dynamic"] = {"-:.*mtp.*": {}, r"+:.*\.down_proj": {"group_size": 32}, "lm_head": {"bits": 8}}
    experts = assert_loads(checkpoint, tmp_path).model.layers[0].mlp.experts
    assert (experts.w13.group_size, experts.w2.group_size) == (128, 32)


def test_compressed_tensors_settings_by_layer(tmp_path):
    checkpoint = Checkpoint("qwen3_moe", COMPRESSED, lambda key: 64 if "attn" in key else 32, lambda key: "attn" in key)
    groups = checkpoint.scheme["config_groups"]
    weights = groups["group_0"]["weights"] | {"group_size": 64, "symmetric": True}
    groups["group_1"] = {"targets": ["re:.*self_attn.*"], "weights": weights, "format": "pack-quantized"}
    assert_loads(checkpoint, tmp_path)


def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, caplog):
    checkpoint = Checkpoint("qwen3_5_moe_text", "gptq", symmetric=True, pack=r"\.experts.*weight")
    checkpoint.scheme["dynamic"] = {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}, "-:.*visual.*": {}}
    text = checkpoint.plain_config
    checkpoint.config = {"model_type": "qwen3_5_moe", "text_config": text, "quantization_config": checkpoint.scheme}
    checkpoint.tensors = {
        re.sub(r"^model\.(language_model\.)?", "model.language_model.", key): tensor
        for key, tensor in checkpoint.tensors.items()
    }
    others = ["model.visual.pos_embed.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight", "audio.weight"]
    checkpoint.tensors |= {key: torch.ones(2) for key in others}
    assert_loads(checkpoint, tmp_path)
    assert re.search(r"did not use 1 tensors of .*, such as audio\.weight", caplog.text)


def test_gemma_4_stays_whole_so_that_its_stored_state_fits(tmp_path):
    checkpoint = Checkpoint("gemma4", "gptq")
    assert type(assert_loads(checkpoint, tmp_path)) is type(checkpoint.stock_model())


def test_dtypes(tmp_path, device):
    checkpoint = Checkpoint("deepseek_v3")
    checkpoint.config["dtype"] = "bfloat16"
    model = load_int4(checkpoint.write(tmp_path), device_map=str(device))
    block, expected = model.model.layers[0].mlp, torch.float16 if tier(device) in ("sm70", "sm75") else torch.bfloat16
    assert (model.dtype, model.config.dtype, block.experts.w13.dtype) == (expected,) * 3
    assert block.gate.e_score_correction_bias.dtype == model.model.rotary_emb.inv_freq.dtype == torch.float32


def test_a_tier_without_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_devices, "device_tier", lambda _: Tier("sm75", "the test says so"))
    checkpoint = Checkpoint()
    checkpoint.config["dtype"] = "bfloat16"
    assert load_int4(checkpoint.write(tmp_path)).dtype == torch.float16
    with pytest.raises(ValueError, match=r"do not take bfloat16; use torch\.float16"):
        load_int4(tmp_path, dtype=torch.bfloat16)


@pytest.mark.parametrize("loader", [load_int4, load])
def test_layers_on_two_devices(tmp_path, device, monkeypatch, loader):
    accelerate = pytest.importorskip("accelerate")
    if device.type == "cpu":  # there is no second device, but the hooks can be the same
        monkeypatch.setattr(checkpoint_devices.Placement, "is_spread", True)
        monkeypatch.setattr(accelerate, "dispatch_model", partial(accelerate.dispatch_model, force_hooks=True))
    checkpoint, places = Checkpoint(tie_word_embeddings=True), {"": device, "model.layers.1": "cpu", "lm_head": "cpu"}
    model = loader(checkpoint.write(tmp_path), device_map=places)
    assert [layer.mlp.experts.w2.device.type for layer in model.model.layers] == [device.type, "cpu"]
    assert [layer._hf_hook.execution_device.type for layer in model.model.layers] == [device.type, "cpu"]
    assert "" not in model.hf_device_map and model.hf_device_map["model.layers.1"] == "cpu"
    assert_like_stock(model, checkpoint.stock_model())
    assert model.generate(**padded_batch(device), max_new_tokens=2).shape == (3, 13)


def test_a_planned_device_map(tmp_path, device):
    pytest.importorskip("accelerate")
    checkpoint, key = Checkpoint(), "cpu" if device.type == "cpu" else device.index
    size = sum(tensor.nbytes for tensor in checkpoint.plain.values())
    model = load_int4(checkpoint.write(tmp_path), device_map="auto", max_memory={key: size})
    assert {tensor.device for tensor in model.state_dict().values()} == {device}
    assert_like_stock(model, checkpoint.stock_model())
    with pytest.raises(ValueError, match="do not fit in the memory of the devices"):
        load_int4(tmp_path, device_map="auto", max_memory={key: size // 4})


def test_qwen3_30b_is_planned_onto_two_16_gb_cards():
    pytest.importorskip("accelerate")
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=48, head_dim=128)  # the other defaults are its sizes
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float16)
        assert 30e9 < model.num_parameters() < 31e9
        for layer in model.model.layers:
            w13, w2 = (
                Int4Weight(torch.empty(128, n, k // 8, dtype=torch.int32), torch.empty(128, k // 128, n).half())
                for n, k in ((1536, 2048), (2048, 768))
            )
            layer.mlp.experts = QuantizedExperts(w13, w2)
    places = checkpoint_devices.infer_device_map(model, "auto", {0: "14GiB", 1: "14GiB"})
    counts = [sum(places[f"model.layers.{i}"] == gpu for i in range(48)) for gpu in (0, 1)]
    assert set(places.values()) == {0, 1} and min(counts) >= 22


def test_a_hub_name_resolves_through_the_clients_cache(tmp_path):
    checkpoint, repository, commit = Checkpoint(), tmp_path / "models--someone--tiny-awq", "ab" * 20
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "v1").write_text(commit)
    checkpoint.write(repository / "snapshots" / commit, shards=2)
    options = {"cache_dir": tmp_path, "local_files_only": True}
    model = load_int4("someone/tiny-awq", revision="v1", **options)
    assert model.config.name_or_path == "someone/tiny-awq"
    assert_like_stock(model, checkpoint.stock_model())
    with pytest.raises(CheckpointError, match="someone/other is not a folder, and the Hub did not give it"):
        load_int4("someone/other", **options)


def test_the_examples_of_the_page_run(tmp_path, monkeypatch):
    page = Path(__file__).parents[2] / "docs" / "checkpoints.md"
    if not page.exists():
        pytest.skip("the tests were copied without the docs")
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    checkpoint, names = Checkpoint(), {}
    checkpoint.write(tmp_path / "my-awq-model")
    tiny_model("llama").save_pretrained(tmp_path / "my-16-bit-model")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names)
    assert_like_stock(names["model"], checkpoint.stock_model())
    assert torch.equal(logits(load("my-nvfp4-model", device_map="auto")), logits(names["rounded"]))
    assert_same_bits(names["expert"].dequantize()[0], names["model"].model.layers[0].mlp.experts.w13.dequantize()[0])
