"""Tells the layout of one packed matrix from the names, dtypes and shapes of its tensors, and converts it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, Call
from ex_kernels.quant import QuantizedWeight
from ex_kernels.quant.convert import floats, integers
from ex_kernels.quant.convert.fields import Converted, stack_sizes
from ex_kernels.quant.layout import GROUP_SIZES, K_MULTIPLE, codes_per_word, count_groups
from ex_kernels.transformers.checkpoint.errors import CheckpointError
from ex_kernels.transformers.checkpoint.schemes import Scheme, Settings, check_settings
from ex_kernels.transformers.checkpoint.tensors import Header
from ex_kernels.transformers.common import note

# A tensor's role, by what takes the place of `weight` in its key, or by what follows that.
_SIBLINGS = {"qweight": "codes", "scales": "scales", "qzeros": "zeros", "g_idx": "group_index"}
_SUFFIXES = {
    "_packed": "codes", "_blocks": "codes", "_scale": "scales", "_scales": "scales", "_scale_inv": "scales",
    "_zero_point": "zeros", "_g_idx": "group_index", "_global_scale": "global_divisors", "_scale_2": "global_scales",
    "_shape": "shape", "_group_size": "group_size", "_global_factor": "global_scales",
}  # fmt: skip
_SUFFIXED = re.compile(rf"(.*\.weight|.*\.experts\.(?:gate_up|down)_proj)(?:_weight)?({'|'.join(_SUFFIXES)})")
_ROLES = {
    "awq": ("zeros",), "gptq": ("zeros", "group_index"), "compressed": ("zeros", "group_index", "group_size"),
    "fp8": ("group_size",), "mxfp4": (), "nvfp4": ("global_divisors", "global_scales"),
}  # fmt: skip
Parts = dict[str, str]  # a weight's keys, by role


def group_by_weight(keys: Iterable[str]) -> dict[str, Parts]:
    """By the key that each weight would have in 16 bits. A tensor of that very name has the role "values"."""
    weights: dict[str, Parts] = {}
    for key in keys:
        layer, _, leaf = key.rpartition(".")
        if leaf in _SIBLINGS:
            weight, role = f"{layer}.weight", _SIBLINGS[leaf]
        elif match := _SUFFIXED.fullmatch(key):
            weight, role = match[1], _SUFFIXES[match[2]]
        else:
            weight, role = key, "values"
        if (other := weights.setdefault(weight, {}).setdefault(role, key)) != key:
            raise CheckpointError(f"{other} and {key} both stand for the {role} of {weight}")
    return weights


def expected_key(weight: str, parts: Parts, role: str) -> str:
    """What a tensor that is missing would be called."""
    if any(key.rpartition(".")[2] in _SIBLINGS for key in parts.values()):
        return weight.removesuffix("weight") + next(leaf for leaf, its in _SIBLINGS.items() if its == role)
    if any(key.endswith(("_blocks", "_scales")) for key in parts.values()):
        return weight + {"codes": "_blocks", "scales": "_scales"}[role]
    if parts.get("codes") == weight and role == "global_divisors":
        return f"{weight}_scale_2"
    return weight + next(suffix for suffix, its in _SUFFIXES.items() if its == role)


class CheckpointCall(Call):
    """Turns a converter's refusal into a `CheckpointError` that names the tensor."""

    def __init__(self, parts: Parts) -> None:
        self.parts = {"global_scales": parts.get("global_divisors", "")} | parts

    def refuse(self, name: str, got: str, needs: str) -> NoReturn:
        raise CheckpointError(f"{self.parts.get(name, self.parts['scales'])} has {got}, but needs {needs}")


class Layout(NamedTuple):
    """Matrices with equal layouts are converted together."""

    kind: str  # a key of _ROLES
    headers: tuple[tuple[str, Header], ...]  # by role, for one matrix
    needs: tuple[str, ...] = ()
    bits: int = 4
    block: tuple[int, int] = (1, -1)  # the rows and the inputs that share a scale
    zeros_less_one: bool = False
    symmetric: bool | None = None
    transposed: bool = False

    def _gptq(self, call: Call, tensors: Mapping[str, Tensor]) -> integers.Integers:
        codes, scales, zeros = tensors["codes"], tensors["scales"], tensors["zeros"]
        layer = integers.read_gptq(call, codes, scales, zeros, self.block[1], self.bits, self.zeros_less_one)
        if self.symmetric is False or layer.zeros is None or layer.zeros.is_meta:
            return layer
        # Writers disagree on whether a zero point is stored less one, and many do not say which they chose.
        least, greatest = torch.stack(layer.zeros.aminmax()).tolist()
        if self.symmetric and least != greatest:
            note("ex_kernels ignores qzeros that vary, because the checkpoint's settings say sym: true.")
        is_middle = least == greatest and abs(least - 2 ** (self.bits - 1)) <= 1
        return layer._replace(zeros=None) if self.symmetric or is_middle else layer

    def _integers(self, call: Call, tensors: Mapping[str, Tensor]) -> integers.Integers:
        codes, scales, zeros, size = tensors["codes"], tensors["scales"], tensors.get("zeros"), self.block[1]
        if self.kind == "gptq":
            return self._gptq(call, tensors)
        if self.kind == "awq":
            return integers.read_awq(call, codes, scales, tensors["zeros"], size)
        if self.block[0] > 1:  # one scale for the whole matrix
            scales = scales.expand(*codes.shape[:-1], 1)
            zeros = zeros if zeros is None else _as_grid(zeros, codes).expand_as(scales)
        return integers.read_compressed(call, codes, scales, zeros, size, self.bits)

    def _nvfp4(self, call: Call, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
        codes, role = tensors["codes"], "global_scales" if "global_scales" in tensors else "global_divisors"
        call.dtype(role, tensors[role], *FLOATS)
        factors = tensors[role].float().reshape(math.prod(stack_sizes(codes)), -1)
        factors = factors if role == "global_scales" else factors.reciprocal()
        return floats.read_nvfp4(call, codes, tensors["scales"], factors)

    def convert(self, call: Call, tensors: Mapping[str, Tensor]) -> Converted:
        """The tensors of one matrix, or of several stacked. The weight is in float32."""
        tensors, order = dict(tensors), None
        if len(dict(self.headers)["codes"].shape) == 3:  # gpt-oss's blocks of 16 bytes
            tensors["codes"] = tensors["codes"].flatten(-2)
        if self.kind in ("fp8", "compressed"):
            tensors["scales"] = _as_grid(tensors["scales"], tensors["codes"])
        if self.transposed:
            tensors |= {role: tensors[role].mT for role in ("codes", "scales")}
        if self.kind == "fp8":
            weight = floats.read_fp8(call, tensors["codes"], tensors["scales"], self.block)
        elif self.kind == "mxfp4":
            weight = floats.read_mxfp4(call, tensors["codes"], tensors["scales"])
        elif self.kind == "nvfp4":
            weight = self._nvfp4(call, tensors)
        else:
            weight, order = integers.assemble(call, self._integers(call, tensors), tensors.get("group_index"))
        if "group_size" in tensors and not weight.codes.is_meta:
            weight = _in_wider_groups(call, weight, int(tensors["group_size"].max()))
        return Converted(weight.to(torch.float32), order)


def _in_wider_groups(call: Call, weight: QuantizedWeight, size: int) -> QuantizedWeight:
    """Undoes the repeating of scales by which `save_pretrained` avoids a short last group."""
    if size not in GROUP_SIZES or size < weight.group_size:
        call.refuse("group_size", f"value {size}", f"64 or 128, and at least {weight.group_size}")
    step = size // weight.group_size
    scales, zeros = weight.scales[:, ::step].contiguous(), weight.zeros
    zeros = None if zeros is None else zeros[:, ::step].contiguous()
    return QuantizedWeight.from_operands(weight.format, weight.codes, scales, zeros, None, weight.dtype)


def _grid(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Scales by tensor, by row, and by block as ModelOpt writes them, as rows and columns."""
    return shape[::2] if len(shape) == 4 and shape[1::2] == (1, 1) else shape + (1,) * (2 - len(shape))


def _as_grid(scales: Tensor, codes: Tensor) -> Tensor:
    stack = stack_sizes(codes)
    return scales.reshape(*stack, *_grid(tuple(scales.shape[len(stack) :])))


def _span(call: Call, size: int, count: int, hints: Iterable[int | None], multiple: int = K_MULTIPLE) -> int:
    """How many of `size` rows or inputs share each of `count` scales. The last scale may have fewer."""
    for hint in hints:
        if hint is not None and hint > 0 and count_groups(size, hint) == count:
            return hint
    if count <= 1:
        return size
    spans = {span for span in (2**n for n in range(16)) if count_groups(size, span) == count}
    spans = {span for span in spans | ({size // count} if size % count == 0 else set()) if span % multiple == 0}
    if len(spans) != 1:
        needs = f"the settings to say whether a group is {' or '.join(map(str, sorted(spans)))}"
        call.refuse("scales", f"{count} groups for {size} values", needs if spans else "groups of a multiple of 32")
    return spans.pop()


def _kind_and_bits(
    call: Call, parts: Parts, headers: Mapping[str, Header], rows: int, k: int, method: str
) -> tuple[str, int]:
    dtype, shape = headers["codes"]
    if parts["codes"].endswith(".qweight"):
        known = {(k // codes_per_word(bits), rows): ("gptq", bits) for bits in (4, 8)}
        awq = {(k, rows // codes_per_word(4)): ("awq", 4)}
        known = awq if method == "awq" and shape not in known else known | (awq if shape in awq else {})
    elif dtype == torch.uint8:
        kind = "mxfp4" if headers["scales"].dtype == torch.uint8 else "nvfp4"
        known = {(rows, k // 32, 16) if len(shape) == 3 else (rows, k // 2): (kind, 4)}  # type: ignore[dict-item]
    elif dtype.itemsize == 1:
        known = {(rows, k): ("compressed" if dtype == torch.int8 else "fp8", 8)}
    else:
        known = {(rows, k // codes_per_word(bits)): ("compressed", bits) for bits in (4, 8)}
    if shape not in known:
        needs = " or ".join(f"{list(shape)} in {bits} bits" for shape, (_, bits) in known.items())
        call.refuse("codes", f"shape {list(shape)}", f"{needs}, for weights {[rows, k]} by config.json")
    return known[shape]


def find_layout(
    weight: str,
    parts: Parts,
    headers: Mapping[str, Header],
    shape: tuple[int, int],
    scheme: Scheme,
    said: tuple[Settings, ...],
    transposed: bool = False,
) -> Layout:
    """`shape` is the model's `[N, K]`, and `said` what the settings may say of this weight."""
    (rows, k), call = shape, CheckpointCall(parts)
    if len(said) == 1:
        check_settings(said[0], f" for {weight.removesuffix('.weight')}")
    if k % K_MULTIPLE != 0:
        call.refuse("codes", f"{k} inputs", "a multiple of 32")
    kind, bits = _kind_and_bits(call, parts, headers, *((k, rows) if transposed else shape), scheme.method)
    used = tuple((role, headers[role]) for role in ("codes", "scales", *_ROLES[kind]) if role in headers)
    if kind in ("mxfp4", "nvfp4"):
        return Layout(kind, used, ("global_divisors",) if kind == "nvfp4" and "global_scales" not in parts else ())
    grid = _grid(headers["scales"].shape)
    if len(grid) != 2:
        call.refuse("scales", f"shape {list(grid)}", "at most two dimensions")
    by_group_first = transposed or kind in ("awq", "gptq")
    heights, groups = grid[::-1] if by_group_first else grid
    if kind in ("awq", "gptq") and "zeros" in headers and said[0].group_size:  # a count that two agree on is right
        configured = count_groups(k, said[0].group_size) if said[0].group_size > 0 else 1
        groups = groups if headers["zeros"].shape[:1] == (groups,) else configured
    said = tuple(settings for settings in said if settings.bits in (None, bits)) or said
    width = _span(call, k, groups, (settings.group_size for settings in said))
    said = (
        tuple(settings for settings in said if settings.group_size == width or settings.group_size == -1 == -groups)
        or said
    )
    if kind == "fp8":
        height = _span(call, rows, heights, (settings.block_rows for settings in said), 1)
        return Layout(kind, used, (), bits, (height, width), transposed=transposed)
    needs = tuple(role for role in _ROLES[kind] if all(role in settings.needs for settings in said))
    if kind == "compressed":
        return Layout(kind, used, needs, bits, (rows if grid == (1, 1) else 1, width), transposed=transposed)
    return Layout(kind, used, ("zeros", *needs), bits, (1, width), scheme.zeros_less_one, said[0].symmetric)
