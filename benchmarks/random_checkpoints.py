"""Writes full-size checkpoints with random weights, in the layouts in which the models are published."""

from __future__ import annotations

import argparse
import copy
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

GROUP_SIZE = 128
SHARD_BYTES = 4e9
_DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.int32: "I32", torch.uint8: "U8"}


class Published(NamedTuple):
    architecture: str
    settings: dict[str, Any]  # where they differ from transformers' defaults
    quantization: dict[str, Any]
    packs_attention: bool = False


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": True, "desc_act": False}
_QWEN3 = {
    "dtype": "float16", "vocab_size": 151936, "num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32,
    "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
    "moe_intermediate_size": 768, "norm_topk_prob": True,
}  # fmt: skip
_QWEN3_5_ROTARY = {
    "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True,
    "mrope_section": [11, 11, 10],
}  # fmt: skip
_QWEN3_5 = {
    "dtype": "bfloat16",
    "text_config": {"rope_parameters": _QWEN3_5_ROTARY},
    "vision_config": {"depth": 1, "out_hidden_size": 2048},  # neither engine loads it
}
_QWEN3_5_UNPACKED = ("-:.*attn.*", "-:.*shared_expert.*", "-:.*mtp.*", "-:.*visual.*")
_GPT_OSS_UNPACKED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
MODELS = {
    "qwen3-30b": Published("Qwen3MoeForCausalLM", _QWEN3, _GPTQ, packs_attention=True),
    "qwen3.5-35b": Published(
        "Qwen3_5MoeForConditionalGeneration", _QWEN3_5, _GPTQ | {"dynamic": {rule: {} for rule in _QWEN3_5_UNPACKED}}
    ),
    "gpt-oss-20b": Published(
        "GptOssForCausalLM",
        {"dtype": "bfloat16", "num_hidden_layers": 24, "num_local_experts": 32},
        {"quant_method": "mxfp4", "modules_to_not_convert": _GPT_OSS_UNPACKED},
    ),
}


class Stack(NamedTuple):
    """`tensors[i]` is stored as `names[i]`. A layer's experts are drawn, copied and written together."""

    names: Sequence[str]
    tensors: Tensor


def _codes(*shape: int) -> Tensor:
    """Two to a byte. Without the code 0 their mean is zero, in both formats."""
    low, high = (torch.randint(1, 16, shape, dtype=torch.uint8) for _ in range(2))
    return low.add_(high, alpha=16)


def _gptq(layers: Sequence[str], n: int, k: int) -> Iterator[Stack]:
    count, groups = len(layers), k // GROUP_SIZE
    parts = {
        "qweight": _codes(count, k // 8, 4 * n).view(torch.int32),
        "qzeros": torch.full((count, groups, n // 8), 0x77777777, dtype=torch.int32),  # GPTQ stores 8 as 7
        "g_idx": (torch.arange(k, dtype=torch.int32) // GROUP_SIZE).repeat(count, 1),
        "scales": torch.full((count, groups, n), 1 / (8 * k**0.5), dtype=torch.float16),
    }
    return (Stack([f"{layer}.{part}" for layer in layers], tensors) for part, tensors in parts.items())


def _gptq_experts(name: str, experts: int, rows: int, k: int) -> Iterator[Stack]:
    module, _, stacked = name.rpartition(".")
    projections = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else [stacked]
    layers = [f"{module}.{expert}.{projection}" for expert in range(experts) for projection in projections]
    return _gptq(layers, rows // len(projections), k)


def _mxfp4_experts(name: str, experts: int, k: int, n: int) -> Iterator[Stack]:
    shape = (1, experts, n, k // 32)
    yield Stack([f"{name}_blocks"], _codes(*shape, 16))
    yield Stack([f"{name}_scales"], torch.full(shape, 127 - 8, dtype=torch.uint8))  # 2 ** -8


def _unpacked(name: str, shape: Sequence[int], dtype: torch.dtype) -> Stack:
    tensor = torch.empty(1, *shape, dtype=dtype)
    if "norm" in name or "A_log" in name:
        tensor.fill_(1)
    elif "embed_tokens" in name:
        tensor.normal_()  # or attention's output would drown them, and all tokens route alike
    else:
        tensor.normal_(0, 0.02 if "bias" in name or len(shape) == 1 else 0.5 / shape[-1] ** 0.5)
    return Stack([name], tensor)


def stacks(published: Published, config: Any) -> Iterator[Stack]:
    """The checkpoint's tensors, on the default device."""
    with torch.device("meta"):
        model = getattr(transformers, published.architecture)(config)
    experts = _mxfp4_experts if published.quantization["quant_method"] == "mxfp4" else _gptq_experts
    for name, empty in model.state_dict().items():
        if name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
            yield from experts(name, *empty.shape)
        elif published.packs_attention and name.endswith("_proj.weight"):
            yield from _gptq([name.removesuffix(".weight")], *empty.shape)
        else:
            yield _unpacked(name, empty.shape, config.dtype)


def _shards(all_stacks: Iterable[Stack]) -> Iterator[list[Stack]]:
    shard: list[Stack] = []
    for stack in all_stacks:
        if shard and stack.tensors.nbytes + sum(earlier.tensors.nbytes for earlier in shard) > SHARD_BYTES:
            yield shard
            shard = []
        shard.append(stack)
    yield shard


def _save(shard: Sequence[Stack], path: Path) -> int:
    """As safetensors, whose own writer would handle each of 100,000 tensors by itself. Returns the tensors' bytes."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for names, tensors in shard:
        kind, size = {"dtype": _DTYPE_NAMES[tensors.dtype], "shape": tensors.shape[1:]}, tensors.nbytes // len(names)
        for name in names:
            entries[name] = kind | {"data_offsets": (offset, offset + size)}
            offset += size
    header = json.dumps(entries)
    header = header.ljust(-(-len(header) // 8) * 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little"))
        file.write(header.encode())
        for stack in shard:
            file.write(stack.tensors.cpu().view(-1).view(torch.uint8).numpy().data)
    return offset


def config_of(published: Published) -> Any:
    return getattr(transformers, published.architecture).config_class(**copy.deepcopy(published.settings))


def is_written(folder: Path) -> bool:
    """config.json is written last."""
    return (folder / "config.json").exists()


def write(published: Published, folder: Path, device: str) -> None:
    """The values are drawn on `device`, which holds up to 6 GB of them at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    config, files, size = config_of(published), {}, 0
    with torch.device(device):
        for number, shard in enumerate(_shards(stacks(published, config)), 1):
            file = f"model-{number:05}.safetensors"
            size += _save(shard, folder / file)
            files.update({name: file for stack in shard for name in stack.names})
            shard.clear()  # before the next is drawn
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.architectures, config.quantization_config = [published.architecture], published.quantization
    config.save_pretrained(folder)


def add_only(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS), help="default: all")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path, help="gets a folder for each model that it does not hold yet")
    add_only(parser)
    options = parser.parse_args(argv)
    for name in options.only:
        if not is_written(options.store / name):
            write(MODELS[name], options.store / name, "cuda" if torch.cuda.is_available() else "cpu")


if __name__ == "__main__":
    main()
