"""Writes a weight in compressed-tensors' layout."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ex_kernels._checks import Call
from ex_kernels.quant import QuantizedWeight
from ex_kernels.quant.convert.fields import join_fields
from ex_kernels.quant.layout import GROUP_SIZES, unpack

_BLOCK = 128


class Compressed(NamedTuple):
    """E matrices of one scheme. Each tensor has E as its first dimension, and is named by what follows `weight`.

    `additions` holds what the layout cannot, and only what it takes to get the same bits back.
    """

    format: str
    arguments: dict[str, Any]
    tensors: dict[str, Tensor]
    additions: dict[str, Tensor]


def _groups(weight: QuantizedWeight, codes: Tensor) -> tuple[dict[str, Any], Tensor, dict[str, Tensor]]:
    """The layout has no short last group, so smaller groups repeat our scales. Returns which of ours each one is."""
    k, ours = codes.shape[2], weight.group_size
    size = max(size for size in GROUP_SIZES if size <= ours and k % size == 0)
    additions = {} if size == ours else {"_group_size": torch.full((len(codes),), ours, dtype=torch.int32)}
    return {"strategy": "group", "group_size": size}, torch.arange(0, k, size, device=codes.device) // ours, additions


def _integers(weight: QuantizedWeight, codes: Tensor, order: Tensor | None) -> Compressed:
    groups, sources, additions = _groups(weight, codes)
    arguments = {"type": "int", "num_bits": weight.bits, "symmetric": weight.zeros is None} | groups
    tensors = {"_scale": weight.scales.index_select(1, sources).mT}
    tensors["_shape"] = torch.tensor(codes.shape[1:]).expand(len(codes), -1)
    if weight.zeros is not None:
        Call("save_pretrained").between("a weight", int(weight.zeros.max()), 0, 2**weight.bits - 1, "the zero point")
        tensors["_zero_point"] = join_fields(weight.zeros.index_select(1, sources), weight.bits, torch.int32).mT
    if order is not None:
        columns = order.argsort()
        codes = codes.gather(2, columns[:, None].expand_as(codes))
        tensors["_g_idx"] = (columns // groups["group_size"]).int()
        arguments["actorder"] = "group"
    tensors["_packed"] = join_fields(codes, weight.bits, torch.int32)
    return Compressed("pack-quantized", arguments, tensors, additions)


def _fp8(weight: QuantizedWeight, codes: Tensor) -> Compressed:
    """Scales that repeat are written by row or by block, which more engines take than groups."""
    scales, (_, rows, k) = weight.scales.mT, codes.shape
    by_row, by_block = scales[..., :1], scales[:, ::_BLOCK]
    groups: dict[str, Any]
    additions: dict[str, Tensor] = {}
    widest = weight.group_size == _BLOCK or scales.shape[2] == 1
    if widest and torch.equal(scales, by_row.expand_as(scales)):
        groups, scales = {"strategy": "channel"}, by_row
    elif widest and rows % _BLOCK == k % _BLOCK == 0 and torch.equal(scales, by_block.repeat_interleave(_BLOCK, 1)):
        groups, scales = {"strategy": "block", "block_structure": [_BLOCK, _BLOCK]}, by_block
    else:
        groups, sources, additions = _groups(weight, codes)
        scales = scales.index_select(2, sources)
    arguments = {"type": "float", "num_bits": 8, "symmetric": True} | groups
    return Compressed("float-quantized", arguments, {"": codes.view(torch.float8_e4m3fn), "_scale": scales}, additions)


def _fp4(weight: QuantizedWeight, codes: Tensor) -> Compressed:
    arguments = {"type": "float", "num_bits": 4, "symmetric": True, "group_size": weight.group_size}
    tensors, additions = {"_packed": join_fields(codes, 4, torch.uint8)}, {}
    if (factors := weight.global_scales) is None:
        arguments |= {"strategy": "group", "scale_dtype": "torch.uint8"}
        tensors["_scale"] = weight.scales.mT
    else:
        arguments |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        tensors["_scale"] = weight.scales.transpose(1, 2).flatten(2).contiguous().view(torch.float8_e4m3fn)
        tensors["_global_scale"] = divisors = factors.reciprocal()
        if not torch.equal(divisors.reciprocal(), factors):
            additions["_global_factor"] = factors
    return Compressed(f"{weight.format}-pack-quantized", arguments, tensors, additions)


def to_compressed_tensors(weight: QuantizedWeight, order: Tensor | None = None) -> Compressed:
    """`order [E, K]` is that of `Converted`."""
    codes = unpack(weight.codes, weight.bits)
    if weight.takes_zeros:
        return _integers(weight, codes, order)
    return _fp8(weight, codes) if weight.bits == 8 else _fp4(weight, codes)
