"""The hit rate of `load(expert_memory=...)` while a model decodes the start of a text file.

One forward pass records the routing. Each token's experts then go through `fetch_experts`, with the cache lines that
`load` would give each layer. The hits do not depend on an expert's size, so it has 16 bytes here.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import ex_kernels
from ex_kernels.transformers.experts import find_experts
from ex_kernels.transformers.offload.pool import share_out

SIZE = 16


def record_routing(name: str, ids: Tensor) -> tuple[list[Tensor], int]:
    """Each layer's ids `[T, k]`, and the experts in a layer."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float16" if ids.is_cuda else "float32").to(ids.device)
    layers, routing = [module for _, module in find_experts(model)], []
    if not layers:
        raise SystemExit(f"{name} has no experts")
    for module in layers:
        module.register_forward_pre_hook(lambda _, arguments: routing.append(arguments[1]))
    model(ids, logits_to_keep=1, use_cache=False)
    return routing, layers[0].num_experts


def count_reads(routing: Tensor, experts: int, lines: int) -> Tensor:
    """One layer's hits and misses. As after `load`, the cache starts with the first experts."""
    store = routing.new_zeros(experts, SIZE, dtype=torch.uint8)
    out, cache, part_sizes = store.flatten().clone(), store[:lines].clone(), routing.new_tensor([SIZE])
    table, counts = routing.new_tensor([list(range(lines)), [0] * lines]), routing.new_zeros(2)
    for ids in routing.split(1):
        ex_kernels.fetch_experts(out, cache, table, counts, store, part_sizes, ids)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a Hub name or a folder")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--share", type=float, nargs="+", default=[0.25, 0.5], help="budgets, as shares of the experts")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if not arguments.text.is_file():
        parser.error(f"{arguments.text} is not a file")

    text = " ".join(arguments.text.read_text(encoding="utf-8", errors="replace").split())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=arguments.tokens).input_ids
    if ids.numel() == 0:
        parser.error(f"{arguments.text} gives no token")
    with torch.inference_mode():
        routing, experts = record_routing(arguments.model, ids.to(arguments.device))
        layers = len(routing)
        print(f"{arguments.model}, {ids.shape[1]} tokens, {layers} layers of {experts} experts", flush=True)
        for share in arguments.share:
            if not 1 / layers <= share <= 1:
                parser.error(f"--share has {share}, but needs 1/{layers} to 1")
            *_, lines = share_out(int(share * layers * experts * SIZE), [experts] * layers, [SIZE] * layers)
            reads = [count_reads(ids, experts, count) for ids, count in zip(routing, lines, strict=True)]
            hits, misses = torch.stack(reads).sum(0).tolist()
            cached = sum(lines) / (layers * experts)
            print(f"budget {share:.0%}: caches {cached:.1%}, hits {hits / (hits + misses):.1%}", flush=True)


if __name__ == "__main__":
    main()
