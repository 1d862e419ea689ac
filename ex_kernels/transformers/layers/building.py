"""Makes packed modules: from a checkpoint's packed matrices, or by rounding a stock module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ex_kernels.quant import FORMATS, QuantizedWeight, quantize
from ex_kernels.quant.layout import K_MULTIPLE
from ex_kernels.transformers.common import Unsupported, logger
from ex_kernels.transformers.experts import read_experts
from ex_kernels.transformers.layers.experts import PackedExperts, QuantizedExperts, SplitExperts
from ex_kernels.transformers.layers.linear import QuantizedLinear
from ex_kernels.transformers.layers.packed import Projection

_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


def gating_of(experts: Any) -> dict[str, Any]:
    return {name: getattr(experts, name) for name in ("activation", "alpha", "limit", "up_offset")}


def can_join(weights: Sequence[QuantizedWeight]) -> bool:
    formats = {weight.format for weight in weights}
    return len(formats) == 1 or formats == {"int4", "int8"}


def join_experts(parts: Sequence[Projection]) -> Projection:
    if len(parts) == 1:
        return parts[0]
    reordered = any(part.order is not None for part in parts)
    order = torch.cat([part.full_order() for part in parts]) if reordered else None
    return Projection(QuantizedWeight.cat([part.weight for part in parts]), order)


def _reorder_rows(part: Projection, rows: Tensor) -> Projection:
    """Row n of matrix e becomes its row `rows[e, n]`."""
    format, codes, scales, zeros, global_scales = part.weight.operands
    experts = torch.arange(len(rows), device=rows.device)[:, None]

    def by_group(tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2)[experts, rows].transpose(1, 2).contiguous()

    if global_scales is not None and global_scales.shape[1] > 1:
        global_scales = global_scales.gather(1, rows // (rows.shape[1] // global_scales.shape[1]))
    zeros = None if zeros is None else by_group(zeros)
    weight = QuantizedWeight.from_operands(
        format, codes[experts, rows], by_group(scales), zeros, global_scales, part.weight.dtype
    )
    return Projection(weight, part.order, None if part.bias is None else part.bias.gather(1, rows))


def build_experts(gate: Projection, up: Projection, down: Projection, **gating: Any) -> PackedExperts:
    if down.order is not None:  # gate and up can give their outputs in that order for nothing
        gate, up = _reorder_rows(gate, down.order), _reorder_rows(up, down.order)
    in_order = gate.order is None and up.order is None
    if not can_join([gate.weight, up.weight]) or not (in_order or torch.equal(gate.full_order(), up.full_order())):
        return SplitExperts(gate, up, down, **gating)
    w13 = QuantizedWeight.cat([gate.weight, up.weight], 1)
    bias = None if gate.bias is None or up.bias is None else torch.cat([gate.bias, up.bias], 1)
    return QuantizedExperts(w13, down.weight, w13_bias=bias, w2_bias=down.bias, w13_order=gate.order, **gating)


def check_rounding(caller: str, format: object, group_size: object) -> None:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"{caller}: quantize has value {format!r}, but needs one of {', '.join(sorted(FORMATS))}")
    sizes = FORMATS[format].group_sizes
    if group_size is not None and (not isinstance(group_size, int) or group_size not in sizes):
        needs = " or ".join(map(str, sizes))
        raise ValueError(f"{caller}: group_size has value {group_size!r}, but needs {needs} in {format}")


def check_expert_sizes(module: nn.Module, multiple: int = K_MULTIPLE) -> None:
    """Raises `Unsupported` unless our ops can stand in for the stock module once it is packed."""
    _, hidden, width = read_experts(module).w2.shape
    if hidden % multiple or width % multiple:
        what = multiple if multiple == K_MULTIPLE else f"the group size, {multiple}"
        raise Unsupported(f"its sizes, {hidden} and {width}, are not both multiples of {what}")


def round_experts(module: nn.Module, format: str, group_size: int | None) -> QuantizedExperts:
    stock = read_experts(module)
    w13, bias = quantize(stock.w13, format, group_size), stock.w13_bias
    if stock.interleaved:  # reordered after rounding, so that no 16-bit copy is made
        gate_first = torch.arange(w13.shape[1], device="cpu").view(-1, 2).T.flatten()
        w13, bias = w13.select(1, gate_first), None if bias is None else bias[:, gate_first]
    if w13.global_scales is not None:  # an entry each for gate and up, as from a checkpoint
        w13.global_scales = w13.global_scales.repeat(1, 2)
    w2 = quantize(stock.w2, format, group_size)
    return QuantizedExperts(w13, w2, w13_bias=bias, w2_bias=stock.w2_bias, **gating_of(stock)).train(module.training)


def round_linear(module: nn.Linear, format: str, group_size: int | None) -> QuantizedLinear:
    return QuantizedLinear(quantize(module.weight, format, group_size), module.bias).train(module.training)


def is_router(model: nn.Module, name: str) -> bool:
    """Whether the module chooses or weighs experts, or is part of one that does. These stay in 16 bits."""
    parent, _, leaf = name.rpartition(".")
    kinds = (type(model.get_submodule(part)).__name__ for part in (parent, name))
    return leaf in _ROUTER_NAMES or any(kind.endswith(("Router", "Gate", "Gating")) for kind in kinds)


def _obstacle(module: nn.Module, weight: Tensor, dtype: torch.dtype) -> str:
    if type(module) is not nn.Linear:
        return f"a {type(module).__name__} has code of its own"
    if weight.dtype != dtype:
        return "the model keeps them in another dtype"
    return "their inputs are no multiple of 32" if weight.shape[1] % K_MULTIPLE else ""


def roundable_linears(model: nn.Module) -> list[str]:
    """The names of the linear layers in the text model's decoder layers, but for the routers. Warns of those left."""
    owner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    stacks = (module for module in owner.get_decoder().modules() if isinstance(module, nn.ModuleList))
    inside = {m for stack in stacks for m in stack.modules() if not isinstance(m, nn.Conv1d | nn.Embedding)}
    dtype, by_obstacle = owner.dtype, defaultdict(list)
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if module in inside and weight is not None and weight.dim() > 1 and not is_router(model, name):
            by_obstacle[_obstacle(module, weight, dtype)].append(name)
    roundable = by_obstacle.pop("", [])
    for obstacle, names in by_obstacle.items():
        logger.warning(
            "ex_kernels does not quantise %d layers, such as %s, because %s.", len(names), names[0], obstacle
        )
    return roundable
