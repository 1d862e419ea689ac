"""`load` on each layout of a checkpoint, against stock transformers on the values that the codes stand for."""

import json
import re
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("transformers.models")

from ex_kernels.transformers import load
from ex_kernels.transformers.checkpoint import reader
from ex_kernels.transformers.checkpoint.experts import ExpertLayer
from ex_kernels.transformers.layers import experts as expert_layers
from ex_kernels.transformers.layers.experts import QuantizedExperts, SplitExperts
from ex_kernels.transformers.layers.linear import QuantizedLinear
from support import assert_same_bits
from support.checkpoints import LINEAR, Checkpoint, assert_like_stock, logits, quantization_config
from support.float_formats import CONFIGS, float_layer
from support.int4_formats import LOAD_ONLY_RECIPES, RECIPES, fixed_draws
from support.model_logits import experts_of
from support.models import padded_batch, recorded_ops
from support.wrappers import WRAPPERS

COMPRESSED = "compressed-tensors"
FIXTURE = load_file(Path(__file__).parents[1] / "ops/int4/int4_formats.safetensors")


def loaded(checkpoint, folder, **options):
    model = load(checkpoint.write(folder), **{"dtype": torch.float32} | options)
    assert_like_stock(model, checkpoint.stock_model())
    return model


def formats_of(model):
    return {
        name.partition("layers.")[2]: list(m.formats.values())
        for name, m in model.named_modules()
        if hasattr(m, "formats")
    }


def own_order(key):
    return zlib.crc32(key.encode())


def shared_order(key):
    """Gate and up see the same inputs, so a quantiser gives them one order."""
    return own_order(re.sub(r"up_proj|w3", "", re.sub(r"gate_proj|w1", "", key)))


@pytest.mark.parametrize("name", [*RECIPES, *LOAD_ONLY_RECIPES, *CONFIGS])
def test_a_layer_that_the_formats_own_library_wrote(tmp_path, device, name):
    checkpoint, layer = Checkpoint("llama", pack="^$", head_dim=16), "model.layers.1.self_attn.k_proj"
    if name in CONFIGS:
        values, settings = float_layer(fixed_draws(), name, 32, 128).values, CONFIGS[name]
    else:
        recipe = (RECIPES | LOAD_ONLY_RECIPES)[name]
        values = recipe.layer().values().float()
        settings = quantization_config(recipe.format, recipe.group_size, recipe.symmetric, recipe.bits)
        if recipe.library == "auto_round":
            packing = "auto_round:auto_gptq" if recipe.format == "gptq" else "auto_round"
            settings |= {"quant_method": "auto-round", "packing_format": packing, "checkpoint_format": None}
    checkpoint.config["quantization_config"] = settings
    del checkpoint.tensors[f"{layer}.weight"]
    checkpoint.tensors |= {
        layer + key.removeprefix(name): t for key, t in FIXTURE.items() if key.startswith(f"{name}.")
    }
    module = load(checkpoint.write(tmp_path), device_map=device, dtype=torch.float16).get_submodule(layer)
    assert isinstance(module, QuantizedLinear) and module.codes.device == device
    assert_same_bits(module.dequantize(), values.half())


@pytest.mark.parametrize(
    ("family", "layout", "bits", "format"),
    [
        ("qwen3_moe", "gptq", 4, "int4"),
        ("qwen3", "awq", 4, "int4"),
        ("llama", "gptq", 8, "int8"),
        ("gpt_oss", COMPRESSED, 8, "int8"),
        ("deepseek_v3", "fp8_block", 8, "fp8"),
        ("mixtral", "compressed_fp8_block", 8, "fp8"),
        ("qwen3_5_moe_text", "compressed_fp8_channel", 8, "fp8"),
        ("phi3", "compressed_fp8_tensor", 8, "fp8"),
        ("olmoe", "modelopt_fp8_tensor", 8, "fp8"),
        ("qwen2", "modelopt_fp8_block", 8, "fp8"),
        ("qwen3_moe", "compressed_nvfp4", 4, "nvfp4"),
        ("glm4_moe", "modelopt_nvfp4", 4, "nvfp4"),
        ("granitemoe", "compressed_mxfp4", 4, "mxfp4"),
    ],
)
def test_every_packed_layer_stays_packed(tmp_path, device, matrix_dtype, family, layout, bits, format):
    checkpoint = Checkpoint(family, layout, bits=bits, pack=LINEAR + "|lm_head")
    model = load(checkpoint.write(tmp_path, shards=3), device_map=device, dtype=matrix_dtype)
    with recorded_ops() as calls:
        assert_like_stock(model, checkpoint.stock_model())
    assert {name for names in formats_of(model).values() for name in names} == {format}
    plain = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    assert not [name for name in plain if re.search(LINEAR + "|lm_head", f"{name}.weight")]
    assert {m.codes.data_ptr() for m in model.modules() if isinstance(m, QuantizedLinear)} <= calls.operands
    assert calls["fused_norm_linear"] == 2 * model.config.num_hidden_layers
    assert calls.of_packed_experts == len(experts_of(model))


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "gpt_oss", "granitemoe", "qwen3_5_moe_text"])
def test_a_16_bit_checkpoint(tmp_path, family):
    checkpoint = Checkpoint(family, pack="^$")
    checkpoint.config, checkpoint.tensors = checkpoint.plain_config, checkpoint.plain
    assert not formats_of(loaded(checkpoint, tmp_path))


def test_16_bit_experts_that_our_ops_do_not_serve(tmp_path, caplog):
    loaded(Checkpoint(hidden_act="relu", pack="attn.*proj"), tmp_path)
    assert "left the experts of 2 Qwen3MoeExperts" in caplog.text


def test_gpt_oss_as_published(tmp_path, device):
    checkpoint = Checkpoint("gpt_oss", "openai_mxfp4", pack="experts.*weight", hidden_size=160).stack_experts()
    checkpoint.tensors = {key: t.bfloat16() if t.is_floating_point() else t for key, t in checkpoint.tensors.items()}
    del checkpoint.config["dtype"]
    assert checkpoint.tensors["model.layers.0.mlp.experts.gate_up_proj_blocks"].shape == (8, 128, 5, 16)
    model = loaded(checkpoint, tmp_path, device_map=device, dtype=torch.float16)
    assert formats_of(model) == {f"{layer}.mlp.experts": ["mxfp4", "mxfp4"] for layer in (0, 1)}
    assert load(tmp_path).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("family", "layout", "transposed"),
    [
        ("gemma4", COMPRESSED, False),
        ("qwen3_moe", "compressed_nvfp4", False),
        ("qwen3_moe", "compressed_mxfp4", False),
        ("qwen3_vl_moe", "fp8_block", True),
        ("mistral3", "compressed_fp8_channel", False),
    ],
)
def test_stacked_experts(tmp_path, monkeypatch, family, layout, transposed):
    monkeypatch.setattr(reader, "_BATCH_VALUES", 3 * 128 * 128)
    checkpoint = Checkpoint(family, layout, symmetric=True).stack_experts(transposed)
    assert [type(module) for module in experts_of(loaded(checkpoint, tmp_path))] == [QuantizedExperts] * 2


@pytest.mark.parametrize("family", WRAPPERS)
def test_the_text_model_of_a_wrapper(tmp_path, caplog, family):
    checkpoint = Checkpoint(family, "gptq")
    model = loaded(checkpoint, tmp_path)
    assert not [name for name in model.state_dict() if "vis" in name] and "did not use" not in caplog.text
    assert len(experts_of(model)) == 2
    settings = padded_batch() | {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**settings), checkpoint.stock_model().generate(**settings))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved")), logits(model))


def test_a_wrapper_with_transposed_16_bit_experts_takes_no_image(tmp_path):
    checkpoint = Checkpoint("qwen3_vl_moe", pack="^$").stack_experts(transposed=True)
    del checkpoint.config["quantization_config"]
    model = loaded(checkpoint, tmp_path)
    with pytest.raises(RuntimeError, match="only the text model"):
        model(**padded_batch(), pixel_values=torch.ones(4, 1536), image_grid_thw=torch.tensor([[1, 2, 2]]))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("written", "said", "sym"), [("gptq_v2", "gptq", True), ("gptq", "gptq_v2", True), ("gptq_v2", None, None)]
)
def test_symmetric_means_the_middle_code(tmp_path, bits, written, said, sym):
    checkpoint = Checkpoint(format=written, symmetric=True, bits=bits)
    checkpoint.scheme.update(checkpoint_format=said, sym=sym)
    assert experts_of(loaded(checkpoint, tmp_path))[0].w13.zeros is None


def test_symmetric_means_the_middle_code_whatever_qzeros_holds(tmp_path, caplog):
    checkpoint = Checkpoint(format="gptq", symmetric=True)
    checkpoint.tensors["model.layers.0.self_attn.o_proj.qzeros"].random_()
    loaded(checkpoint, tmp_path)
    assert "ignores qzeros that vary" in caplog.text


@pytest.mark.parametrize(
    ("layout", "packing"),
    [("gptq", None), ("gptq", "auto_round:auto_gptq"), ("gptq_v2", "auto_round"), ("awq", "auto_round:auto_awq")],
)
def test_auto_round(tmp_path, layout, packing):
    checkpoint = Checkpoint(format=layout, group_size=lambda key: 64 if "attn" in key else 32)
    checkpoint.tensors = {key: tensor for key, tensor in checkpoint.tensors.items() if "g_idx" not in key}
    checkpoint.config["quantization_config"] = {
        "quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32, "sym": False,
        "extra_config": {".*attn.*": {"group_size": 64}, "model.layers.0.mlp.gate": {"bits": 16}},
    }  # fmt: skip
    loaded(checkpoint, tmp_path)


@pytest.mark.parametrize("layout", ["gptq", COMPRESSED])
def test_widths_and_groups_are_read_from_each_tensor(tmp_path, layout):
    checkpoint = Checkpoint(
        format=layout,
        bits=lambda key: 8 if re.search(r"layers\.0|experts\.3\.down", key) else 4,
        group_size=lambda key: 32 if "up_proj" in key else 64 if "experts.5" in key else 128,
    )
    model = loaded(checkpoint, tmp_path)
    found = formats_of(model)
    assert (found["0.mlp.experts"], found["0.self_attn.q_proj"]) == (["int8", "int8"], ["int8"])
    assert (found["1.mlp.experts"], found["1.self_attn.q_proj"]) == (["int4", "int8"], ["int4"])
    assert experts_of(model)[1].w13.group_size == 32


def test_formats_that_differ_within_a_model_and_between_gate_and_up(tmp_path, device, caplog):
    def layout(key):
        return "compressed_fp8_channel" if re.search(r"attn|layers\.0.*up_proj", key) else "compressed_nvfp4"

    checkpoint = Checkpoint(format=layout)
    checkpoint.scheme["format"] = "mixed-precision"
    found = formats_of(loaded(checkpoint, tmp_path, device_map=device, dtype=torch.float16))
    assert (found["0.mlp.experts"], found["1.mlp.experts"]) == (["nvfp4", "fp8", "nvfp4"], ["nvfp4", "nvfp4"])
    assert "run step by step" in caplog.text


def test_groups_that_target_classes(tmp_path):
    checkpoint = Checkpoint("qwen3_moe", COMPRESSED, lambda key: 64 if "attn" in key else 32, lambda key: "attn" in key)
    groups = checkpoint.scheme["config_groups"]
    weights = groups["group_0"]["weights"] | {"group_size": 64, "symmetric": True}
    groups["group_0"]["targets"], groups["group_1"] = ["Qwen3MoeExperts"], {"targets": ["Linear"], "weights": weights}
    loaded(checkpoint, tmp_path)


@pytest.mark.parametrize("layout", ["gptq", COMPRESSED, "fp8_block"])
def test_a_short_last_group(tmp_path, device, layout):
    checkpoint = Checkpoint(format=layout, group_size=128, hidden_size=160, moe_intermediate_size=96)
    model = loaded(checkpoint, tmp_path, device_map=device, dtype=torch.float16)
    assert experts_of(model)[0].w13.group_size == (64 if layout == "fp8_block" else 128)


def test_modelopts_own_file_and_scales_of_activations(tmp_path, caplog):
    checkpoint = Checkpoint(format="modelopt_nvfp4")
    del checkpoint.config["quantization_config"]
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    for part in ("self_attn.k_proj.k_scale", "self_attn.q_proj.input_scale", "mlp.experts.2.up_proj.input_scale"):
        checkpoint.tensors[f"model.layers.0.{part}"] = torch.tensor(0.3)
    loaded(checkpoint, tmp_path)
    assert "did not use" not in caplog.text


def test_fp8_scales_that_are_exponents(tmp_path):
    checkpoint = Checkpoint(format="fp8_block")
    for key in [key for key in checkpoint.tensors if key.endswith("_scale_inv")]:
        checkpoint.tensors[key] = checkpoint.tensors[key].to(torch.float8_e8m0fnu)
    loaded(checkpoint, tmp_path)


def test_routers_and_embeddings_are_unpacked_and_a_tied_head_is_not(tmp_path):
    checkpoint = Checkpoint("qwen2_moe", COMPRESSED, pack=LINEAR + r"|gate\.weight|embed", tie_word_embeddings=True)
    model = loaded(checkpoint, tmp_path)
    assert (
        isinstance(model.lm_head, QuantizedLinear)
        and type(model.model.layers[0].mlp.shared_expert_gate) is torch.nn.Linear
    )
    model.tie_weights()
    assert isinstance(model.model.embed_tokens.weight, torch.nn.Parameter)


@pytest.mark.parametrize(
    ("family", "layout", "order", "kind"),
    [
        ("mixtral", "gptq", shared_order, QuantizedExperts),
        ("mixtral", "gptq", own_order, SplitExperts),
        ("gpt_oss", COMPRESSED, shared_order, QuantizedExperts),
        ("gpt_oss", "gptq", own_order, SplitExperts),
        ("qwen3_moe", "gptq", lambda key: shared_order(key) if "experts.5" in key else None, QuantizedExperts),
    ],
)
def test_act_order_stays_packed(tmp_path, device, matrix_dtype, caplog, monkeypatch, family, layout, order, kind):
    monkeypatch.setattr(reader, "_BATCH_VALUES", 3 * 64 * 128)
    monkeypatch.setattr(expert_layers, "_GATHERED_VALUES", 20 * 2 * 128)
    model = loaded(Checkpoint(family, layout, order_seed=order), tmp_path, device_map=device, dtype=matrix_dtype)
    assert [type(module) for module in experts_of(model)] == [kind] * 2
    assert {name for names in formats_of(model).values() for name in names} == {"int4"}
    assert re.search(r"runs \d+ layers slower.*act-order", caplog.text)


def test_the_order_of_down_costs_nothing(tmp_path, caplog):
    model = loaded(
        Checkpoint(format="gptq", order_seed=lambda key: own_order(key) if "down" in key else None), tmp_path
    )
    assert experts_of(model)[0].w13_order is None and "slower" not in caplog.text


@pytest.mark.parametrize("order", [shared_order, own_order])
def test_act_order_skips_experts_that_are_not_here_and_keeps_large_products(tmp_path, device, order):
    checkpoint = Checkpoint(format="gptq", order_seed=order)
    ours = experts_of(load(checkpoint.write(tmp_path), device_map=device))[0]
    hidden = (torch.randn(3, 128, generator=torch.Generator().manual_seed(0)) * 600).half()
    ids, weights = torch.tensor([[1, 8], [-1, 7], [2, 2]]), torch.tensor([[1, 9], [9, 1], [1, 1]]) / 1024
    here = (ids >= 0) & (ids < 8)
    with torch.no_grad():
        expected = experts_of(checkpoint.stock_model())[0](hidden.float(), ids * here, weights * here)
        result = ours(hidden.to(device), ids.to(device), weights.to(device)).float().cpu()
    assert expected.abs().max() * 1024 > 65504
    torch.testing.assert_close(result, expected, rtol=0, atol=0.005 * float(expected.abs().max()))


@pytest.mark.parametrize("layout", ["gptq", "awq", "fp8_block", "modelopt_nvfp4"])
def test_more_experts_cost_no_more_torch_calls(tmp_path, layout):
    """A full-size model has 10,000 experts, and each launch or read on the host takes tens of microseconds."""
    counts = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            counts[-1] += 1
            return op(*args, **kwargs or {})

    def whole(*_):  # as on a GPU, which takes many small experts at once
        return [(slice(None), slice(None))]

    load_packed = ExpertLayer.load

    def counted(layer, device):
        counts.append(0)
        with Count():
            return load_packed(layer, device)

    with mock.patch.object(ExpertLayer, "load", counted), mock.patch("ex_kernels.quant.layout.pieces", whole):
        for experts in (4, 16):
            load(Checkpoint(format=layout, num_experts=experts).write(tmp_path / str(experts)))
    assert len(set(counts)) == 1 and counts[0] < 500
