"""A random model of Qwen3-30B-A3B's shape in transformers, stock and patched: prefill, and steps of `generate`."""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers

import ex_kernels
from ex_kernels.transformers import patch

SHAPE = {
    "vocab_size": 151936, "hidden_size": 2048, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
    "max_position_embeddings": 40960, "pad_token_id": 0, "eos_token_id": None,
}  # fmt: skip
PREFILL_TOKENS, PROMPT_TOKENS, STEPS = 8192, 512, 32
WARM_UP_ROUNDS = 2  # they compile and capture
MAX_ERROR = 0.1


def build(layers: int, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Two models that share their weights. The stock one has transformers' default attention and experts."""
    torch.manual_seed(0)
    with device:
        config = transformers.Qwen3MoeConfig(num_hidden_layers=layers, **SHAPE)
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    # With embeddings as small as the other weights, attention's output drowns them and all tokens route alike.
    stock.model.embed_tokens.weight.data.normal_()
    twin = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    return {"stock": stock, "patched": patch(twin)}


def prompt(model: Any, tokens: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, SHAPE["vocab_size"], (1, tokens), generator=generator).to(model.device)


def now(model: Any) -> float:
    if model.device.type == "cuda":
        torch.cuda.synchronize(model.device)
    return time.perf_counter()


def prefill(model: Any) -> float:
    """Seconds for the pass with which `generate` begins: it fills a cache and gives the last token's logits."""
    ids = prompt(model, PREFILL_TOKENS)
    start = now(model)
    model(ids, logits_to_keep=1)
    return now(model) - start


def generate(model: Any, on_token: Callable[[], object], **options: Any) -> None:
    """Calls `on_token` for the prompt, and as each token reaches the host. The first three tokens hold any capture."""
    ids, streamer = prompt(model, PROMPT_TOKENS), SimpleNamespace(put=lambda _: on_token(), end=lambda: None)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=STEPS + 3,
        do_sample=False,
        streamer=streamer,
        **options,
    )


def step(model: Any, **options: Any) -> float:
    """Seconds from one token of `generate` to the next, all of its own work included."""
    ticks: list[float] = []
    generate(model, lambda: ticks.append(time.perf_counter()), **options)
    return (ticks[-1] - ticks[-1 - STEPS]) / STEPS


def whole_call(model: Any) -> float:
    """Seconds for all of `generate` over a static cache, so with what it sets up for each call."""
    start = now(model)
    generate(model, lambda: None, **STATIC)
    return now(model) - start


STATIC: dict[str, Any] = {"cache_implementation": "static"}
STEP_OPTIONS = {"eager": {}, "static": STATIC, "compiled": STATIC | {"compile_config": transformers.CompileConfig()}}
ROWS = {"prefill": prefill, "call": whole_call} | {row: partial(step, **given) for row, given in STEP_OPTIONS.items()}
DEFAULT_ROWS = ["prefill", "eager", "static", "call"]


def logit_error(models: dict[str, Any]) -> float:
    """The median over tokens of the patched logits' relative distance from the stock ones."""
    stock, patched = (model(prompt(model, PROMPT_TOKENS)).logits[0].float() for model in models.values())
    return ((patched - stock).norm(dim=1) / stock.norm(dim=1)).median().item()


def race(row: str, models: dict[str, Any], rounds: int) -> None:
    """The models take turns."""
    times = [[ROWS[row](model) for model in models.values()] for _ in range(WARM_UP_ROUNDS + rounds)]
    stock, patched = (1e3 * statistics.median(column) for column in zip(*times[WARM_UP_ROUNDS:], strict=True))
    print(f"{row:8} stock {stock:6.2f} ms   patched {patched:6.2f} ms   {stock / patched:.2f}x", flush=True)


def show_kernels(row: str, model: Any) -> None:
    """The longest kernels of one prefill or one step. On the CPU, operators stand for them."""
    kind = "CUDA" if model.device.type == "cuda" else "CPU"
    profiler = torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)])
    if row == "prefill":
        with profiler:
            prefill(model)
    else:
        switches = iter([None, None, profiler.start, profiler.stop])

        def on_token() -> None:
            if switch := next(switches, None):
                now(model)
                switch()

        generate(model, on_token, **STEP_OPTIONS[row])
    field = "self_device_time_total" if kind == "CUDA" else "self_cpu_time_total"
    kernels = sorted(((getattr(e, field), e.count, e.key) for e in profiler.key_averages()), reverse=True)
    print(f"\n{row}, patched: {sum(microseconds for microseconds, _, _ in kernels):.0f} us in kernels")
    for microseconds, count, name in kernels[:30]:
        print(f"{microseconds:9.1f} us {count:4} x {name[:110]}", flush=True)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="each takes 1.25 GB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=list(ROWS), default=DEFAULT_ROWS, help="the rows to measure")
    parser.add_argument("--kernels", action="store_true", help="then list the patched model's kernels in each row")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args(argv)
    if min(arguments.layers, arguments.rounds) < 1:
        parser.error("--layers and --rounds need 1 or more")
    if arguments.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    return arguments


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    device = torch.device(arguments.device)
    tier = ex_kernels.device_tier(device)
    dtype = torch.bfloat16 if tier.multiplies(torch.bfloat16) else torch.float16
    print(
        f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'}, {tier.name} tier, "
        f"{arguments.layers} layers in {dtype}, torch {torch.__version__}, transformers {transformers.__version__}",
        flush=True,
    )
    models = build(arguments.layers, device, dtype)
    error = logit_error(models)
    print(f"logits differ by {error:.1e}", flush=True)
    for row in arguments.only:
        race(row, models, arguments.rounds)
    if arguments.kernels:  # last, because launches stay slower once the profiler has run
        for row in arguments.only:
            if row != "call":
                show_kernels(row, models["patched"])
    if not error < MAX_ERROR:
        sys.exit("The patched model's logits are wrong, so these times mean nothing.")


if __name__ == "__main__":
    main()
