"""The gated delta net of Qwen3.5 and Qwen3-Next."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ex_kernels.linear_attention import MAX_CONV_WIDTH, MAX_HEAD_SIZE
from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.layers.batch import Batch, Recurrence
from ex_kernels.transformers.layers.projections import gated_project

_CAUSAL_CONV1D = torch.ops.ex.causal_conv1d.default
_GATED_DELTA_RULE = torch.ops.ex.gated_delta_rule.default
_SEPARATE = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
_INTERLEAVED = ("in_proj_qkvz", "in_proj_ba")


@functools.cache
def _columns_by_part(key_heads: int, widths: tuple[int, ...], device: torch.device) -> Tensor:
    """Where each key head has parts of these widths, the columns of every head's first part, then its second..."""
    columns = torch.arange(key_heads * sum(widths), device="cpu").view(key_heads, -1)
    return torch.cat([part.flatten() for part in columns.split(list(widths), 1)]).to(device)


def _blank(projected: Tensor, linear: nn.Linear, padding: Tensor) -> Tensor:
    """As if the padding's inputs had been zero, which is how transformers keeps it out of the states."""
    return torch.where(padding[:, None], 0.0 if linear.bias is None else linear.bias, projected)


class DeltaRule:
    """A mixer. After its projections, a decode step of Qwen3.5 is three launches."""

    rotary = None

    def __init__(self, module: Any, index: int) -> None:
        self.module, self.index = module, index
        self.interleaved = hasattr(module, _INTERLEAVED[0])
        sizes, width = (module.head_k_dim, module.head_v_dim), module.conv_kernel_size
        if any(size % 16 or size > MAX_HEAD_SIZE for size in sizes):
            raise Unsupported(f"its delta rule's head sizes {sizes} are not multiples of 16 up to {MAX_HEAD_SIZE}")
        if width > MAX_CONV_WIDTH:
            raise Unsupported(f"its convolution is {width} wide, which is over {MAX_CONV_WIDTH}")
        for activation in (module.activation, getattr(module.norm, "activation", "silu")):
            if activation not in ("silu", "swish"):
                raise Unsupported(f"its delta rule's activation is {activation}, and not silu")
        self.memory = Recurrence(module.conv_dim, width, module.num_v_heads, *sizes)

    @property
    def projections(self) -> tuple[nn.Linear, ...]:
        return tuple(getattr(self.module, name) for name in (_INTERLEAVED if self.interleaved else _SEPARATE))

    def _separate(self, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        """Qwen3-Next's two projections as Qwen3.5's four."""
        key_heads, memory = self.module.num_k_heads, self.memory
        group = memory.heads // key_heads
        widths = (memory.key_size,) * 2 + (group * memory.value_size,) * 2
        qkvz = qkvz.index_select(1, _columns_by_part(key_heads, widths, qkvz.device))
        ba = ba.index_select(1, _columns_by_part(key_heads, (group, group), ba.device))
        return *qkvz.tensor_split([memory.conv_channels], 1), *ba.chunk(2, 1)

    def __call__(self, projected: Sequence[Tensor], batch: Batch) -> Tensor:
        module, memory = self.module, self.memory
        if batch.padding is not None:
            projected = [_blank(*pair, batch.padding) for pair in zip(projected, self.projections, strict=True)]
        qkv, gate, b, a = self._separate(*projected) if self.interleaved else projected
        conv, norm, keys_width = module.conv1d, module.norm, module.key_dim
        mixed = qkv.new_empty(qkv.shape)
        query, key = mixed[:, : 2 * keys_width].unflatten(1, (2, -1, memory.key_size)).unbind(1)
        value = mixed[:, 2 * keys_width :].unflatten(1, (-1, memory.value_size))
        out = value.new_empty(value.shape)
        with batch.past.states(self.index, memory) as states:
            sequences = states.ids, batch.offsets
            _CAUSAL_CONV1D(mixed, qkv, conv.weight[:, 0], conv.bias, states.conv, *sequences)
            _GATED_DELTA_RULE(
                out, query, key, value, a, b, states.recurrent, *sequences, batch.longest, memory.key_size**-0.5,
                a_log=module.A_log, dt_bias=module.dt_bias,
            )  # fmt: skip
        gate = gate.unflatten(1, (-1, memory.value_size))
        return gated_project(module.out_proj, out, gate, norm_weight=norm.weight, eps=norm.variance_epsilon)
