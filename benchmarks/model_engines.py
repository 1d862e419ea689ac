"""The engines that run a whole model. Each is imported only by the process that times it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

Tokens = list[list[int]]
OURS, VLLM = "ex_kernels", "vllm"

_VLLM_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # torch's threads do not survive a fork
}
_VLLM_SETTINGS: dict[str, Any] = {
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,  # every repeat would find its prompt
    "max_model_len": 8448,
    "max_num_batched_tokens": 8192,
    "max_num_seqs": 64,
    "compilation_config": {"max_cudagraph_capture_size": 128},
    # A cache of a fixed size, and no claim to the rest, so that engines can share a GPU.
    "kv_cache_memory_bytes": int(4.5 * 2**30),
    "gpu_memory_utilization": 0.1,
}
_VLLM_QWEN3_5 = {"language_model_only": True, "gdn_prefill_backend": "triton"}


class Engine(NamedTuple):
    generate: Callable[[Tokens, int], Tokens]  # that many greedy tokens after each prompt
    version: str
    weights_gib: float | None = None


def _ours(folder: Path) -> Engine:
    from transformers import GenerationConfig

    import ex_kernels
    from ex_kernels.transformers import load

    model: Any = load(folder, device_map="cuda" if torch.cuda.is_available() else "cpu")
    model.generation_config.eos_token_id = None

    def generate(prompts: Tokens, new: int) -> Tokens:
        if all(len(prompt) == len(prompts[0]) for prompt in prompts):
            ids = torch.tensor(prompts, device=model.device)
            return model.generate(ids, max_new_tokens=new, do_sample=False)[:, len(prompts[0]) :].tolist()
        endless = GenerationConfig(do_sample=False, max_new_tokens=new, eos_token_id=-1)
        outputs = model.generate_batch(prompts, endless, progress_bar=False)
        return [output.generated_tokens for output in outputs.values()]

    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    return Engine(generate, ex_kernels.__version__, size / 2**30)


def _vllm(folder: Path) -> Engine:
    os.environ.update(_VLLM_ENVIRONMENT)
    import vllm  # type: ignore[import-not-found]

    is_qwen3_5 = json.loads((folder / "config.json").read_text())["model_type"] == "qwen3_5_moe"
    llm = vllm.LLM(str(folder), **_VLLM_SETTINGS, **(_VLLM_QWEN3_5 if is_qwen3_5 else {}))

    def generate(prompts: Tokens, new: int) -> Tokens:
        greedy = vllm.SamplingParams(max_tokens=new, temperature=0, ignore_eos=True, detokenize=False)
        outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    return Engine(generate, vllm.__version__)


ENGINES = {OURS: _ours, VLLM: _vllm}
