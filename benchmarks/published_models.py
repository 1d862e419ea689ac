"""Times a plain `generate` on full-size models with random weights, packed as their published checkpoints are."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

import ex_kernels
from ex_kernels.transformers import patch
from ex_kernels.transformers.layers.experts import QuantizedExperts
from ex_kernels.transformers.layers.linear import QuantizedLinear

PROMPT, LONG_PROMPT, ANSWER, FIRST_TOKENS = 512, 8192, 128, 8


class Published(NamedTuple):
    model_type: str
    settings: dict[str, Any]  # where they differ from transformers' defaults
    dtype: torch.dtype
    format: str  # of the experts
    packs_attention: bool = False


_QWEN3 = {
    "num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
}  # fmt: skip
_GPT_OSS = {"num_hidden_layers": 24, "num_local_experts": 32}
MODELS = {
    "qwen3-30b": Published("qwen3_moe", _QWEN3, torch.float16, "int4", packs_attention=True),
    "qwen3.5-35b": Published("qwen3_5_moe_text", {}, torch.bfloat16, "int4"),
    "gpt-oss-20b": Published("gpt_oss", _GPT_OSS, torch.bfloat16, "mxfp4"),
}


def _random(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype).normal_(0, 0.5 * shape[-1] ** -0.5)


def _packed_experts(stock: Any, published: Published) -> QuantizedExperts:
    matrices = [m.mT if stock.is_transposed else m for m in (stock.gate_up_proj, stock.down_proj)]
    w13, w2 = (ex_kernels.quantize(_random(m.shape, published.dtype), published.format) for m in matrices)
    if not stock.has_bias:
        return QuantizedExperts(w13, w2)
    w13_bias, w2_bias = (_random(matrix.shape[:2], published.dtype) for matrix in matrices)
    return QuantizedExperts(
        w13, w2, w13_bias=w13_bias, w2_bias=w2_bias, alpha=stock.alpha, limit=stock.limit, up_offset=1.0
    )


def build(published: Published, device: str, **settings: Any) -> Any:
    """The experts never exist in 16 bits all at once."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(published.model_type, **published.settings | settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=published.dtype).eval()
    with torch.device(device):
        for layer in model.model.layers:
            layer.mlp.experts = _packed_experts(layer.mlp.experts, published)
        for path, module in list(model.named_modules()):
            for name, empty in module.named_parameters(recurse=False):
                values = _random(empty.shape, empty.dtype) + ("norm" in path)
                setattr(module, name, nn.Parameter(values, requires_grad=False))
            if published.packs_attention and "self_attn" in path and isinstance(module, nn.Linear):
                model.set_submodule(path, QuantizedLinear(ex_kernels.quantize(module.weight, published.format)))
        model.model.embed_tokens.weight.normal_()  # or attention's output would drown them, and all tokens route alike
        model.model.rotary_emb = type(model.model.rotary_emb)(config)
    model.generation_config.eos_token_id = None
    return patch(model)


def milliseconds(model: Any, sequences: int, prompt: int, new: int) -> float:
    """The best of three calls, of which the first captures."""
    ids = torch.randint(model.config.vocab_size, (sequences, prompt), device=model.device)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        model.generate(ids, max_new_tokens=new, do_sample=False).tolist()
        times.append(1e3 * (time.perf_counter() - start))
    return min(times)


def step(model: Any, sequences: int) -> float:
    longer, shorter = (milliseconds(model, sequences, PROMPT, FIRST_TOKENS + new) for new in (ANSWER, 0))
    return (longer - shorter) / ANSWER


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    tier = ex_kernels.device_tier("cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print("| Model | Weights, GiB | Step | Step of 8 | Prompt of 8192 | Answer |\n|---|---:|---:|---:|---:|---:|")
    for name in arguments.only:
        published = MODELS[name]
        dtype = published.dtype if tier.multiplies(published.dtype) else torch.float16
        model = build(published._replace(dtype=dtype), "cuda")
        size = sum(tensor.nbytes for tensor in model.state_dict().values()) / 2**30
        steps = f"{step(model, 1):.2f} | {step(model, 8):.2f}"
        calls = f"{milliseconds(model, 1, LONG_PROMPT, 1):.0f} | {milliseconds(model, 1, PROMPT, ANSWER):.0f}"
        print(f"| {name} | {size:.1f} | {steps} | {calls} |", flush=True)
        del model


if __name__ == "__main__":
    main()
