"""A LoRA adapter is applied whole, or refused."""

import pytest
import torch

pytest.importorskip("transformers.models")
pytest.importorskip("peft")

import peft
import safetensors.torch

from ex_kernels.transformers import patch
from support.model_logits import experts_of, logits_in_chunks, worst_error
from support.models import recorded_ops, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:peft", "ignore::UserWarning:peft")
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
REFUSAL = r"the adapter's .*experts.*lora_.* cannot be applied, because the experts are packed"
each_family = pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])


def save_adapter(family, folder, parameters=EXPERTS):
    """Returns the stock model with the adapter."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "v_proj"], target_parameters=parameters, init_lora_weights=False
    )
    model = peft.get_peft_model(tiny_model(family), config).eval()
    config.init_lora_weights = True  # as in a trained adapter, which starts as no change
    model.save_pretrained(folder)
    return model


def by_peft(model, folder):
    return peft.PeftModel.from_pretrained(model, folder)


def by_transformers(model, folder):
    model.load_adapter(str(folder))
    return model


each_loader = pytest.mark.parametrize("load", [by_peft, by_transformers])


def logits(model):
    return logits_in_chunks(model, "dynamic")


def quantised(family):
    return patch(tiny_model(family), int4=True, group_size=32)


@each_family
@each_loader
@pytest.mark.parametrize("patch_first", [True, False])
def test_16_bit_experts_take_an_adapter(family, load, patch_first, tmp_path, caplog):
    answer = logits(save_adapter(family, tmp_path))
    model = load(patch(tiny_model(family)), tmp_path) if patch_first else patch(load(tiny_model(family), tmp_path))
    with recorded_ops() as calls:
        assert worst_error(logits(model), answer) < 5e-5
    assert calls["fused_experts"]
    assert "left the experts" not in caplog.text


@each_family
@each_loader
def test_4_bit_experts_refuse_one_and_no_part_of_it_stays(family, load, tmp_path):
    save_adapter(family, tmp_path)
    model = quantised(family)
    before = logits(model)
    with pytest.raises(RuntimeError, match=REFUSAL):
        load(model, tmp_path)
    assert torch.equal(logits(model), before)


@each_loader
def test_a_4_bit_model_takes_an_adapter_for_its_attention(load, tmp_path):
    stock, model = save_adapter("qwen3_moe", tmp_path, parameters=None), quantised("qwen3_moe")
    for theirs, ours in zip(experts_of(stock), experts_of(model), strict=True):
        theirs.gate_up_proj.data, theirs.down_proj.data = ours.w13.dequantize(), ours.w2.dequantize()
    assert worst_error(logits(load(model, tmp_path)), logits(stock)) < 5e-5


@each_loader
@pytest.mark.parametrize(
    ("family", "block", "names"),
    [("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]), ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"])],
)
def test_one_with_layers_for_each_expert_is_refused_too(family, block, names, load, tmp_path):
    """As peft wrote them for transformers 4, where an expert was three linear layers."""
    sizes = {"self_attn.q_proj": (128, tiny_model(family).model.layers[0].self_attn.q_proj.out_features)}
    for name, size in zip(names, [(128, 64), (128, 64), (64, 128)], strict=True):
        sizes |= {f"{block}.experts.{expert}.{name}": size for expert in range(8)}
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{half}.weight": torch.ones(shape)
        for layer in range(2)
        for name, (inputs, outputs) in sizes.items()
        for half, shape in (("A", (4, inputs)), ("B", (outputs, 4)))
    }
    safetensors.torch.save_file(tensors, tmp_path / "adapter_model.safetensors")
    peft.LoraConfig(r=4, target_modules=["q_proj", *names]).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=REFUSAL):
        load(quantised(family), tmp_path)


@each_loader
def test_packed_linear_layers_take_an_adapter(load, tmp_path):
    stock, model = save_adapter("llama", tmp_path, parameters=None), patch(tiny_model("llama"), quantize="nvfp4")
    for name, module in model.named_modules():
        if hasattr(module, "packed"):
            layer = stock.base_model.model.get_submodule(name)
            getattr(layer, "base_layer", layer).weight.data = module.dequantize()
    adapted = load(model, tmp_path)
    assert worst_error(logits(adapted), logits(stock)) < 5e-5
    with pytest.raises(RuntimeError, match="q_proj has an adapter, which a packed checkpoint cannot hold"):
        model.save_pretrained(tmp_path / "whole")
    with pytest.raises(ValueError, match=r"q_proj\.base_layer, because it has an adapter"):
        patch(stock, quantize="int8")
    if load is by_peft:
        with pytest.raises(RuntimeError, match="a packed weight cannot be changed"):
            adapted.merge_and_unload()


def test_a_second_adapter_is_refused_too(tmp_path):
    save_adapter("qwen3_moe", tmp_path / "attention", parameters=None)
    save_adapter("qwen3_moe", tmp_path / "both")
    for load in (by_peft, by_transformers):
        model = load(quantised("qwen3_moe"), tmp_path / "attention")
        before = logits(model)
        with pytest.raises(RuntimeError, match=REFUSAL):
            model.load_adapter(str(tmp_path / "both"), adapter_name="second")
        assert torch.equal(logits(model), before)


def test_experts_with_an_adapter_are_quantised_once_it_is_merged(tmp_path):
    model = save_adapter("qwen3_moe", tmp_path)
    with pytest.raises(ValueError, match=r"layers.0.mlp.experts, because it has an adapter \(merge"):
        patch(model, int4=True, group_size=32)
    answer = logits(model)
    errors = (logits(patch(model.merge_and_unload(), int4=True, group_size=32)) - answer).norm(dim=1)
    assert errors.median() < 0.5 * (logits(tiny_model("qwen3_moe")) - answer).norm(dim=1).median()
