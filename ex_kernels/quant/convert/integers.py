"""Reads the integer layouts: AWQ, GPTQ and compressed-tensors. A `group_size` of -1 means whole rows."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, INDICES, Call
from ex_kernels.quant import Int4Weight, Int8Weight
from ex_kernels.quant.checks import check_finite
from ex_kernels.quant.convert.fields import Converted, check_codes, check_k, split_fields, stack_sizes, stacked
from ex_kernels.quant.layout import GROUP_SIZES, K_MULTIPLE, codes_per_word, count_groups, pack

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


class Integers(NamedTuple):
    """Unsigned codes `[E, N, K]`, one to a byte, with the checkpoint's own groups `[E, G, N]`."""

    codes: Tensor
    bits: int
    scales: Tensor
    zeros: Tensor | None
    group_size: int


def _count_groups(call: Call, k: int, group_size: int) -> int:
    if not isinstance(group_size, int) or (group_size != -1 and (group_size <= 0 or group_size % K_MULTIPLE)):
        call.refuse("group_size", f"value {group_size!r}", "a multiple of 32, or -1")
    check_k(call, k)
    return 1 if group_size == -1 else count_groups(k, group_size)


def _check_scales(call: Call, scales: Tensor, *sizes: int) -> Tensor:
    call.dtype("scales", scales, *FLOATS)
    call.shape("scales", scales, *sizes)
    return stacked(scales.detach())


def _awq_columns(words: Tensor) -> Tensor:
    """int32 `[E, A, B]` as uint8 `[E, 8B, A]`. AWQ fills a word with columns 0, 2, 4, 6, 1, 3, 5, 7."""
    turned = stacked(words).mT.contiguous()  # whole words are much quicker to transpose than their nibbles
    return torch.stack([(turned >> shift).to(torch.uint8) & 15 for shift in _AWQ_SHIFTS], 2).flatten(1, 2)


def read_awq(call: Call, codes: Tensor, scales: Tensor, zeros: Tensor, group_size: int) -> Integers:
    """AWQ's GEMM version: `codes [K, N/8]`, `scales [G, N]` and `zeros [G, N/8]`."""
    stack = stack_sizes(codes)
    k, words = check_codes(call, "codes", codes, torch.int32, *stack, "K", "N/8")
    groups = _count_groups(call, k, group_size)
    scales = _check_scales(call, scales, *stack, groups, words * codes_per_word(4))
    check_codes(call, "zeros", zeros, torch.int32, *stack, groups, words)
    return Integers(_awq_columns(codes), 4, scales, _awq_columns(zeros).mT, group_size)


def read_gptq(
    call: Call, codes: Tensor, scales: Tensor, zeros: Tensor, group_size: int, bits: int, zeros_less_one: bool
) -> Integers:
    """GPTQ, with w codes to a word: `codes [K/w, N]`, `scales [G, N]` and `zeros [G, N/w]`."""
    stack, per_word = stack_sizes(codes), codes_per_word(bits)
    words, rows = check_codes(call, "codes", codes, torch.int32, *stack, f"K/{per_word}", "N")
    groups = _count_groups(call, words * per_word, group_size)
    scales = _check_scales(call, scales, *stack, groups, rows)
    check_codes(call, "zeros", zeros, torch.int32, *stack, groups, count_groups(rows, per_word))
    if zeros_less_one:
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour. The carry repays it.
        zeros = (zeros.long() + _ONE_IN_EACH_FIELD[bits]).int()
    zeros = split_fields(stacked(zeros), bits)[..., :rows]
    return Integers(split_fields(stacked(codes).mT, bits), bits, scales, zeros, group_size)


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    return signed.view(torch.uint8) + 2 ** (bits - 1)  # wraps around


def read_compressed(
    call: Call, codes: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int, bits: int
) -> Integers:
    """compressed-tensors: `codes` int32 `[N, K/w]`, and `scales [N, G]`. `zeros` is int32 `[N/w, G]` or int8 `[N, G]`.

    With 8 bits, `codes` may also be int8 `[N, K]`.
    """
    stack, per_word = stack_sizes(codes), codes_per_word(bits)
    if bits == 8 and codes.dtype == torch.int8:
        rows, _ = check_codes(call, "codes", codes, torch.int8, *stack, "N", "K")
        fields = _unsigned(stacked(codes), bits)
    else:
        rows, _ = check_codes(call, "codes", codes, torch.int32, *stack, "N", f"K/{per_word}")
        fields = split_fields(stacked(codes), bits)
    groups = _count_groups(call, fields.shape[2], group_size)
    scales = _check_scales(call, scales, *stack, rows, groups).mT
    if zeros is not None and zeros.dtype == torch.int8:
        call.shape("zeros", zeros, *stack, rows, groups)
        for extreme in () if zeros.is_meta else zeros.aminmax():
            call.between("zeros", int(extreme), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        zeros = _unsigned(stacked(zeros), bits).mT
    elif zeros is not None:
        check_codes(call, "zeros", zeros, torch.int32, *stack, count_groups(rows, per_word), groups)
        zeros = split_fields(stacked(zeros).mT, bits)[..., :rows]
    return Integers(fields, bits, scales, zeros, group_size)


def _sort_columns(call: Call, layer: Integers, group_index: Tensor, reorder: bool) -> tuple[Tensor, Tensor | None]:
    """Each column's group once they are sorted, and their order unless it is the inputs' own."""
    index = group_index.long().view(len(layer.codes), -1)
    least, greatest, scattered = torch.stack([*index.aminmax(), _breaks_groups(index, K_MULTIPLE)]).tolist()
    for extreme in (least, greatest):
        call.between("group_index", extreme, 0, layer.scales.shape[1] - 1)
    if not scattered:
        return index, None
    if not reorder:
        call.refuse("group_index", "reordered groups (desc_act, or act-order)", "groups of neighbouring inputs")
    index, order = index.sort(stable=True)
    return index, order


def _breaks_groups(index: Tensor, size: int) -> Tensor:
    return (index != index[:, ::size].repeat_interleave(size, 1)[:, : index.shape[1]]).any()


def assemble(
    call: Call, layer: Integers, group_index: Tensor | None = None, *, reorder: bool = True, short_group: bool = True
) -> Converted:
    """The weight in our layout. Wider groups than ours repeat their scale.

    Args:
        group_index: `[K]` or `[E, K]`, each input's group.
        reorder: Sort the columns where a group's are not neighbours (act-order), and do not refuse them.
        short_group: Whether the last of our groups may be short, or must shrink with the others to divide K.
    """
    codes, zeros, order = layer.codes, layer.zeros, None
    experts, rows, k = codes.shape
    sizes = [size for size in reversed(GROUP_SIZES) if short_group or k % size == 0]
    if group_index is not None:
        call.dtype("group_index", group_index, *INDICES)
        call.shape("group_index", group_index, *((experts,) if group_index.dim() == 2 else ()), k)
    if group_index is None or codes.is_meta:
        theirs = k if layer.group_size == -1 else layer.group_size
        size = next(size for size in sizes if theirs >= k or theirs % size == 0)
        sources = torch.arange(0, k, size, device=codes.device).expand(experts, -1) // theirs
    else:
        index, order = _sort_columns(call, layer, group_index, reorder)
        size = next((size for size in sizes if not _breaks_groups(index, size)), 0)
        if not size:
            call.refuse("group_index", "groups of uneven sizes", "a multiple of 32 inputs in each")
        sources = index[:, ::size]
    if order is not None:
        codes = codes.gather(2, order[:, None].expand(-1, rows, -1))
    kind, sources = Int4Weight if layer.bits == 4 else Int8Weight, sources[..., None].expand(-1, -1, rows)
    if not codes.is_meta:
        check_finite(call, "scales", layer.scales)
        if zeros is not None and (zeros == kind.middle_code).all():
            zeros = None
    zeros = None if zeros is None else zeros.gather(1, sources)
    return Converted(kind(pack(codes, layer.bits), layer.scales.gather(1, sources), zeros), order)
