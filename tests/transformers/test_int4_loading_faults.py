"""`load_int4` names what is damaged, missing or unsupported."""

import re

import pytest
import torch

pytest.importorskip("transformers.models")

from ex_kernels.transformers import CheckpointError, load_int4
from ex_kernels.transformers.checkpoint.filling import Filling
from support.checkpoints import INDEX, Checkpoint

COMPRESSED = "compressed-tensors"
EXPERT = "model.layers.1.mlp.experts.5.up_proj"
ATTENTION = "model.layers.1.self_attn.o_proj"
SHARD = "model-00002-of-00003.safetensors"


def assert_refused(folder, message, error=CheckpointError, **options):
    with pytest.raises(error, match=re.escape(message)):
        load_int4(folder, **options)


@pytest.mark.parametrize("kept", [0, 5, 300, -1])
def test_truncated_shard(tmp_path, kept):
    path = Checkpoint().write(tmp_path, shards=3) / SHARD
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(tmp_path, f"{SHARD} is truncated or damaged")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (SHARD, None, f"{SHARD} is missing, though {INDEX} lists it"),
        (INDEX, None, f"{SHARD}, model-00003-of-00003.safetensors, and no {INDEX} to join them"),
        (INDEX, '{"weight_m', f"{INDEX} is truncated or is not JSON"),
        (INDEX, "{}", f"{INDEX} needs a weight_map"),
        ("config.json", None, "has no config.json"),
        ("config.json", "[]", "config.json holds a list, but needs a JSON object"),
        ("config.json", '{"model_type": "mixtral"}', "has no quantization_config in config.json; for a 16-bit"),
        ("generation_config.json", "{", "generation_config.json is truncated or is not JSON"),
    ],
)
def test_missing_or_damaged_file(tmp_path, name, content, message):
    path = Checkpoint().write(tmp_path, shards=3) / name
    if content is None:
        path.unlink()
    else:
        path.write_text(content)
    assert_refused(tmp_path, message)


def test_what_is_not_a_checkpoint(tmp_path):
    assert_refused(tmp_path / "absent", "absent is neither a folder nor the name of a model on the Hub")
    assert_refused(str(tmp_path / "absent"), "absent is neither a folder nor the name of a model on the Hub")
    path = Checkpoint().write(tmp_path) / "model.safetensors"
    assert_refused(path, "model.safetensors is a file, but needs to be the checkpoint's folder")
    path.rename(tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "has no safetensors file")


@pytest.mark.parametrize(
    ("family", "format", "key"),
    [
        ("qwen3_moe", "awq", f"{EXPERT}.qweight"),
        ("qwen3_moe", "awq", f"{EXPERT}.qzeros"),
        ("qwen3_moe", "gptq", f"{EXPERT}.scales"),
        ("qwen3_moe", "gptq", f"{ATTENTION}.qweight"),
        ("qwen3_moe", COMPRESSED, f"{EXPERT}.weight_zero_point"),
        ("qwen3_moe", "awq", "model.norm.weight"),
        ("qwen3_moe", "awq", "lm_head.weight"),
        ("mixtral", "awq", "model.layers.0.block_sparse_moe.experts.7.w3.scales"),
        ("gpt_oss", "gptq", f"{EXPERT}.bias"),
    ],
)
def test_missing_tensor_is_named_before_any_is_read(tmp_path, monkeypatch, family, format, key):
    checkpoint = Checkpoint(family, format)
    del checkpoint.tensors[key]
    monkeypatch.setattr(Filling, "fill", None)
    assert_refused(checkpoint.write(tmp_path, shards=2), f"lacks the tensor {key}")


@pytest.mark.parametrize(
    ("absent", "named"),
    [
        ("layers.1.mlp.experts.7.", "layers.1.mlp.experts.7.gate_proj.qweight"),
        ("1.mlp.experts.", "layers.1.mlp.experts"),
    ],
)
def test_missing_experts(tmp_path, absent, named):
    checkpoint = Checkpoint()
    checkpoint.tensors = {key: tensor for key, tensor in checkpoint.tensors.items() if absent not in key}
    assert_refused(checkpoint.write(tmp_path), f"lacks the tensor model.{named}")


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        (f"{EXPERT}.qweight", lambda t: t.repeat(3, 1), "has shape [48, 64], but needs [16, 64] in 4 bits"),
        (f"{EXPERT}.qweight", torch.Tensor.short, "has dtype int16, but needs int32"),
        (f"{EXPERT}.scales", lambda t: t[:2], "has shape [2, 64], but needs shape [4, 64]"),
        ("model.norm.weight", lambda t: t[:64], "has shape [64], but needs [128], by config.json"),
        ("lm_head.weight", lambda t: t.to(torch.float8_e4m3fn), "has dtype float8_e4m3fn, but needs 16-bit"),
        ("model.norm.weight", lambda t: t.bfloat16() * 1e6, "has values beyond the range of float16"),
    ],
)
def test_bad_tensor(tmp_path, key, spoil, message):
    checkpoint = Checkpoint(format="gptq")
    checkpoint.tensors[key] = spoil(checkpoint.tensors[key])
    assert_refused(checkpoint.write(tmp_path), f"{key} {message}")


@pytest.mark.parametrize(
    "key",
    [f"{EXPERT}.bias", f"{ATTENTION}.weight", f"{ATTENTION}.theta", "model.layers.1.mlp.experts.8.up_proj.qweight"],
)
def test_a_tensor_that_would_change_the_answer_is_not_dropped(tmp_path, key):
    checkpoint = Checkpoint()
    checkpoint.tensors[key] = torch.ones(64)
    assert_refused(checkpoint.write(tmp_path), f"has the tensor {key}, which the model of config.json cannot use")


@pytest.mark.parametrize(
    ("format", "path", "value", "message"),
    [
        ("awq", "quant_method", "bitsandbytes", "quant_method = 'bitsandbytes', but needs one of awq, gptq"),
        ("awq", "version", "GEMV", "version = 'GEMV', but needs 'gemm'"),
        ("awq", "group_size", 16, "group_size = 16, but needs a multiple of 32, or -1"),
        ("gptq", "bits", 3, "bits = 3, but needs 4"),
        ("gptq", "checkpoint_format", "marlin", "checkpoint_format = 'marlin', but needs 'gptq' or 'gptq_v2'"),
        ("gptq", "format", "gptq_v2", "checkpoint_format and format = ('gptq', 'gptq_v2'), but needs them to agree"),
        ("gptq", "is_marlin_format", True, "is_marlin_format = True"),
        ("gptq", "dynamic", {"+:.*1.self_attn.o_proj": {"bits": 2}}, f"bits for {ATTENTION} = 2, but needs 4"),
        ("gptq", "dynamic", {"+:*.o_proj": {}}, "dynamic = '*.o_proj', but needs a regular expression"),
        (COMPRESSED, "format", "marlin-24", "format = 'marlin-24', but needs 'pack-quantized'"),
        (COMPRESSED, "config_groups", {}, "config_groups = None, but needs a JSON object"),
        (COMPRESSED, "transform_config", {"config_groups": {"R1": {}}}, "transform_config = {'config_groups'"),
        (COMPRESSED, "sparsity_config.format", "sparse-24-bitmask", "sparsity_config.format = 'sparse-24-bitmask'"),
        (COMPRESSED, "config_groups.group_0.weights.num_bits", 6, "bits = 6, but needs 4"),
        (COMPRESSED, "config_groups.group_0.weights.type", "codebook", "group_0.weights.type = 'codebook'"),
        (COMPRESSED, "config_groups.group_0.weights.strategy", "block", "group_0.weights.strategy = 'block'"),
    ],
)
def test_unsupported_scheme(tmp_path, format, path, value, message):
    checkpoint = Checkpoint(format=format)
    owner, (*parents, last) = checkpoint.scheme, path.split(".")
    for parent in parents:
        owner = owner[parent]
    owner[last] = value
    assert_refused(checkpoint.write(tmp_path), f"quantization_config has {message}")


def test_desc_act_needs_the_order_of_the_groups(tmp_path):
    checkpoint = Checkpoint(format="gptq")
    checkpoint.scheme["desc_act"] = True
    del checkpoint.tensors[f"{EXPERT}.g_idx"]
    assert_refused(checkpoint.write(tmp_path), f"lacks the tensor {EXPERT}.g_idx")


def test_experts_of_one_layer_that_differ(tmp_path):
    checkpoint = Checkpoint(pack=r"experts\.[0-6].*weight")
    assert_refused(checkpoint.write(tmp_path), "is not: a layer's experts are all packed, or none")


def test_models_that_it_cannot_serve(tmp_path):
    assert_refused(Checkpoint("llama").write(tmp_path), "has no 4-bit experts; call load")
    assert_refused(Checkpoint(pack="attn.*proj").write(tmp_path), "has no 4-bit experts; call load")
    assert_refused(Checkpoint(hidden_act="relu").write(tmp_path), "because the activation is not SiLU or GELU")
    assert_refused(Checkpoint(moe_intermediate_size=48).write(tmp_path), "128 and 48, are not both multiples of 32")
    checkpoint = Checkpoint()
    checkpoint.config |= {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}
    assert_refused(checkpoint.write(tmp_path), "has model_type = 'homemade', but needs a causal language model")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.int8}, "dtype has value torch.int8, but needs float16, bfloat16 or float32"),
        ({"device_map": {"": "disk"}}, "device_map has 'disk', but needs the CPU, a CUDA GPU"),
        ({"device_map": 99}, "device_map has 99, but the count of GPUs here is"),
        ({"device_map": {"model": "cpu"}}, "device_map gives no device for lm_head.weight"),
        (
            {"device_map": {"": "cpu", "model.layer.0": "cpu"}},
            "device_map names 'model.layer.0', which is not a module",
        ),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    assert_refused(Checkpoint().write(tmp_path), f"load_int4: {message}", ValueError, **options)
