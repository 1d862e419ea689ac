"""The norm before a block: it adds up the residual stream, and runs the block's first linear layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ex_kernels.fused import MAX_PROJECTIONS
from ex_kernels.transformers.layers.batch import Residual
from ex_kernels.transformers.layers.projections import format_of, is_reordered, operands, project
from ex_kernels.transformers.norms import read_norm

_RESIDUAL_NORM = torch.ops.ex.residual_norm.default
_NORM_LINEAR = torch.ops.ex.fused_norm_linear.default


def add_up(residual: Residual) -> Tensor:
    """The stream as one float32 tensor."""
    update, total, extra, scale = residual
    total = update.float() * scale if total is None else torch.add(total, update, alpha=scale)
    return total if extra is None else total.add_(extra, alpha=scale)


def layer_norm(module: Any, total: Tensor) -> Tensor:
    return nn.functional.layer_norm(total, total.shape[-1:], module.weight.float(), module.bias.float(), module.eps)


class RmsNorm:
    """One launch serves the linear layers that have the first one's format. Any other takes one of its own."""

    def __init__(self, module: Any, linears: Sequence[nn.Module] = ()) -> None:
        plan = read_norm(module)
        self.tensors = module._parameters
        self.eps, self.offset = getattr(module, plan.eps_name), float(plan.adds_one)
        in_order = [linear for linear in linears if not is_reordered(linear)]
        self.format = format_of(in_order[0]) if in_order else None
        self.fused = [linear for linear in in_order if format_of(linear) == self.format][:MAX_PROJECTIONS]
        self.others = [(place, linear) for place, linear in enumerate(linears) if linear not in self.fused]

    @property
    def weight(self) -> Tensor:
        return self.tensors["weight"]

    def __call__(self, residual: Residual) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The normed stream in the model's dtype, the stream in float32, and each linear layer's output."""
        update, before, extra, scale = residual
        if self.fused:
            flat = [tensor for linear in self.fused for tensor in operands(linear)]
            normed, total, *outputs = _NORM_LINEAR(
                update, before, self.weight, self.eps, self.format, *flat,
                extra=extra, scale=scale, weight_offset=self.offset, weights_ready=True,
            )  # fmt: skip
            del outputs[len(self.fused) :]
        else:
            normed, total = _RESIDUAL_NORM(
                update, before, self.weight, self.eps, extra=extra, scale=scale, weight_offset=self.offset
            )
            outputs = []
        for place, linear in self.others:
            outputs.insert(place, project(linear, normed))
        return normed, total, outputs

    def normalize(self, x: Tensor, extra: Tensor | None = None) -> Tensor:
        """The norm alone, of a block's output."""
        return _RESIDUAL_NORM(x, None, self.weight, self.eps, extra=extra, weight_offset=self.offset)[0]


class TorchNorm:
    """A layer norm, or without a module none at all."""

    def __init__(self, module: nn.LayerNorm | None, linears: Sequence[nn.Module] = ()) -> None:
        self.module, self.linears = module, linears

    def __call__(self, residual: Residual) -> tuple[Tensor, Tensor, list[Tensor]]:
        total = add_up(residual)
        normed = (total if self.module is None else layer_norm(self.module, total)).to(residual.update.dtype)
        return normed, total, [project(linear, normed) for linear in self.linears]


def norm_before(module: nn.Module | None, linears: Sequence[nn.Module] = ()) -> RmsNorm | TorchNorm:
    if module is None or isinstance(module, nn.LayerNorm):
        return TorchNorm(module, linears)
    return RmsNorm(module, linears)
