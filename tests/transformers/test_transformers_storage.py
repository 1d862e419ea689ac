"""A patched model's weights: pickled, saved, in another dtype, or half rounded when something fails."""

import copy
import io
import json
import logging
import pickle

import pytest
import torch

pytest.importorskip("transformers.models")

import safetensors.torch
import transformers

from ex_kernels.transformers import load, patch
from ex_kernels.transformers.layers import building
from support.model_logits import CHUNKS, assert_logits_match, experts_of, logits_in_chunks, worst_error
from support.models import FAMILIES, look, recorded_ops, tiny_model


def logits_and_calls(model):
    with recorded_ops() as calls:
        return logits_in_chunks(model, "dynamic"), calls


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("int4", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gpt_oss"])
def test_a_pickle_is_as_good_as_a_copy(family, int4):
    model = patch(tiny_model(family), int4=int4, group_size=32)
    model.model.layers[1].register_forward_pre_hook(look)
    answer, calls = logits_and_calls(model)
    assert {"fused_norm_linear", "rms_norm", "rotary_embedding", "topk_softmax"} <= set(calls)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), through_torch_save(model)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.zero_()
    for twin in twins:
        logits, twin_calls = logits_and_calls(twin)
        assert twin_calls == calls
        assert torch.equal(logits, answer)


@pytest.mark.parametrize("int4", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_safetensors_takes_the_state_dict(family, int4):
    model = patch(tiny_model(family, tie_word_embeddings=False), int4=int4, group_size=32)
    answer, places = logits_in_chunks(model, "dynamic"), [(p.data_ptr(), p.stride()) for p in model.parameters()]
    state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    assert [(p.data_ptr(), p.stride()) for p in model.parameters()] == places
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data.zero_()
    model.load_state_dict(state)
    assert torch.equal(logits_in_chunks(model, "dynamic"), answer)


def test_experts_reordered_without_patch_save_too(device):
    stock, model = (tiny_model("gpt_oss", device, torch.float16, experts=name) for name in ("eager", "ex"))
    logits_in_chunks(model, "dynamic")
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert safetensors.torch.save(each.state_dict()) == safetensors.torch.save(stock.state_dict())


def test_a_state_dict_that_does_not_fit_on_the_gpu(device, monkeypatch, caplog):
    model, refusals = patch(tiny_model("gpt_oss", device, torch.float16)), [torch.OutOfMemoryError()]

    def contiguous(tensor):
        if refusals:
            raise refusals.pop()
        return own(tensor)

    own = torch.Tensor.contiguous
    monkeypatch.setattr(torch.Tensor, "contiguous", contiguous)
    first = model.state_dict()["model.layers.0.mlp.experts.gate_up_proj"]
    assert first.is_cpu and first.is_contiguous()
    assert torch.equal(first, experts_of(model)[0].gate_up_proj.cpu())
    assert "the GPU is full" in caplog.text


def with_experts_in(model, dtype):
    """As transformers unpacks MXFP4: the matrices alone."""
    for experts in experts_of(model):
        for parameter in (experts.gate_up_proj, experts.down_proj):
            parameter.data = parameter.data.to(dtype)
    return model


@pytest.mark.parametrize(("family", "theirs"), [("gpt_oss", torch.bfloat16), ("mixtral", torch.float32)], ids=str)
def test_experts_in_another_dtype_run_on_our_op(device, family, theirs, caplog):
    model = patch(with_experts_in(tiny_model(family, device, torch.float16), theirs))
    assert assert_logits_match(model, tiny_model(family))["fused_moe_forward"] == 2 * len(CHUNKS)
    assert caplog.messages == [
        f"ex_kernels converts the experts' weights from {str(theirs)[6:]} to float16, the dtype of the model."
    ]


def test_gpt_oss_as_transformers_unpacks_it(tmp_path):
    pytest.importorskip("accelerate")
    tiny_model("gpt_oss").save_pretrained(tmp_path)
    state, generator = safetensors.torch.load_file(tmp_path / "model.safetensors"), torch.Generator().manual_seed(0)
    for key in [key for key in state if key.endswith("_proj")]:
        experts, inputs, outputs = state.pop(key).shape
        shape = (experts, outputs, inputs // 32)
        state[f"{key}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        state[f"{key}_scales"] = torch.full(shape, 127 - 5, dtype=torch.uint8)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, stock = (
        transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, dtype=dtype, quantization_config=transformers.Mxfp4Config(dequantize=True)
        )
        for dtype in (torch.float16, torch.float32)
    )
    calls = assert_logits_match(patch(model), with_experts_in(stock, torch.float32))
    assert calls["fused_moe_forward"] == 2 * len(CHUNKS)


def test_experts_in_another_dtype_are_quantised_in_the_models():
    plain, mixed = (tiny_model("gpt_oss", dtype=torch.float16) for _ in range(2))
    plain, mixed = (patch(m, int4=True, group_size=32) for m in (plain, with_experts_in(mixed, torch.bfloat16)))
    torch.testing.assert_close(mixed.state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_experts_that_float16_cannot_hold_are_left(caplog):
    model = with_experts_in(tiny_model("mixtral", dtype=torch.float16), torch.bfloat16)
    experts_of(model)[1].down_proj.data[3, 2, 1] = -1e5
    reason = "its down_proj is in bfloat16, the model is in float16, and a value does not fit"
    with pytest.raises(ValueError, match=f"layers.1.mlp.experts, because {reason}"):
        patch(model, int4=True, group_size=32)
    with caplog.at_level(logging.INFO, "ex_kernels.transformers"):
        patch(model)
    assert f"left the experts of 1 MixtralExperts, because {reason}" in caplog.text
    assert "replaced the forward of 1 MixtralDecoderLayer" in caplog.text
    assert {p.dtype for p in experts_of(model)[1].parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("value", [float("inf"), -float("inf"), float("nan")])
@pytest.mark.parametrize("matrix", ["gate_up_proj", "down_proj"])
def test_a_bad_weight_in_a_later_layer_leaves_the_model_as_it_was(matrix, value, tmp_path):
    model = tiny_model("mixtral")
    getattr(experts_of(model)[1], matrix).data[5, 1, 2] = value
    with pytest.raises(ValueError, match=f"model.layers.1.mlp.experts, because its {matrix} holds NaN or infinity"):
        patch(model, int4=True, group_size=32)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(experts_of(loaded)[0].down_proj, experts_of(tiny_model("mixtral"))[0].down_proj)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("layer", [0, 1])
def test_a_failure_halfway_saves_what_it_holds_and_can_be_finished(layer, failure, monkeypatch, tmp_path, caplog):
    model, quantize = tiny_model("qwen3_moe"), building.round_experts
    doomed = experts_of(model)[layer]

    def failing(module, *arguments):
        if module is doomed:
            raise failure
        return quantize(module, *arguments)

    with monkeypatch.context() as changes, pytest.raises(failure):
        changes.setattr(building, "round_experts", failing)
        patch(model, int4=True, group_size=32)
    assert f"stopped at model.layers.{layer}.mlp.experts" in caplog.text
    model.save_pretrained(tmp_path)
    assert worst_error(logits_in_chunks(load(tmp_path), "dynamic"), logits_in_chunks(model, "dynamic")) < 2e-5
    finished, whole = (patch(m, int4=True, group_size=32) for m in (model, tiny_model("qwen3_moe")))
    assert torch.equal(logits_in_chunks(finished, "dynamic"), logits_in_chunks(whole, "dynamic"))
