"""Latent attention's `kv_b_proj` as decode uses it: its keys' rows multiply the query, and its values' the output."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ex_kernels.transformers.layers.linear import QuantizedLinear

_GROUP_GEMM_QUANTIZED = torch.ops.ex.group_gemm_quantized.default


@dataclass
class _Halves:
    """What decode needs of a packed weight. No kernel multiplies by one's transpose, so the keys' rows are unpacked."""

    to_keys: Tensor  # [heads, key_size, rank]
    to_values: list[Tensor | None]  # the packed tensors of [heads, value_size, rank]
    sources: list[Tensor]  # the layer's other buffers, since holding its codes would keep this entry alive
    versions: list[int | None]


# By the codes, and outside the model: a state_dict or a pickle has none, and they go when the codes move or go.
_HALVES = WeakIdKeyDictionary()


def _split(linear: QuantizedLinear, heads: int, key_size: int) -> list[Tensor | None]:
    weight = linear.weight_at("")

    def values_of(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (heads, -1))[:, key_size:]

    def by_group(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else values_of(tensor[0].transpose(0, 1)).transpose(1, 2)

    global_scales = weight.global_scales
    if global_scales is not None and global_scales.numel() == 1:
        global_scales = global_scales.expand(heads, 1)
    elif global_scales is not None:
        global_scales = values_of(global_scales[0].repeat_interleave(linear.out_features // global_scales.numel()))
    to_keys = linear.dequantize().unflatten(0, (heads, -1))[:, :key_size]
    return [to_keys, values_of(weight.codes[0]), by_group(weight.scales), by_group(weight.zeros), global_scales]


def _halves(linear: QuantizedLinear, heads: int, key_size: int, distrust: bool = False) -> _Halves:
    """Inference tensors do not count their writes; with `distrust`, they are taken to have changed."""
    codes = linear.codes
    sources = [tensor for tensor in linear.buffers() if tensor is not codes]
    versions = [None if tensor.is_inference() else tensor._version for tensor in (codes, *sources)]
    held: _Halves | None = _HALVES.get(codes)
    if held is None or held.to_keys.dtype != linear.dtype or list(map(id, held.sources)) != list(map(id, sources)):
        with torch.inference_mode():
            parts = _split(linear, heads, key_size)
            to_keys, *to_values = (t if t is None else t.clone(memory_format=torch.contiguous_format) for t in parts)
        assert to_keys is not None
        held = _HALVES[codes] = _Halves(to_keys, to_values, sources, versions)
    elif held.versions != versions or (distrust and None in versions):
        with torch.inference_mode():  # in place, where captured graphs read them
            for target, part in zip((held.to_keys, *held.to_values), _split(linear, heads, key_size), strict=True):
                if target is not None and part is not None:
                    target.copy_(part)
        held.versions = versions
    return held


def refresh(linear: nn.Linear, heads: int, key_size: int) -> None:
    """Takes in any write to a packed weight. Prefill calls it, as the steps that follow may replay a graph."""
    if isinstance(linear, QuantizedLinear) and linear.codes in _HALVES:
        _halves(linear, heads, key_size, distrust=True)


def absorb_keys(linear: nn.Linear, query: Tensor, out: Tensor) -> None:
    """From `query [B, heads, key_size]` to `out [B, heads, rank]`. A bias moves all of a query's scores alike."""
    _, heads, key_size = query.shape
    if isinstance(linear, QuantizedLinear):
        to_keys = _halves(linear, heads, key_size).to_keys
    else:
        to_keys = linear.weight.unflatten(0, (heads, -1))[:, :key_size]
    torch.bmm(query.transpose(0, 1), to_keys, out=out.transpose(0, 1))


def expand_values(linear: nn.Linear, latents: Tensor, key_size: int) -> Tensor:
    """From `latents [heads, B, rank]` to `[B, heads, value_size]`."""
    heads, count, _ = latents.shape
    if isinstance(linear, QuantizedLinear):
        rows = latents.flatten(0, 1) if linear.order is None else latents.flatten(0, 1).index_select(1, linear.order[0])
        counts = torch.full((heads,), count, dtype=torch.int32, device=rows.device)
        to_values = _halves(linear, heads, key_size).to_values
        values = _GROUP_GEMM_QUANTIZED(rows, linear.formats[""], *to_values, counts)
        values = values.unflatten(0, (heads, count)).transpose(0, 1)
    else:
        weight = linear.weight.unflatten(0, (heads, -1))[:, key_size:]
        values = latents.new_empty(count, heads, weight.shape[1])
        torch.bmm(latents, weight.mT, out=values.transpose(0, 1))
    return values if linear.bias is None else values + linear.bias.unflatten(0, (heads, -1))[:, key_size:]
