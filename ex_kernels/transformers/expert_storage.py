"""Gives a stock experts module's weights the order and the dtype in which the kernels read them."""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ex_kernels._checks import FLOATS, dtype_name
from ex_kernels.transformers.common import PLAIN_TENSORS, Unsupported, note

_MATRICES = ("gate_up_proj", "down_proj")
_FLOATS = (*FLOATS, torch.float64)


def _in_stock_order(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """safetensors takes only contiguous tensors. The module's own memory must stay, since a CUDA graph may hold it."""
    for key in (prefix + name for name in _MATRICES):
        if type(state.get(key)) is Tensor:  # not with `keep_vars`, which asks for the parameters themselves
            try:
                state[key] = state[key].contiguous()
            except torch.OutOfMemoryError:
                note("ex_kernels puts the state_dict's copy of reordered experts on the CPU, because the GPU is full.")
                state[key] = state[key].cpu().contiguous()


def lay_out_rows(module: Any) -> None:
    """Reorder transposed experts in memory. Shapes and values stay, so checkpoints do too."""
    if not module.is_transposed:
        return
    if _in_stock_order not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_in_stock_order)
    for parameter in (getattr(module, name) for name in _MATRICES):
        stored = getattr(parameter, "_local_tensor", parameter)  # a DTensor's shard
        if stored.stride(1) != 1:
            with torch.inference_mode(stored.is_inference()):
                stored.data = stored.data.mT.contiguous().mT


def largest(tensor: Tensor) -> Tensor:
    """The greatest magnitude, or NaN. Nothing of the tensor's size is made."""
    return torch.maximum(tensor.amax(), -tensor.amin())


def check_convertible(module: nn.Module, dtype: torch.dtype) -> None:
    """Raises `Unsupported` unless `convert` keeps every weight, up to its rounding."""
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.dtype == dtype:
            continue
        mismatch = f"its {name} is in {dtype_name(parameter.dtype)}, the model is in {dtype_name(dtype)}"
        if parameter.is_meta or type(parameter) not in PLAIN_TENSORS:
            raise Unsupported(f"{mismatch}, and an offloaded or sharded weight cannot be converted")
        if not largest(parameter).to(dtype).isfinite():
            raise Unsupported(f"{mismatch}, and a value does not fit in that")


def convert(module: nn.Module, dtype: torch.dtype) -> None:
    for parameter in module.parameters(recurse=False):
        if parameter.dtype != dtype:
            theirs, ours = dtype_name(parameter.dtype), dtype_name(dtype)
            note(f"ex_kernels converts the experts' weights from {theirs} to {ours}, the dtype of the model.")
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.to(dtype)


def input_dtype(model: nn.Module, name: str) -> torch.dtype:
    """What the experts called `name` are given: the dtype of the projections in the innermost model around them."""
    while name and not isinstance(model.get_submodule(name), PreTrainedModel):
        name = name.rpartition(".")[0]
    owner = model.get_submodule(name)
    projections = (module.weight for module in owner.modules() if type(module) is nn.Linear)
    return next(tensor.dtype for tensor in chain(projections, owner.parameters()) if tensor.dtype in _FLOATS)
