"""Records a release in released/VERSION: its interface, and files that later versions must open to the same values.

    PYTHONPATH=CHECKOUT python tests/contract/record_release.py

CHECKOUT holds the release. A record is never edited or replaced.
"""

import json
from pathlib import Path

import interface
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import ex_kernels
from ex_kernels.transformers import patch

MODEL = {
    "vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "num_experts_per_tok": 2, "initializer_range": 0.3,
    "pad_token_id": None, "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
FAMILIES = {"qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32}, "gpt_oss": {"num_local_experts": 4}}
WEIGHTS = {
    "symmetric": ("int4", {"group_size": 32}),
    "zero_points": ("int4", {"group_size": 32, "symmetric": False}),
    "int8_symmetric": ("int8", {"group_size": 32}),
    "int8_zero_points": ("int8", {"group_size": 32, "symmetric": False}),
    "fp8": ("fp8", {"group_size": 32}),
    "mxfp4": ("mxfp4", {}),
    "nvfp4": ("nvfp4", {}),
}


def record_interface(folder):
    package = Path(ex_kernels.__file__).parent
    modules = [f"ex_kernels.{name}" for name in ("int4", "quant", "transformers") if (package / name).is_dir()]
    parts = []
    for part in ("ex_kernels", *modules, "ops", "commands", "scripts"):
        entries = interface.describe(part, package.parent).items()
        lines = ",\n".join(f"    {json.dumps(name)}: {json.dumps(words)}" for name, words in entries)
        parts.append(f'  "{part}": {{\n{lines}\n  }}')
    (folder / "interface.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


def record_weights(folder):
    for name, (format, options) in WEIGHTS.items():
        weight = ex_kernels.quantize(torch.randn(2, 8, 64).half(), format, **options)
        torch.save(weight, folder / f"weight_{name}.pt")
        tensors = weight.state_dict("weight.") | {"values": weight.dequantize()}
        save_file(tensors, folder / f"weight_{name}.safetensors")


def record_models(folder):
    for family, experts in FAMILIES.items():
        settings = MODEL | experts | {"model_type": family}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings)).eval().requires_grad_(False)
        for name, parameter in model.named_parameters():
            if "bias" in name:
                parameter.normal_(std=0.3)
        patch(model, int4=True, group_size=32)
        ids = torch.randint(MODEL["vocab_size"], (1, 12))
        record = {"settings": settings, "state_dict": model.state_dict(), "ids": ids, "logits": model(ids).logits}
        torch.save(record, folder / f"model_{family}.pt")


if __name__ == "__main__":
    folder = Path(__file__).parent / "released" / ex_kernels.__version__
    folder.mkdir()
    torch.manual_seed(0)
    record_interface(folder)
    record_weights(folder)
    record_models(folder)
