"""The module that stands in for an `nn.Linear` once its weight is packed."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ex_kernels.quant import QuantizedWeight
from ex_kernels.transformers import _compat
from ex_kernels.transformers.common import note
from ex_kernels.transformers.layers.packed import PackedModule, Projection

_LINEAR_QUANTIZED = torch.ops.ex.linear_quantized.default


def _refuse_to_write(*_: object) -> NoReturn:
    raise RuntimeError("QuantizedLinear: a packed weight cannot be changed; change the 16-bit model, then quantise it")


class _WeightView(Tensor):
    """What code gets that reads a packed layer's `weight`. Most want its dtype or device, which cost nothing."""

    layer: QuantizedLinear
    __setitem__: Any = _refuse_to_write
    data: Any = property(lambda self: self, _refuse_to_write)

    def __new__(cls, layer: QuantizedLinear) -> _WeightView:
        shape = layer.out_features, layer.in_features
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=layer.dtype, device=layer.codes.device)
        view.layer = layer
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.layer.packed)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op._schema.is_mutable and isinstance((kwargs or {}).get("out", args[0]), cls):
            _refuse_to_write()
        if op is torch.ops.aten.detach.default:
            return cls(args[0].layer)
        note("ex_kernels unpacks a linear layer's weight each time that other code reads its values, which is slow.")
        args, kwargs = tree_map_only(cls, lambda view: view.layer.dequantize(), (args, kwargs or {}))
        return op(*args, **kwargs)


class QuantizedLinear(PackedModule, nn.Linear):
    """`linear` on a packed weight. It is an `nn.Linear`, so that adapters wrap it.

    Args:
        weight: `[N, K]` or `[1, N, K]`.
        bias: `[N]`.
        order: `[1, K]`, the input that each column multiplies (act-order).
    """

    codes: Tensor
    order: Tensor | None

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None, order: Tensor | None = None) -> None:
        PackedModule.__init__(self, {"": weight})
        self.out_features, self.in_features = weight.shape[-2:]
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
        self.register_buffer("order", order)
        _compat.mark_initialized(self)

    @property
    def packed(self) -> QuantizedWeight:
        """`[N, K]`, with its columns in `order`."""
        return self.weight_at("").as_matrix()

    @property
    def projection(self) -> Projection:
        return Projection(self.weight_at(""), self.order, None if self.bias is None else self.bias[None])

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return _WeightView(self)

    def dequantize(self) -> Tensor:
        """The weight that an `nn.Linear` would have."""
        return self.projection.dequantize()[0]

    def extra_repr(self) -> str:
        return f"{self.packed}, bias={self.bias is not None}"

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype != self.dtype:  # as under autocast
            return QuantizedLinear.forward(self, input.to(self.dtype)).to(input.dtype)
        bias, order = self._parameters["bias"], self._buffers["order"]
        if torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad)):
            return nn.functional.linear(input, self.weight.clone(), bias)  # our op has no backward pass
        return _LINEAR_QUANTIZED(input if order is None else input.index_select(-1, order[0]), *self.operands(""), bias)

    def _holds(self, values: Tensor) -> bool:
        """Up to the rounding of the scales and of the values."""
        ours, eps = self.dequantize(), max(torch.finfo(dtype).eps for dtype in (self.dtype, values.dtype))
        return not ours.is_meta and torch.allclose(ours.float(), values.to(ours.device).float(), 2 * eps, 0)

    def _load_from_state_dict(self, state: dict[str, Any], name: str, *rest: Any) -> None:
        """Also takes a plain `weight`, as in the state of a model from `load_int4`."""
        values = state.get(f"{name}weight")
        if values is not None and values.shape == (self.out_features, self.in_features):
            if not self._holds(values):
                note("ex_kernels unpacks the linear layers for which a state_dict has other values, in 16 bits.")
                weight = nn.Parameter(self.dequantize(), requires_grad=False)
                self._buffers.clear()
                del self.formats, self.dtype
                self.__class__ = nn.Linear  # type: ignore[assignment]
                self.register_parameter("weight", weight)
                return self._load_from_state_dict(state, name, *rest)
            state = {key: tensor for key, tensor in state.items() if key != f"{name}weight"}
            state |= dict(self.named_buffers(name.removesuffix("."), recurse=False))
        return super()._load_from_state_dict(state, name, *rest)
