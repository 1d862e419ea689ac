"""A decoder layer on our ops: norm and projections, mixer, norm and projections, feed-forward block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ex_kernels.transformers.common import Unsupported, child
from ex_kernels.transformers.families import Family
from ex_kernels.transformers.layers.attention import Attention
from ex_kernels.transformers.layers.batch import Batch, Memory, Residual
from ex_kernels.transformers.layers.delta import DeltaRule
from ex_kernels.transformers.layers.feed_forward import feed_forward_of
from ex_kernels.transformers.layers.latent import LatentAttention
from ex_kernels.transformers.layers.norms import RmsNorm, norm_before

# The norms before and after the mixer, and before and after the feed-forward block.
_NORMS = {
    "before": ("input_layernorm", "", "post_attention_layernorm", ""),
    "after": ("", "post_attention_layernorm", "", "post_feedforward_layernorm"),
    "both": ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
}


class Mixer(Protocol):
    """A layer's first block, in which tokens see each other."""

    @property
    def memory(self) -> Memory: ...

    @property
    def rotary(self) -> str | None:
        """Its key in `Batch.angles`."""

    @property
    def projections(self) -> tuple[nn.Module, ...]:
        """The linear layers that read the normed input."""

    def __call__(self, projected: Sequence[Tensor], batch: Batch) -> Tensor:
        """`[T, H]`, after the output projection. It may return just the rows of `batch.last`."""


def _mixer_of(module: Any, index: int, family: Family) -> Mixer:
    if "linear_attn" in module._modules:
        return DeltaRule(module.linear_attn, index)
    if family.attention == "latent":
        return LatentAttention(module.self_attn, index)
    return Attention(module.self_attn, index, family)


class Layer:
    """Runs a transformers decoder layer's weights, and holds no copy of one. It never reads the GPU on the host."""

    def __init__(self, module: Any, index: int, family: Family) -> None:
        if getattr(module, "hidden_size_per_layer_input", 0):
            raise Unsupported("it takes embeddings of its own")
        self.index, self.family, self.mixer = index, family, _mixer_of(module, index, family)
        self.memory = self.mixer.memory
        first: Any = self.mixer.projections[0]
        self.dtype: torch.dtype = first.weight.dtype
        self.device: torch.device = first.weight.device
        self.feed_forward = feed_forward_of(module, family, self.dtype)
        before_mixer, after_mixer, before_feed_forward, after_feed_forward = (
            child(module, name) for name in _NORMS[family.norms]
        )
        self.before_mixer = norm_before(before_mixer, self.mixer.projections)
        self.before_feed_forward = norm_before(before_feed_forward, self.feed_forward.projections)
        self.after_mixer = None if after_mixer is None else RmsNorm(after_mixer)
        self.after_feed_forward = None if after_feed_forward is None else RmsNorm(after_feed_forward)
        self.scale = float(module.residual_multiplier) if family.multipliers else 1.0
        self.buffers = module._buffers

    def __call__(self, residual: Residual, batch: Batch) -> Residual:
        _, total, projected = self.before_mixer(residual)
        update = self.mixer(projected, batch)
        if batch.last is not None:
            update, total = (x if len(x) == len(batch.last) else x.index_select(0, batch.last) for x in (update, total))
        if self.after_mixer is not None:
            update = self.after_mixer.normalize(update)
        normed, total, projected = self.before_feed_forward(Residual(update, total, None, self.scale))
        update, extra = self.feed_forward(normed, total, projected)
        if self.after_feed_forward is not None:
            update, extra = self.after_feed_forward.normalize(update, extra), None
        if (factor := self.buffers.get("layer_scalar")) is not None:  # Gemma 4 scales the whole stream
            update, total = update.mul_(factor), total.mul_(factor)
        return Residual(update, total, extra, self.scale)
