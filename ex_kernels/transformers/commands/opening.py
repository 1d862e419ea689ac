"""Loads the model and the tokenizer that a command names, and says what was chosen."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from transformers import AutoTokenizer

import ex_kernels.transformers
from ex_kernels._checks import dtype_name
from ex_kernels.transformers.offload.budget import size_text

_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only")
_LOAD_OPTIONS = ("quantize", "group_size", "expert_memory", "cache_dtype")
_USUAL_CONTEXT = 4096  # for a config that states none


def say(text: str) -> None:
    """Standard output is left to the model's words."""
    print(text, file=sys.stderr, flush=True)


def _given(options: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def open_tokenizer(options: argparse.Namespace) -> Any:
    settings = {"trust_remote_code": False, "clean_up_tokenization_spaces": False}  # the model's spaces are meant
    try:
        return AutoTokenizer.from_pretrained(options.model, **settings, **_given(options, _HUB_OPTIONS))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot open the tokenizer of {options.model}: {error}") from error


def open_model(options: argparse.Namespace) -> Any:
    if options.max_memory and not options.device_map:
        raise ValueError("--max-memory needs --device-map; to limit one GPU, use --expert-memory")
    on_cpu = options.device.type == "cpu" and not options.device_map  # which multiplies 16 bits slowly
    model = ex_kernels.transformers.load(
        options.model,
        dtype=options.dtype or ("float32" if on_cpu else None),
        device_map=options.device_map or options.device,
        max_memory=dict(options.max_memory) if options.max_memory else None,
        **_given(options, _HUB_OPTIONS + _LOAD_OPTIONS),
    )
    devices = ", ".join(sorted({str(parameter.device) for parameter in model.parameters()}))
    choices = [f"{dtype_name(model.dtype)} on {devices}"]
    if (reads := ex_kernels.transformers.expert_reads(model)) is not None:
        choices.append(f"experts in host memory, with a budget of {size_text(reads.budget)}")
    elif model.device.type == "cuda":
        choices.append("no experts in host memory")
    if options.cache_dtype:
        choices.append(f"an {options.cache_dtype} cache")
    say(f"Loaded {options.model}: {'; '.join(choices)}.")
    return model


def context_length(model: Any, asked: int | None = None) -> int:
    """The most tokens of a prompt and its answer together."""
    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if asked and stated and asked > stated:
        raise ValueError(f"--context-length is {asked}, but the model's is {stated}")
    return asked or stated or _USUAL_CONTEXT
