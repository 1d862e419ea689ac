"""The base of the modules that hold packed weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ex_kernels.quant import FORMATS, QuantizedWeight

_PARTS = ("codes", "scales", "zeros", "global_scales")
_UNMARKED_FORMAT = "int4"  # the state of release 0.1 names no format


class Projection(NamedTuple):
    """E matrices. Column k of matrix e multiplies input `order[e, k]`, and `bias` is `[E, N]`."""

    weight: QuantizedWeight
    order: Tensor | None = None
    bias: Tensor | None = None

    def select(self, dim: int, indices: slice) -> Projection:
        """A copy of some matrices (`dim=0`) or rows (1)."""
        order = self.order[indices] if self.order is not None and dim == 0 else self.order
        bias = None if self.bias is None else self.bias[(slice(None),) * dim + (indices,)].clone()
        return Projection(self.weight.select(dim, indices), order, bias)

    def full_order(self) -> Tensor:
        experts, (*_, k) = len(self.weight.codes), self.weight.shape
        return torch.arange(k, device=self.weight.device).expand(experts, k) if self.order is None else self.order

    def dequantize(self) -> Tensor:
        """`[E, N, K]`, with the columns in the order of the inputs."""
        values = self.weight.dequantize()
        return values if self.order is None else values.gather(2, self.order.argsort()[:, None].expand_as(values))


class PackedModule(nn.Module):
    """Each weight's tensors are buffers with a common prefix, so `to` moves them and `state_dict` has them."""

    formats: dict[str, str]  # by prefix
    dtype: torch.dtype

    def __init__(self, weights: dict[str, QuantizedWeight]) -> None:
        nn.Module.__init__(self)  # and not that of nn.Linear, which would make a 16-bit weight
        self.formats = {prefix: weight.format for prefix, weight in weights.items()}
        for prefix, weight in weights.items():
            self.dtype = weight.dtype
            for part in _PARTS:
                self.register_buffer(prefix + part, getattr(weight, part))
            if weight.format != _UNMARKED_FORMAT:  # two formats' tensors can have the same shapes
                self.register_buffer(f"{prefix}format_{weight.format}", weight.codes.new_zeros(len(weight.codes)))

    def operands(self, prefix: str) -> tuple[Any, ...]:
        own = self._buffers  # a module's attribute lookups would cost as much as the launch
        codes, scales, zeros = own[prefix + "codes"], own[prefix + "scales"], own[prefix + "zeros"]
        return self.formats[prefix], codes, scales, zeros, own[prefix + "global_scales"]

    def weight_at(self, prefix: str) -> QuantizedWeight:
        format, codes, scales, zeros, global_scales = self.operands(prefix)
        return QuantizedWeight.from_operands(format, codes, scales, zeros, global_scales, self.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The float formats' scales are float32 in any model, so a change of dtype must see them as integers."""
        weights = {prefix: self.weight_at(prefix) for prefix in self.formats}
        dtype = fn(next(iter(weights.values())).codes.new_empty(0, dtype=self.dtype)).dtype
        floats = [weight.to(dtype) for weight in weights.values() if weight.scale_dtype]  # refuses what will not fit
        fixed = {id(t) for w in floats for t in (w.scales, w.global_scales) if t is not None and t.is_floating_point()}
        super()._apply(lambda t: fn(t.view(torch.int32)).view(torch.float32) if id(t) in fixed else fn(t), recurse)
        self.dtype = dtype
        return self

    def _take_groups(self, prefix: str, scales: Tensor) -> None:
        """One checkpoint may be held in groups of several sizes: release 0.1 had no short last group."""
        ours = self.weight_at(prefix)
        if scales.dim() == 3 and scales.shape[::2] == ours.scales.shape[::2] and scales.shape != ours.scales.shape:
            sizes = [size for size in ours.group_sizes if -(-ours.shape[2] // size) == scales.shape[1]]
            for part in ("scales", "zeros") if sizes else ():
                if (tensor := getattr(ours, part)) is not None:
                    self._buffers[prefix + part] = tensor.new_zeros(scales.shape)

    def _load_from_state_dict(self, state: dict[str, Any], name: str, *rest: Any) -> None:
        *_, errors = rest
        for prefix, ours in self.formats.items():
            if f"{name}{prefix}codes" not in state:
                continue
            theirs = next((known for known in FORMATS if f"{name}{prefix}format_{known}" in state), _UNMARKED_FORMAT)
            if theirs != ours:
                errors.append(f"{name}{prefix}codes has format {theirs}, but the model's has {ours}")
                return
            if (scales := state.get(f"{name}{prefix}scales")) is not None:
                self._take_groups(prefix, scales)
        super()._load_from_state_dict(state, name, *rest)
        for prefix, ours in self.formats.items():
            if FORMATS[ours].scale_dtype is None:  # assign=True takes the state's dtype
                self.dtype = getattr(self, prefix + "scales").dtype
