"""`load`: opens a checkpoint as it was published, with its packed layers packed throughout."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import ExitStack
from math import prod

import torch
from transformers import GenerationConfig, PreTrainedModel

from ex_kernels._checks import FLOATS
from ex_kernels.transformers.cache_dtype import check_cache_dtype
from ex_kernels.transformers.checkpoint.cache_scales import read_cache_scales
from ex_kernels.transformers.checkpoint.config import BUILDING, empty_model, read_config
from ex_kernels.transformers.checkpoint.devices import ArgumentError, Budget, DeviceMap, choose_dtype
from ex_kernels.transformers.checkpoint.errors import CheckpointError
from ex_kernels.transformers.checkpoint.files import Files
from ex_kernels.transformers.checkpoint.filling import Filling
from ex_kernels.transformers.checkpoint.linears import Rounding
from ex_kernels.transformers.checkpoint.reader import Reader
from ex_kernels.transformers.checkpoint.schemes import read_scheme
from ex_kernels.transformers.checkpoint.tensors import Tensors
from ex_kernels.transformers.layers.building import check_rounding
from ex_kernels.transformers.offload.budget import ExpertMemory, read_expert_memory
from ex_kernels.transformers.offload.model import guard_host_experts
from ex_kernels.transformers.patching import patch


def _stored_dtype(tensors: Tensors) -> torch.dtype | None:
    """That of most of the weights that are not packed, for a config.json that names none, as gpt-oss's."""
    sizes: Counter[torch.dtype] = Counter()
    for dtype, shape in (tensors.header(key) for key in tensors.entries if key.endswith(".weight")):
        sizes[dtype] += prod(shape)
    return next((dtype for dtype, _ in sizes.most_common() if dtype in FLOATS), None)


def _read_generation_config(files: Files) -> GenerationConfig | None:
    if (settings := files.read_json("generation_config.json")) is None:
        return None
    try:
        return GenerationConfig.from_dict(settings)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"generation_config.json of {files.name} has a bad setting: {error}") from error


def _load(
    files: Files,
    dtype: torch.dtype | str | None,
    device_map: DeviceMap,
    max_memory: Budget,
    rounding: Rounding | None = None,
    only_experts: bool = False,
    cache_dtype: str | None = None,
    expert_memory: ExpertMemory | None = None,
) -> PreTrainedModel:
    if (settings := files.read_json("config.json")) is None:
        raise CheckpointError(f"{files.name} has no config.json")
    scheme = read_scheme(files, settings)
    if scheme is None and only_experts:
        raise CheckpointError(f"{files.name} has no quantization_config in config.json; for a 16-bit one, call load")
    config, generation = read_config(files.name, settings, only_experts), _read_generation_config(files)
    configured = config.dtype
    model = empty_model(config, chosen := choose_dtype(dtype, configured, device_map, max_memory))
    with ExitStack() as stack, torch.no_grad():
        tensors = files.open_tensors(stack, scheme is not None and scheme.has_additions)
        if configured is None and not only_experts:
            stored = choose_dtype(dtype, _stored_dtype(tensors), device_map, max_memory)
            model = model if stored == chosen else empty_model(config, stored)
        filling = Filling(model, Reader(files.name, tensors, scheme), rounding, not only_experts)
        if only_experts and not any(layer.is_packed for layer in filling.experts.values()):
            raise CheckpointError(f"{files.name} has no 4-bit experts; call load, which takes such a model too")
        read_cache_scales(model, tensors, filling.keys, are_used=cache_dtype is not None)
        description = "Loading 4-bit weights" if only_experts else "Loading weights"
        placement = filling.fill(device_map, max_memory, description, expert_memory)
    if generation is not None:
        model.generation_config = generation
    placement.dispatch(model.eval().requires_grad_(False))
    with BUILDING:
        patch(model, cache_dtype=cache_dtype)
    guard_host_experts(model)
    return model


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device_map: DeviceMap = None,
    max_memory: Budget = None,
    quantize: str | None = None,
    group_size: int | None = None,
    cache_dtype: str | None = None,
    expert_memory: int | str | None = None,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
) -> PreTrainedModel:
    """Load a checkpoint, quantised or not, as a patched causal language model, for inference.

    Packed experts and linear layers stay packed. Of a multimodal checkpoint, this loads the text model.

    Args:
        name_or_folder: A model on the Hub, or a folder.
        dtype: By default the checkpoint's, or float16 where a GPU's kernels do not take that.
        device_map: A device, a dict from module names to devices, or "auto", "balanced", "balanced_low_0" or
            "sequential". The default is the CPU. A module on the CPU runs there.
        max_memory: With a planned `device_map`, the most for each device, such as `{0: "12GiB", 1: "12GiB"}`.
        quantize: "int4", "int8", "fp8", "mxfp4" or "nvfp4" rounds the decoder layers' 16-bit linear layers and experts
            as they are read.
        group_size: With `quantize`, as for `ex_kernels.quantize`.
        cache_dtype: "fp8" caches keys and values in 8 bits, with the checkpoint's scales if it has them.
        expert_memory: The most that routed experts take on each GPU, in bytes or as "8GiB". The others wait in host
            memory. "auto" is what a GPU has free beside the other weights, a cache and scratch.

    `revision`, `cache_dir`, `token` and `local_files_only` go to the Hub's client.

    Raises:
        CheckpointError: A file, tensor or setting is damaged, missing or unsupported. The message names it.
    """
    check_cache_dtype("load", cache_dtype)
    if quantize is not None:
        check_rounding("load", quantize, group_size)
    elif group_size is not None:
        raise ValueError(f"load: group_size has value {group_size!r}, but needs quantize to name a format")
    files = Files(
        name_or_folder, revision=revision, cache_dir=cache_dir, token=token, local_files_only=local_files_only
    )
    try:
        rounding = None if quantize is None else Rounding(quantize, group_size)
        budget = None if expert_memory is None else read_expert_memory(expert_memory)
        return _load(files, dtype, device_map, max_memory, rounding, cache_dtype=cache_dtype, expert_memory=budget)
    except ArgumentError as error:
        raise ValueError(f"load: {error}") from None


def load_int4(
    name: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device_map: DeviceMap = None,
    max_memory: Budget = None,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
) -> PreTrainedModel:
    """`load` for a checkpoint with packed experts, which unpacks all other layers, such as attention's, to `dtype`."""
    files = Files(name, revision=revision, cache_dir=cache_dir, token=token, local_files_only=local_files_only)
    try:
        return _load(files, dtype, device_map, max_memory, only_experts=True)
    except ArgumentError as error:
        raise ValueError(f"load_int4: {error}") from None
