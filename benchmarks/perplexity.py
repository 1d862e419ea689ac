"""Perplexity of a model on the start of a text file: stock, patched and with 4-bit experts, or in weight formats."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ex_kernels.quant import FORMATS
from ex_kernels.transformers import load, patch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a Hub name or a folder")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--group-size", type=int, nargs="+", choices=[32, 64, 128], default=[128, 32])
    parser.add_argument("--format", nargs="+", choices=sorted(FORMATS), help="measure load(quantize=FORMAT) instead")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if not arguments.text.is_file():
        parser.error(f"{arguments.text} is not a file")

    # Line breaks and indentation belong to the file, not the prose.
    text = " ".join(arguments.text.read_text(encoding="utf-8", errors="replace").split())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=arguments.tokens).input_ids
    if ids.shape[1] < 2:
        parser.error(f"{arguments.text} gives fewer than two tokens")
    ids = ids.to(arguments.device)
    dtype = "float32" if arguments.device == "cpu" else "float16"
    print(f"{arguments.model}, {ids.shape[1]} tokens, {dtype} on {arguments.device}")

    def report(name: str, model: torch.nn.Module) -> None:
        with torch.inference_mode():
            print(f"{name}: {model(ids, labels=ids).loss.exp():.4f}", flush=True)

    if arguments.format:
        for format in arguments.format:
            report(format, load(arguments.model, dtype=dtype, device_map=arguments.device, quantize=format))
        return
    variants = {"stock": None, "patched": {}}
    variants |= {
        f"4-bit experts, groups of {size}": {"int4": True, "group_size": size} for size in arguments.group_size
    }
    for name, options in variants.items():
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(arguments.device)
        report(name, model if options is None else patch(model, **options))
        del model


if __name__ == "__main__":
    main()
