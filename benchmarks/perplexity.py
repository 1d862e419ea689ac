"""Perplexity of a model on the start of a text file: stock, patched, with quantised weights or with an 8-bit cache."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ex_kernels.quant import FORMATS
from ex_kernels.transformers import load, patch
from ex_kernels.transformers.generation import pages
from ex_kernels.transformers.layers.batch import Batch
from ex_kernels.transformers.layers.decoder import find_decoder


def cached_logits(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    """Of every token, with keys and values that are read back from the paged cache, as `generate` reads them."""
    decoder, length, device = find_decoder(model), len(ids), ids.device
    cache = pages.PagedCache(decoder.layers, decoder.dtype, 0)
    cache.begin([length], length, ())
    cache.reserve([0], [length])
    positions, offsets = torch.arange(length, device=device), torch.tensor([0, length], device=device)
    tables = {window: table.entries(pages.count_pages(length)).to(device) for window, table in cache.tables.items()}
    slots = {window: pages.find_slots(entries, offsets[:1], positions) for window, entries in tables.items()}
    past = pages.PagedPast(cache, slots, tables, offsets[1:], offsets, length, offsets[:1])
    batch, residual = (
        Batch(offsets, length, positions, decoder.angles(length, length, device), past),
        decoder.embed(ids),
    )
    for layer in decoder.layers:
        residual = layer(residual, batch)
    return decoder.logits(residual)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a Hub name or a folder")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--group-size", type=int, nargs="+", choices=[32, 64, 128], default=[128, 32])
    parser.add_argument("--format", nargs="+", choices=sorted(FORMATS), help="measure load(quantize=FORMAT) instead")
    parser.add_argument("--cache-dtype", choices=["fp8"], help="measure patch(cache_dtype=...) instead")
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

    if arguments.cache_dtype:
        if arguments.format:
            parser.error("--cache-dtype and --format each measure one cost alone; pass one")
        model = load(arguments.model, dtype=dtype, device_map=arguments.device)
        with torch.inference_mode():
            logits = cached_logits(patch(model, cache_dtype=arguments.cache_dtype), ids[0])
            loss = torch.nn.functional.cross_entropy(logits[:-1].float(), ids[0, 1:])
        print(f"{arguments.cache_dtype} cache: {loss.exp():.4f}")
        return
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
