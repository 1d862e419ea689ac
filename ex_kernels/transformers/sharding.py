"""Spreads experts over the ranks of a process group, for models that transformers' own parallel plans do not serve.

Every rank runs the rest of the model in full, computes its share of each expert layer, and sums with `all_reduce`.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ex_kernels._checks import refuse_grad
from ex_kernels.quant.layout import K_MULTIPLE
from ex_kernels.transformers import _compat
from ex_kernels.transformers.common import NAME, Unsupported
from ex_kernels.transformers.expert_storage import lay_out_rows
from ex_kernels.transformers.experts import is_experts, is_sharded, read_experts
from ex_kernels.transformers.layers.building import build_experts, gating_of
from ex_kernels.transformers.layers.experts import PackedExperts
from ex_kernels.transformers.patching import Model

_ALIGNMENT = 8  # a share of the width is whole 16-byte chunks, which the kernels read without a copy


class _Width(NamedTuple):
    """The intermediate size, the step in which it can be cut, and the axis along which each tensor holds it."""

    size: int
    step: int
    gate_and_up: dict[str, int]
    down: dict[str, int]
    down_bias: str
    interleaved: bool = False


def _width_of(module: Any) -> _Width:
    weights = read_experts(module)
    rows, columns = (2, 1) if module.is_transposed else (1, 2)
    size, gate_and_up = weights.w2.shape[2], {"gate_up_proj": rows, "gate_up_proj_bias": 1}
    step = 1 if size % _ALIGNMENT else _ALIGNMENT
    return _Width(size, step, gate_and_up, {"down_proj": columns}, "down_proj_bias", weights.interleaved)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def _store(module: nn.Module, name: str, values: Tensor) -> None:
    is_parameter = isinstance(getattr(module, name), nn.Parameter)
    setattr(module, name, nn.Parameter(values, requires_grad=False) if is_parameter else values)


def _share(count: int, rank: int, ranks: int) -> tuple[int, int]:
    return count * rank // ranks, count * (rank + 1) // ranks


def _share_of_experts(module: Any, rank: int, ranks: int) -> dict[str, Tensor]:
    first, end = _share(module.num_experts, rank, ranks)
    return {name: tensor[first:end].clone() for name, tensor in _tensors(module).items()}


def _count_steps(module: Any) -> int:
    """The equal parts in which the intermediate size can be cut. Packed experts keep their groups whole if they can."""
    if not isinstance(module, PackedExperts):
        width = _width_of(module)
        return width.size // width.step
    size, group_size = module.w2.shape[2], max(module.w2.group_size, K_MULTIPLE)
    return size // (K_MULTIPLE if size % group_size else group_size)


def _share_of_packed_width(module: PackedExperts, rank: int, ranks: int) -> dict[str, Tensor]:
    steps = _count_steps(module)
    kept = slice(*(end * module.w2.shape[2] // steps for end in _share(steps, rank, ranks)))
    gate, up, down = module.projections()
    bias = down.bias if rank == 0 or down.bias is None else torch.zeros_like(down.bias)  # the sum must hold it once
    down = down._replace(weight=down.weight.select(2, kept), bias=bias)
    return _tensors(build_experts(gate.select(1, kept), up.select(1, kept), down, **gating_of(module)))


def _share_of_width(module: Any, rank: int, ranks: int) -> dict[str, Tensor]:
    if isinstance(module, PackedExperts):
        return _share_of_packed_width(module, rank, ranks)
    width, shares = _width_of(module), {}
    steps = width.size // width.step
    first, end = _share(steps, rank, ranks)
    for name, tensor in _tensors(module).items():
        if name == width.down_bias:
            shares[name] = tensor if rank == 0 else torch.zeros_like(tensor)  # the sum must hold it once
        else:
            axis = (width.gate_and_up | width.down)[name]
            halves = 2 if name in width.gate_and_up and not width.interleaved else 1
            kept = tensor.unflatten(axis, (halves, steps, -1)).narrow(axis + 1, first, end - first)
            shares[name] = kept.clone(memory_format=torch.contiguous_format).flatten(axis, axis + 2)
    return shares


def _renumber(module: Any, rank: int, ranks: int) -> None:
    first, end = _share(module.num_experts, rank, ranks)
    device = next(iter(_tensors(module).values())).device
    local_ids = torch.full((module.num_experts,), end - first, device=device)  # out of range means "not here"
    local_ids[first:end] = torch.arange(end - first, device=device)
    module.register_buffer("_ex_local_ids", local_ids, persistent=False)
    module.num_experts = end - first
    module.register_forward_pre_hook(_to_local_ids)


def _check(name: str, module: Any, by: str, ranks: int) -> None:
    def refuse(reason: object) -> NoReturn:
        raise ValueError(f"shard_experts: cannot shard {name}, because {reason}")

    if is_sharded(module):
        refuse("it is sharded already")
    if any(tensor.is_meta for tensor in _tensors(module).values()):
        refuse("its weights are not in memory")
    if not isinstance(module, PackedExperts) and _compat.experts_implementation(module.config) != NAME:
        refuse("it is not patched")
    try:
        steps = _count_steps(module)
    except Unsupported as reason:
        refuse(reason)
    parts = module.num_experts if by == "expert" else steps
    if parts < ranks:
        refuse(f"by {by} it has {parts} parts for {ranks} ranks")


def _to_local_ids(module: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    hidden, ids, weights = arguments
    return hidden, module._ex_local_ids[ids], weights


def _sum_over_ranks(module: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    refuse_grad("shard_experts", hidden=arguments[0], topk_weights=arguments[2])
    dist.all_reduce(output, group=module._ex_group)
    return output


def _refuse_to_save(*_: object) -> NoReturn:
    raise RuntimeError("shard_experts: this rank holds only a share of the experts, so the model cannot be saved")


def _shard(module: Any, by: str, rank: int, ranks: int, group: dist.ProcessGroup | None) -> None:
    """The copies come first, so that a layer is still whole if they fail."""
    with torch.no_grad():
        shares = (_share_of_experts if by == "expert" else _share_of_width)(module, rank, ranks)
    module.register_state_dict_pre_hook(_refuse_to_save)
    if by == "expert":
        _renumber(module, rank, ranks)
    for name, values in shares.items():
        _store(module, name, values)
    vars(module)["_ex_group"] = group
    module.register_forward_hook(_sum_over_ranks)
    if is_experts(module):
        lay_out_rows(module)


def shard_experts(
    model: Model, by: Literal["expert", "width"] = "expert", group: dist.ProcessGroup | None = None
) -> Model:
    """Keep only this rank's share of a patched model's experts, packed ones too, and return the model.

    Call it on every rank, before moving the model to its GPU. All ranks must then run the same inputs.

    Args:
        model: The result of `patch`.
        by: "expert" gives each rank whole experts; "width" gives it a slice of every expert's intermediate size.
        group: The ranks to spread over; by default all.
    """
    if by not in ("expert", "width"):
        raise ValueError(f'shard_experts: by has value {by!r}, but needs "expert" or "width"')
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("shard_experts: this process is not in the group")
    layers = {name: m for name, m in model.named_modules() if is_experts(m) or isinstance(m, PackedExperts)}
    if not layers:
        raise ValueError(f"shard_experts: this {type(model).__name__} has no experts")
    for name, module in layers.items():
        _check(name, module, by, ranks)
    for module in layers.values():
        _shard(module, by, rank, ranks, group)
    return model
