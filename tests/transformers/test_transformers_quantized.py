"""patch(int4=True): the model computes what a stock one does with the rounded weights."""

import copy
import weakref

import pytest
import torch

pytest.importorskip("transformers.models")

import ex_kernels
from ex_kernels.transformers import patch
from ex_kernels.transformers.layers import building
from ex_kernels.transformers.layers.experts import QuantizedExperts
from support.model_logits import CHUNKS, assert_logits_match, experts_of, logits_in_chunks, worst_error
from support.models import FAMILIES, padded_batch, tiny_model


def stock_with_rounded_experts(family, device, dtype, group_size):
    stock = tiny_model(family)
    for experts in experts_of(stock):
        for parameter in (experts.gate_up_proj, experts.down_proj):
            rows = parameter.data.mT if experts.is_transposed else parameter.data
            rows.copy_(ex_kernels.quantize_int4(rows.to(device, dtype), group_size).dequantize())
    return stock


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_and_the_4_bit_op_ran(device, matrix_dtype, family):
    group_size = 64 if family == "mixtral" else 32
    model = patch(tiny_model(family, device, matrix_dtype), int4=True, group_size=group_size)
    calls = assert_logits_match(model, stock_with_rounded_experts(family, device, matrix_dtype, group_size))
    op = "fused_experts_quantized" if family == "deepseek_v3" else "fused_moe_forward_quantized"
    assert {name: count for name, count in calls.items() if "experts" in name or "moe" in name} == {op: 2 * len(CHUNKS)}


@pytest.mark.parametrize("patched", [False, True])
def test_each_layers_weights_are_freed_before_the_next_is_read(patched, monkeypatch):
    model, alive, quantize = tiny_model("qwen3_moe"), [], building.round_experts
    if patched:
        patch(model)
    weights = [weakref.ref(experts.gate_up_proj) for experts in experts_of(model)]

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        return quantize(*arguments)

    monkeypatch.setattr(building, "round_experts", counting)
    patch(model, int4=True, group_size=64)
    assert alive == [2, 1]
    assert [weight() for weight in weights] == [None, None]


def test_patching_again_copying_and_changing_dtype(device):
    model = patch(patch(tiny_model("gpt_oss")), int4=True, group_size=32)
    answer = logits_in_chunks(model, "dynamic")
    moved = patch(copy.deepcopy(model), int4=True).to(device, torch.float16)
    assert experts_of(moved)[0].w13.group_size == 32
    errors = (logits_in_chunks(moved, "dynamic") - answer).norm(dim=1) / answer.norm(dim=1)
    assert errors.median() < 0.005


def test_autocast():
    model = patch(tiny_model("granitemoe", dtype=torch.float16), int4=True, group_size=32)
    experts = experts_of(model)[0]
    arguments = torch.tensor([[0, 5]]), torch.tensor([[0.7, 0.3]])
    hidden = torch.linspace(-2, 2, 128)[None].half()
    wide = experts(hidden.float(), *arguments)
    assert wide.dtype == torch.float32
    assert worst_error(wide, experts(hidden, *arguments).float()) == 0


def test_the_state_dict_restores_it():
    model, other = (patch(tiny_model("gpt_oss"), int4=True, group_size=32) for _ in range(2))
    for buffer in experts_of(other)[0].buffers():
        buffer.zero_()
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits_in_chunks(other, "dynamic"), logits_in_chunks(model, "dynamic"))


def test_gradients_are_refused():
    with pytest.raises(RuntimeError, match=r"QuantizedExperts: .*inference_mode"):
        patch(tiny_model("mixtral"), int4=True, group_size=32)(**padded_batch())


@pytest.mark.parametrize(
    ("family", "settings", "group_size", "message"),
    [
        ("llama", {}, 32, "this LlamaForCausalLM has no experts"),
        ("mixtral", {}, 48, "group_size has value 48, but needs 32, 64 or 128"),
        ("mixtral", {}, 128, "layers.0.mlp.experts, because its sizes, 128 and 64, are not both multiples of the"),
        ("mixtral", {"hidden_act": "relu"}, 32, "the activation is not SiLU or GELU"),
        ("mixtral", {"device": "meta"}, 32, "its weights are not in memory"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(family, settings, group_size, message):
    model = tiny_model(family, **settings)
    before = list(model.modules())
    with pytest.raises(ValueError, match=message):
        patch(model, int4=True, group_size=group_size)
    assert list(model.modules()) == before
    assert model.config._attn_implementation == "eager"


def test_weights_that_do_not_go_together():
    weight = ex_kernels.quantize_int4(torch.ones(2, 64, 64), 32)
    with pytest.raises(RuntimeError, match=r"w13 has shape \[2, 64, 64\], but needs shape \[2, 128, 64\]"):
        QuantizedExperts(weight, weight)
