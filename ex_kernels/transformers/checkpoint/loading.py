"""`load_int4`: opens an AWQ, GPTQ or compressed-tensors MoE checkpoint, with its experts in 4 bits throughout."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from ex_kernels.transformers import _compat
from ex_kernels.transformers.checkpoint.devices import Budget, DeviceMap, Placement, choose_dtype
from ex_kernels.transformers.checkpoint.experts import ExpertLayer
from ex_kernels.transformers.checkpoint.files import CheckpointError, Files
from ex_kernels.transformers.checkpoint.names import match_names
from ex_kernels.transformers.checkpoint.reader import Reader
from ex_kernels.transformers.checkpoint.schemes import read_scheme
from ex_kernels.transformers.common import logger
from ex_kernels.transformers.experts import is_experts
from ex_kernels.transformers.patching import patch


def _read_config(files: Files) -> Any:
    kind = (files.read_json("config.json") or {}).get("model_type")
    if kind not in _compat.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        needs = "a causal language model of transformers' own; a checkpoint's code is never run"
        raise CheckpointError(f"config.json of {files.name} has model_type = {kind!r}, but needs {needs}")
    config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    for part in (config, config.get_text_config()):
        part.name_or_path = files.name
        for key in ("quantization_config", "compression_config"):  # they describe the files, not our model
            vars(part).pop(key, None)
    return config


def _put(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, tensor)


def _empty_model(config: Any, dtype: torch.dtype) -> PreTrainedModel:
    """On the meta device, but for the buffers that no checkpoint holds, such as rotary frequencies."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    for name, buffer in list(model.named_non_persistent_buffers()):
        _put(model, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    for pattern, wide in _compat.dtype_plan(model, dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(wide)
    return model


def _claim(model: PreTrainedModel, reader: Reader) -> tuple[dict[str, ExpertLayer], dict[str, str]]:
    """The layers whose experts the checkpoint has one by one, and the key of each of the model's other tensors."""
    names = match_names(model, reader.weight_keys())
    modules = {name: module for name, module in model.named_modules() if is_experts(module)}
    layers = {
        name: ExpertLayer(reader, names.experts[name], module)
        for name, module in modules.items()
        if name in names.experts
    }
    if not any(layer.is_packed for layer in layers.values()):
        why = f"a {type(model).__name__} has no experts that our ops can run"
        if modules:
            why = f"it has no tensor named like {next(iter(modules))}.0.down_proj.{reader.scheme.required[0]}"
        raise CheckpointError(f"{reader.name} has no 4-bit experts: {why}")
    partners = model.all_tied_weights_keys | {source: target for target, source in model.all_tied_weights_keys.items()}
    keys = {}
    for name, tensor in model.state_dict().items():
        if name.rpartition(".")[0] not in layers:
            keys[name] = names.tensors.get(name) or names.tensors.get(partners.get(name, ""), name)
            reader.claim(keys[name], tensor.shape)
    whole = [layer.keys.prefix for layer in layers.values()]
    reader.check_leftovers(whole, _compat.ignored_checkpoint_keys(model))
    if plain := [name for name in modules if name not in layers or not layers[name].is_packed]:
        logger.warning("ex_kernels keeps %s in 16 bits, as the checkpoint does.", ", ".join(plain))
    return layers, keys


def _fill(model: PreTrainedModel, reader: Reader, device_map: DeviceMap, max_memory: Budget) -> Placement:
    layers, keys = _claim(model, reader)
    for name, layer in layers.items():
        model.set_submodule(name, layer.placeholder())
    placement, blanks = Placement(model, device_map, max_memory), model.state_dict(keep_vars=True)
    sizes = {name: blanks[name].nbytes for name in keys}
    sizes |= {name: sum(t.nbytes for t in model.get_submodule(name).state_dict().values()) for name in layers}
    loaded: dict[tuple[str, torch.device], Tensor] = {}  # tied weights share one
    with _compat.tqdm(total=sum(sizes.values()), desc="Loading 4-bit weights", unit="B", unit_scale=True) as progress:
        for name, size in sizes.items():
            device = placement.device_of(name)
            if name in layers:
                model.set_submodule(name, layers[name].load(device))
            else:
                if (keys[name], device) not in loaded:
                    tensor = reader.read(keys[name], blanks[name].dtype, device)
                    is_parameter = isinstance(blanks[name], nn.Parameter)
                    loaded[keys[name], device] = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
                _put(model, name, loaded[keys[name], device])
            progress.update(size)
    for name, buffer in list(model.named_non_persistent_buffers()):
        _put(model, name, buffer.to(placement.device_of(name, model.device)))
    return placement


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
    """Load a 4-bit AWQ, GPTQ or compressed-tensors checkpoint as a patched causal language model, for inference.

    The routed experts stay in 4 bits, bit for bit. Other packed layers, such as attention's, are unpacked to `dtype`.

    Args:
        name: A folder, or a model on the Hub.
        dtype: By default the checkpoint's, or float16 where a GPU's kernels do not take that.
        device_map: A device, a dict from module names to devices, or "auto", "balanced", "balanced_low_0" or
            "sequential". The default is the CPU. A module on the CPU runs there.
        max_memory: With a planned `device_map`, the most for each device, such as `{0: "12GiB", 1: "12GiB"}`.

    `revision`, `cache_dir`, `token` and `local_files_only` go to the Hub's client.

    Raises:
        CheckpointError: A file, tensor or setting is damaged, missing or unsupported. The message names it.
    """
    files = Files(name, revision=revision, cache_dir=cache_dir, token=token, local_files_only=local_files_only)
    scheme, config = read_scheme(files), _read_config(files)
    generation = files.read_json("generation_config.json")
    chosen = choose_dtype(dtype, config.get_text_config().dtype or config.dtype, device_map, max_memory)
    with ExitStack() as stack, torch.no_grad():
        model = _empty_model(config, chosen)
        placement = _fill(model, Reader(files.name, files.open_tensors(stack), scheme), device_map, max_memory)
    if generation is not None:
        model.generation_config = GenerationConfig.from_dict(generation)
    placement.dispatch(model.eval().requires_grad_(False))
    return patch(model)
