"""What all packed weights share: their tensors, and moving, slicing, joining and saving them."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, INDICES, Call, dtype_name
from ex_kernels.quant import layout
from ex_kernels.quant.checks import check_format, check_tensors, has_values

if TYPE_CHECKING:
    from typing_extensions import Self

Operands = tuple[str, Tensor, Tensor, "Tensor | None", "Tensor | None"]
FORMATS: dict[str, type[QuantizedWeight]] = {}  # filled as the classes are defined
_UNNAMED_FORMAT = "int4"  # a state of version 1 names no format


class QuantizedWeight:
    """The weights `[E, N, K]` of E experts, or one matrix `[N, K]`, as codes and scales. Each format is a subclass.

    Attributes:
        codes: int32 `[E, N, K * bits / 32]`, in the order that docs/formats.md gives. A matrix has E = 1.
        scales: `[E, G, N]`, for G groups along K.
        zeros: uint8 `[E, G, N]`, or None.
        global_scales: float32 `[E, M]`, or None.
    """

    format: ClassVar[str]
    bits: ClassVar[int]
    version: ClassVar[int] = 2  # of the stored layout
    group_sizes: ClassVar[tuple[int, ...]] = layout.GROUP_SIZES  # the last is the default
    scale_dtype: ClassVar[torch.dtype | None] = None  # None means the weight's own
    takes_zeros: ClassVar[bool] = False
    takes_global_scales: ClassVar[bool] = False
    _is_matrix = False

    def __init_subclass__(cls) -> None:
        if "format" in vars(cls):
            FORMATS[cls.format] = cls
            if hasattr(torch.serialization, "add_safe_globals"):
                torch.serialization.add_safe_globals([cls])  # lets torch.load read one with weights_only=True

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        global_scales: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Wraps the tensors, with no copy and no read of their values. Only the float formats need `dtype`."""
        self.codes, self.scales, self.zeros, self.global_scales = codes, scales, zeros, global_scales
        self._dtype = None if self.scale_dtype is None else dtype
        call = Call(type(self).__name__)
        call.tensors(**self._tensors() | {"codes": codes, "scales": scales})
        call.same_device(self._tensors())
        if self.scale_dtype is None:
            call.dtype("scales", scales, *FLOATS)
        elif dtype not in FLOATS:
            call.refuse("dtype", f"value {dtype}", "float16, bfloat16 or float32")
        call.dtype("codes", codes, torch.int32)
        call.shape("codes", codes, "E", "N", f"K/{layout.codes_per_word(self.bits)}")
        if self._sizes[2] % layout.K_MULTIPLE != 0:
            call.refuse_shape("codes", codes, "K to be a multiple of 32")
        check_tensors(call, "", type(self), codes, scales, zeros, global_scales, dtype or scales.dtype)

    @staticmethod
    def from_operands(
        format: str,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        global_scales: Tensor | None,
        dtype: torch.dtype,
    ) -> QuantizedWeight:
        """The weight `[E, N, K]` with these `operands`."""
        kind = check_format(Call("QuantizedWeight.from_operands"), "format", format, FORMATS)
        return kind(codes, scales, zeros, global_scales, dtype)

    # What a format defines.

    @classmethod
    def scales_shape(cls, experts: int, rows: int, k: int) -> tuple[int | str, ...]:
        """The shape that `scales` must have. "K/g" stands for any number of groups of 32, 64 or 128."""
        return experts, "K/g", rows

    @classmethod
    def choose_global_scales(cls, peaks: Tensor) -> Tensor | None:
        """`[E, 1]`, from each expert's largest magnitude, if the format has them."""
        return None

    @classmethod
    def encode(
        cls, groups: Tensor, symmetric: bool, global_scales: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Round finite values `[E, N, G, g]`. Returns their codes, unpacked, and scales and zero points `[E, N, G]`."""
        raise NotImplementedError

    def _decode(self, codes: Tensor, experts: slice, rows: slice) -> Tensor:
        """The values of this piece's unpacked codes `[e, n, G, g]`. The caller rounds them to `dtype`."""
        raise NotImplementedError

    def _check_values(self, call: Call, prefix: str) -> None:
        raise NotImplementedError

    def _widened(self, kinds: set[type[QuantizedWeight]]) -> QuantizedWeight:
        """The same values in the format that it shares with `kinds`, if there is one."""
        return self

    @classmethod
    def _joined_extras(cls, weights: Sequence[Any], dim: int) -> tuple[Tensor | None, Tensor | None]:
        """The zero points and global scales of `cat`, whose weights by now share their groups."""
        return None, None

    def _global_scales_of_rows(self, rows: Tensor) -> Tensor | None:
        return None

    # What follows from that.

    def _tensors(self) -> dict[str, Tensor]:
        named = {"codes": self.codes, "scales": self.scales, "zeros": self.zeros, "global_scales": self.global_scales}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    def _with(self, dtype: torch.dtype | None = None, **changed: Tensor | None) -> Self:
        tensors: dict[str, Any] = self._tensors() | changed
        if self.scale_dtype is not None:
            tensors["dtype"] = dtype or self.dtype
        weight = type(self)(**tensors)
        if self._is_matrix and len(weight.codes) == 1:
            weight._is_matrix = True
        return weight

    @property
    def _sizes(self) -> tuple[int, int, int]:
        experts, rows, words = self.codes.shape
        return experts, rows, words * layout.codes_per_word(self.bits)

    @property
    def _scale_span(self) -> int:
        """The values along K for each step along the second dimension of `scales`."""
        k = self._sizes[2]
        size = layout.group_size_of(k, self.scales.shape[1])
        return size if k and size else layout.GROUP_SIZES[-1]

    @property
    def shape(self) -> torch.Size:
        """`[E, N, K]`, or `[N, K]`."""
        return torch.Size(self._sizes[1:] if self._is_matrix else self._sizes)

    @property
    def group_size(self) -> int:
        """The values along K that share a scale. The last group may have fewer."""
        return self._scale_span if len(self.group_sizes) > 1 else self.group_sizes[0]

    @property
    def dtype(self) -> torch.dtype:
        """That of the values, and of the activations that they multiply."""
        return self.scales.dtype if self._dtype is None else self._dtype

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """The bytes of all its tensors together."""
        return sum(tensor.nbytes for tensor in self._tensors().values())

    @property
    def operands(self) -> Operands:
        """The five arguments that stand for it in an op: format, codes, scales, zeros and global_scales."""
        return self.format, self.codes, self.scales, self.zeros, self.global_scales

    def __repr__(self) -> str:
        symmetric = f"symmetric={self.zeros is None}, " if self.takes_zeros else ""
        return (
            f"{type(self).__name__}(shape={list(self.shape)}, group_size={self.group_size}, {symmetric}"
            f"dtype={dtype_name(self.dtype)}, device={self.device})"
        )

    def as_matrix(self) -> Self:
        """A weight `[1, N, K]` as `[N, K]`, on the same tensors."""
        Call("QuantizedWeight.as_matrix").between("the weight", len(self.codes), 1, 1, "E =")
        weight = self._with()
        weight._is_matrix = True
        return weight

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Takes a device, a dtype or both, like `Tensor.to`. The codes stay; an integer format's scales are rounded."""
        if self.scale_dtype is None:
            scales = target = self.scales.to(*args, **kwargs)
        else:
            target = self.scales.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
            scales = self.scales.to(target.device)
        moved = {name: tensor.to(target.device) for name, tensor in self._tensors().items() if name != "scales"}
        weight = self._with(target.dtype, scales=scales, **moved)
        if self.scale_dtype is not None and weight.dtype != self.dtype:
            weight.check_values(Call(f"{type(self).__name__}.to"))  # float16 does not take every scale
        return weight

    def check_values(self, call: Call | None = None, prefix: str = "") -> None:
        """Read the tensors, and refuse a code, scale or zero point that the kernels cannot take in this dtype."""
        if self.codes.numel() > 0 and has_values(self.codes):
            self._check_values(call or Call(type(self).__name__), prefix)

    def dequantize_piece(self, experts: slice, rows: slice) -> Tensor:
        """The values `[e, n, K]` of these experts' rows."""
        codes = layout.unpack(self.codes[experts, rows], self.bits)
        if codes.numel() == 0:
            return codes.to(self.dtype)
        values = self._decode(layout.in_groups(codes, self._scale_span), experts, rows)
        return values.flatten(2)[..., : codes.shape[2]].to(self.dtype)

    def dequantize(self) -> Tensor:
        """The values that the ops multiply by, in the weight's `shape`."""
        values = self.codes.new_empty(self._sizes, dtype=self.dtype)
        for experts, rows in layout.pieces(*self._sizes, self.device):
            values[experts, rows] = self.dequantize_piece(experts, rows)
        return values.view(self.shape)

    def select(self, dim: int, indices: slice | Tensor) -> Self:
        """A copy of some experts (`dim=0`) or rows (1), or of a slice of K (2) whose ends are multiples of 32.

        A matrix counts as `[1, N, K]`. Groups shrink if the slice of K starts inside one.
        """
        call = Call("QuantizedWeight.select")
        call.between("dim", dim, 0, 2)
        size = self._sizes[dim]
        if dim == 2:
            start, stop, step = indices.indices(size) if isinstance(indices, slice) else (0, 0, 0)
            if step != 1 or start % layout.K_MULTIPLE or stop % layout.K_MULTIPLE or stop < start:
                got = f"value {indices}" if isinstance(indices, slice) else f"type {type(indices).__name__}"
                call.refuse("indices", got, "a slice of K whose ends are multiples of 32")
            words = layout.codes_per_word(self.bits)
            codes = self.codes[..., start // words : stop // words].clone(memory_format=torch.contiguous_format)
            span = max(size for size in layout.GROUP_SIZES if size <= self._scale_span and start % size == 0)
            return self._with(codes=codes, **self._regrouped(start, stop, span))
        if isinstance(indices, slice):
            chosen = torch.tensor(range(size)[indices], dtype=torch.int64, device="cpu")
        else:
            call.dtype("indices", indices, *INDICES)
            call.shape("indices", indices, "n")
            chosen = indices.cpu().long()
            call.values_between("indices", chosen, 0, size - 1)
        on_device = chosen.to(self.device)
        taken: dict[str, Any] = {
            name: tensor.index_select(dim if name == "codes" else 2 * dim, on_device)
            for name, tensor in self._tensors().items()
            if dim == 0 or name != "global_scales"
        }
        if dim == 1:
            taken["global_scales"] = self._global_scales_of_rows(chosen)
        return self._with(**taken)

    def _regrouped(self, start: int, stop: int, span: int) -> dict[str, Any]:
        """The scales and zero points of K from `start` to `stop`, in groups of `span` that lie within ours."""
        sources = torch.arange(start, stop, span, device=self.device) // self._scale_span
        zeros = None if self.zeros is None else self.zeros.index_select(1, sources)
        return {"scales": self.scales.index_select(1, sources), "zeros": zeros}

    @staticmethod
    def cat(weights: Sequence[QuantizedWeight], dim: int = 0) -> QuantizedWeight:
        """Join experts (`dim=0`), or rows such as gate and up (`dim=1`), without changing a value.

        A matrix counts as `[1, N, K]`, and matrices joined by rows give a matrix. The smallest groups win, and int4
        beside int8 becomes int8.
        """
        return QuantizedWeight._join(Call("QuantizedWeight.cat"), weights, dim, regroup=True)

    @staticmethod
    def _join(call: Call, weights: Sequence[QuantizedWeight], dim: int, regroup: bool) -> QuantizedWeight:
        call.between("dim", dim, 0, 1)
        if not weights:
            call.refuse("weights", "no entry", "one or more")
        kinds = {type(weight) for weight in weights}
        parts = [weight._widened(kinds) for weight in weights]
        first, kept = parts[0], 1 - dim
        for i, part in enumerate(parts):
            for what, got, needs in (
                ("format", part.format, first.format),
                ("dtype", dtype_name(part.dtype), dtype_name(first.dtype)),
                ("device", part.device, first.device),
                ("group size", part.group_size, part.group_size if regroup else first.group_size),
                ("K =", part._sizes[2], first._sizes[2]),
                (f"{'EN'[kept]} =", part._sizes[kept], first._sizes[kept]),
            ):
                if got != needs:
                    call.refuse(f"weights[{i}]", f"{what} {got}", f"{needs}, like the first")
        k, span = first._sizes[2], min(part._scale_span for part in parts)
        parts = [part if part._scale_span == span else part._with(**part._regrouped(0, k, span)) for part in parts]
        codes = torch.cat([part.codes for part in parts], dim)
        scales = torch.cat([part.scales for part in parts], 2 * dim)
        joined = FORMATS[first.format](codes, scales, *first._joined_extras(parts, dim), first.dtype)
        return joined.as_matrix() if dim == 1 and all(weight._is_matrix for weight in weights) else joined

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Plain tensors for `torch.save` or safetensors. docs/formats.md lists them."""
        header = {"version": torch.tensor(self.version, dtype=torch.int32, device="cpu")}
        if self.format != _UNNAMED_FORMAT:  # a key and a dtype outlast map_location="meta", which values do not
            header[f"format_{self.format}"] = torch.zeros((), dtype=self.dtype, device="cpu")
        if self.takes_zeros:  # or lost zero points would pass for the middle code
            header["symmetric"] = torch.tensor(self.zeros is None, device="cpu")
        tensors = {name: tensor[0] if self._is_matrix else tensor for name, tensor in self._tensors().items()}
        return {prefix + name: tensor.contiguous() for name, tensor in (header | tensors).items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> Self:
        """The inverse of `state_dict`. Other keys of `state` are ignored."""
        call = Call(f"{cls.__name__}.from_state_dict")

        def entry(name: str) -> Tensor:
            if not isinstance(state.get(prefix + name), Tensor):
                call.refuse("state", f"no tensor {prefix + name!r}", f"all that {cls.__name__}.state_dict wrote")
            return state[prefix + name]

        named = [name for name in FORMATS if f"{prefix}format_{name}" in state] or [_UNNAMED_FORMAT]
        kind: Any = FORMATS[named[0]] if cls is QuantizedWeight else cls
        if named != [kind.format]:
            call.refuse("state", f"format {' and '.join(named)}", f"{kind.format} alone")
        if has_values(entry("version")) and (version := entry("version").tolist()) != kind.version:
            needs = f"{kind.version}; a later layout needs a later ex_kernels"
            call.refuse(f"{prefix}version", f"value {version}", needs)
        names = ["codes", "scales", *(["global_scales"] if kind.takes_global_scales else [])]
        if kind.takes_zeros:
            symmetric = entry("symmetric")
            if not (symmetric if has_values(symmetric) else f"{prefix}zeros" not in state):
                names.append("zeros")
        is_matrix = entry("codes").dim() == 2
        arguments: dict[str, Any] = {name: entry(name)[None] if is_matrix else entry(name) for name in names}
        if kind.scale_dtype is not None:
            arguments["dtype"] = entry(f"format_{kind.format}").dtype
        weight = kind(**arguments)
        weight.check_values(call, prefix)
        return weight.as_matrix() if is_matrix else weight

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        tensors: dict[str, Any] = copy.deepcopy(self._tensors(), memo)
        return self._with(**tensors)  # reads no values, unlike a trip through the state

    def __getstate__(self) -> dict[str, Tensor]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Tensor]) -> None:
        vars(self).update(vars(self.from_state_dict(state)))
