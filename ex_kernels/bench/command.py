"""`python -m ex_kernels bench`: one model's shapes, against PyTorch."""

from __future__ import annotations

import argparse
import sys
from functools import partial

import torch

from ex_kernels import _info
from ex_kernels._checks import dtype_name
from ex_kernels._extension import device_tier
from ex_kernels.bench import attention, dense, latent, linear_attention, moe, step, torch_moe
from ex_kernels.bench.case import Plan
from ex_kernels.bench.options import shape_flags, shape_problem
from ex_kernels.bench.report import markdown
from ex_kernels.bench.runner import Runner
from ex_kernels.quant import FORMATS

OTHER_FORMATS = sorted(set(FORMATS) - {"int4"})  # which has a group of its own
DECODE_BATCHES = (1, 8, 64)
STEP_BATCHES = (1, 8)
PREFILL_BATCHES = (1, 8)  # which share `--context` tokens


class Refusal(Exception):
    """Nothing can be measured, for the reason given."""


def matrix_dtype(device: torch.device, wanted: str | None) -> torch.dtype:
    """The dtype to time. Refuses a device that the compiled kernels do not run on."""
    if device.type != "cuda":
        found = "the device is cpu" if torch.cuda.is_available() else "torch finds none"
        raise Refusal(f"needs an NVIDIA GPU, and {found}; `python -m ex_kernels info` says more")
    if problem := _info.torch_problem(device):
        raise Refusal(problem)
    tier = device_tier(device)
    if tier.name == "torch":
        raise Refusal(f"needs the compiled kernels, and this GPU runs plain PyTorch because {tier.reason}")
    if tier.name == "portable":  # whose cards' own libraries, the peers, may lack bfloat16
        return getattr(torch, wanted or "float16")
    if tier.multiplies(torch.bfloat16):
        return getattr(torch, wanted or "bfloat16")
    if wanted == "bfloat16":
        raise Refusal(f"--dtype has value bfloat16, but the {tier.name} tier needs float16")
    return torch.float16


def start(device: torch.device, settings: dict[str, str]) -> Runner:
    try:
        return Runner(device, settings)
    except torch.cuda.OutOfMemoryError:
        raise Refusal(f"needs 2 GiB of free memory to measure the ceilings, and {device} has less") from None


def plans(options: argparse.Namespace, dtype: torch.dtype) -> dict[str, list[Plan]]:
    layer = moe.Layer(options.experts, options.topk, options.hidden, options.intermediate)
    heads = attention.Heads(options.heads, options.kv_heads, options.head_size)
    experts = partial(moe.layer_case, layer=layer, dtype=dtype, peers=torch_moe.layer_peers)
    packed = partial(moe.packed_case, layer=layer, dtype=dtype, peers=torch_moe.layer_peers)
    token = partial(moe.token_case, layer=layer, dtype=dtype)
    route = partial(moe.route_case, experts=layer.experts, topk=layer.topk, peers=torch_moe.route_peers)
    k, n = layer.hidden, heads.query * heads.size  # the query projection
    gemm = partial(dense.gemm_case, k=k, n=n, dtype=dtype, as_linear=True)
    linear = partial(dense.linear_case, k=k, n=n, dtype=dtype)
    attend = partial(attention.attention_case, heads=heads, dtype=dtype)
    decode = partial(attend, queries=1, peers=attention.decode_peers, paged=True)
    cache8 = partial(decode, cache_dtype=torch.float8_e4m3fn)
    prefill = partial(attend, peers=attention.prefill_peers, paged=False)
    delta = partial(linear_attention.delta_case, heads=heads, dtype=dtype)
    shared_rows = partial(latent.latent_case, heads=heads.query, dtype=dtype, peers=latent.torch_peers)
    norm = partial(dense.norm_case, width=layer.hidden, dtype=dtype, peers=dense.norm_peers)
    tokens, context = options.tokens, options.context
    decoder = step.Decoder(layer, heads, context, dtype)
    prompts = [(batch, context // batch) for batch in PREFILL_BATCHES if batch <= context]
    steps = [(batch, 1) for batch in DECODE_BATCHES]
    groups = {
        "moe": [Plan(f"T={t}", partial(experts, tokens=t)) for t in tokens],
        "int4": [Plan(f"T={t}", partial(packed, format="int4", tokens=t)) for t in tokens],
        "formats": [Plan(f"{f} T={t}", partial(packed, format=f, tokens=t)) for f in OTHER_FORMATS for t in tokens],
        "moe_decode": [Plan("in a graph", partial(token, eager=False)), Plan("eager", partial(token, eager=True))],
        "route": [Plan(f"T={t}", partial(route, tokens=t)) for t in tokens],
        "hgemm": [Plan(f"{t}x{k}x{n}", partial(gemm, m=t)) for t in tokens],
        "linear": [
            Plan(f"{f or '16-bit'} {t}x{k}x{n}", partial(linear, format=f, m=t))
            for f in (None, "int4", *OTHER_FORMATS)
            for t in tokens
        ],
        "decode": [Plan(f"B={b} L={context}", partial(decode, lengths=[context] * b)) for b in DECODE_BATCHES],
        "cache8": [Plan(f"B={b} L={context}", partial(cache8, lengths=[context] * b)) for b in DECODE_BATCHES],
        "prefill": [Plan(f"B={b} L={q}", partial(prefill, lengths=[q] * b, queries=q)) for b, q in prompts],
        "delta": [Plan(f"B={b} L={n}", partial(delta, batch=b, length=n)) for b, n in dict.fromkeys(steps + prompts)],
        "latent": [Plan(f"B={b} L={context}", partial(shared_rows, lengths=[context] * b)) for b in DECODE_BATCHES],
        "step": [
            Plan(
                f"{f or '16-bit'} B={b} L={context} layers={decoder.depth}",
                partial(step.step_case, decoder=decoder, format=f, batch=b),
            )
            for f in (None, "int4")
            for b in STEP_BATCHES
        ],
        "norm": [Plan(f"{t}x{layer.hidden}", partial(norm, rows=t)) for t in tokens],
    }
    return {group: groups[group] for group in options.only}


def run(options: argparse.Namespace) -> int:
    """Print progress to stderr and the report to stdout, and return the exit status."""
    try:
        if problem := shape_problem(options):
            raise Refusal(problem)
        dtype = matrix_dtype(options.device, options.dtype)
        with torch.cuda.device(options.device):
            settings = {"dtype": dtype_name(dtype), "shape": shape_flags(options)}
            if device_tier(options.device).name == "portable":
                settings["timing"] = "prefill attention and large batches of experts are timed outside a graph"
            runner = start(options.device, settings)
            for line in runner.run(plans(options, dtype)):
                print(line, file=sys.stderr, flush=True)
    except Refusal as refusal:
        print(f"bench: {refusal}", file=sys.stderr)
        return 2
    print(runner.report.to_json() if options.json else markdown(runner.report))
    return 0 if runner.report.succeeded else 1
