"""Tiny quantised checkpoints, named and configured as their writers do, each with a 16-bit twin of the same values."""

import copy
import functools
import json
import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from support.float_formats import CONFIGS, float_layer
from support.int4_formats import packed, random_layer
from support.models import padded_batch, tiny_model
from support.wrappers import WRAPPERS, tiny_wrapper

LINEAR = r"proj\w*\.weight$|\.w[123]\.weight$"  # attention, shared and routed experts; not routers, nor the head
INDEX = "model.safetensors.index.json"


def quantization_config(format, group_size, symmetric, bits=4):
    if format in CONFIGS:
        return copy.deepcopy(CONFIGS[format])
    if format == "awq":
        return {
            "quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True,
            "modules_to_not_convert": ["gate"],
        }  # fmt: skip
    if format.startswith("gptq"):
        return {
            "quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": symmetric, "desc_act": False,
            "checkpoint_format": format, "static_groups": False, "true_sequential": True, "lm_head": False,
        }  # fmt: skip
    weights = {
        "num_bits": bits, "type": "int", "symmetric": symmetric, "actorder": None, "dynamic": False,
        "strategy": "channel" if group_size == -1 else "group", "group_size": None if group_size == -1 else group_size,
    }  # fmt: skip
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "output_activations": None}
    return {
        "quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group},
        "ignore": ["lm_head"], "kv_cache_scheme": None, "sparsity_config": {}, "transform_config": {},
        "quantization_status": "compressed",
    }  # fmt: skip


@functools.cache
def _as_saved(family, settings):
    with tempfile.TemporaryDirectory() as folder:
        build = tiny_wrapper if family in WRAPPERS else tiny_model
        build(family, dtype=torch.float16, **dict(settings)).save_pretrained(folder)
        tensors = {key: tensor.clone() for key, tensor in load_file(Path(folder, "model.safetensors")).items()}
        return Path(folder, "config.json").read_text(), tensors


def _one_by_one(tensors, is_gpt_oss):
    """Granite, gpt-oss and others save stacked experts, which quantisers split into linear layers. These are views."""
    views = {}
    for key, tensor in tensors.items():
        owner, *stacked = re.split(r"\.(input_linear|output_linear|experts(?=\.\w+_proj))\.", key)
        if not stacked:
            views[key] = tensor
            continue
        for expert, values in enumerate(tensor):
            rows = values.t() if is_gpt_oss else values
            if "down" in key or "output" in key:
                parts = {"down": rows}
            else:
                halves = (rows[0::2], rows[1::2]) if is_gpt_oss else rows.chunk(2)
                parts = dict(zip(("gate", "up"), halves, strict=True))
            kind = "bias" if "bias" in key else "weight"
            views |= {f"{owner}.experts.{expert}.{name}_proj.{kind}": part for name, part in parts.items()}
    return views


class Checkpoint:
    """Change `config` or `tensors`, then `write`. From `format` to `order_seed`, any may be a function of a key."""

    def __init__(
        self, family="qwen3_moe", format="awq", group_size=32, symmetric=False, bits=4, order_seed=None, pack=LINEAR,
        **settings,
    ):  # fmt: skip
        text, saved = _as_saved(family, tuple(settings.items()))
        self.family, self.plain_config = family, json.loads(text)
        self.plain = {key: tensor.clone() for key, tensor in saved.items()}

        def choices(key):
            return [
                value(key) if callable(value) else value for value in (format, group_size, symmetric, bits, order_seed)
            ]

        def draw(values, *shape):
            return torch.tensor(list(values))[torch.randint(len(values), shape, generator=generator)]

        self.scheme = quantization_config(*choices("")[:4])
        self.config, self.tensors = json.loads(text) | {"quantization_config": self.scheme}, {}
        generator = torch.Generator().manual_seed(0)
        for key, view in _one_by_one(self.plain, family == "gpt_oss").items():
            layout, *arguments = choices(key)
            if not re.search(pack, key) or re.search("vis|multi_modal", key) or (layout == "awq" and len(view) % 8):
                self.tensors[key] = view.clone(memory_format=torch.contiguous_format)
                continue
            if layout in CONFIGS:
                values, tensors = float_layer(draw, layout, *view.shape)
            else:
                layer = random_layer(generator, *view.shape, *arguments)
                values, tensors = layer.weight(), packed(layer, layout)
            view.copy_(values)
            self.tensors |= {key.removesuffix("weight") + part: tensor for part, tensor in tensors.items()}

    def stack_experts(self, transposed=False):
        """From `experts.0.down_proj.weight_packed` and so on to `experts.down_proj_packed`."""
        parts = {}
        for key in list(self.tensors):
            if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)_proj\.(?:weight)?(\w*)", key):
                owner, expert, projection, suffix = match.groups()
                column = parts.setdefault((owner, "_bias" if suffix == "bias" else suffix), {}).setdefault(
                    projection, {}
                )
                column[int(expert)] = self.tensors.pop(key)
        for (owner, suffix), columns in parts.items():
            gate, up, down = (
                torch.stack([t for _, t in sorted(columns[name].items())]) for name in ("gate", "up", "down")
            )
            gate_up = torch.stack([gate, up], 2 if self.family == "gpt_oss" else 1)
            for name, tensor in (("gate_up", gate_up.flatten(1, 2) if gate.dim() > 1 else gate_up), ("down", down)):
                self.tensors[f"{owner}.{name}_proj{suffix}"] = (tensor.mT if transposed else tensor).contiguous()
        return self

    def write(self, folder, shards=1):
        """Tensors are dealt out in turn, so that each layer straddles the shards."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        owners = {key: names[i % shards] if shards > 1 else "model.safetensors" for i, key in enumerate(self.tensors)}
        for name in set(owners.values()):
            save_file({key: self.tensors[key] for key in owners if owners[key] == name}, folder / name)
        if shards > 1:
            (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": owners}))
        return folder

    def stock_model(self, dtype=torch.float32):
        """The twin, as stock transformers loads it."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.plain_config))
            save_file(self.plain, Path(folder, "model.safetensors"), {"format": "pt"})
            kind = AutoModelForImageTextToText if self.family in WRAPPERS else AutoModelForCausalLM
            model, report = kind.from_pretrained(
                folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager",
                output_loading_info=True,
            )  # fmt: skip
        assert not report["missing_keys"]
        return model


def logits(model):
    batch = padded_batch(model.device)
    with torch.inference_mode():
        return model(**batch).logits[batch["attention_mask"].bool()].float().cpu()


def assert_like_stock(model, stock):
    """In 16 bits a near tie can send a token to another expert, so there the median token is judged."""
    result, expected = logits(model), logits(stock)
    assert expected.std() > 0.1
    if model.dtype == torch.float32:
        torch.testing.assert_close(result, expected, rtol=0, atol=2e-4 * float(expected.std()))
    else:
        errors = (result - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.median() < 10 * torch.finfo(model.dtype).eps
