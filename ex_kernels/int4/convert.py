"""Converters from the 4-bit formats of checkpoints. They move bits, and round nothing.

Each takes the tensors of one linear layer, and gives a weight `[1, N, K]` on their device; `Int4Weight.cat` joins
them. `group_size` is the checkpoint's, where -1 means whole rows.
"""

from __future__ import annotations

from torch import Tensor

from ex_kernels.quant import Int4Weight
from ex_kernels.quant.convert import integers
from ex_kernels.quant.convert.fields import NamedCall

_PACKED_NAMES = {"codes": "qweight", "zeros": "qzeros", "group_index": "g_idx"}
_COMPRESSED_NAMES = {
    "codes": "weight_packed", "scales": "weight_scale", "zeros": "weight_zero_point", "group_index": "weight_g_idx",
}  # fmt: skip


def _start(op: str, names: dict[str, str], codes: Tensor, **others: Tensor | None) -> NamedCall:
    call = NamedCall(op, names)
    call.same_device({"codes": codes} | {name: tensor for name, tensor in others.items() if tensor is not None})
    if codes.dim() != 2:
        call.refuse_shape("codes", codes, "two dimensions")
    return call


def _finish(call: NamedCall, layer: integers.Integers, group_index: Tensor | None = None) -> Int4Weight:
    weight = integers.assemble(call, layer, group_index, reorder=False, short_group=False).weight
    assert isinstance(weight, Int4Weight)
    return weight


def from_awq(qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int) -> Int4Weight:
    """AWQ's GEMM version: `qweight [K, N/8]`, `scales [G, N]` and `qzeros [G, N/8]`."""
    call = _start("from_awq", _PACKED_NAMES, qweight, scales=scales, zeros=qzeros)
    return _finish(call, integers.read_awq(call, qweight, scales, qzeros, group_size))


def from_gptq(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    group_size: int,
    g_idx: Tensor | None = None,
    *,
    checkpoint_format: str = "gptq",
) -> Int4Weight:
    """GPTQ: `qweight [K/8, N]`, `scales [G, N]`, `qzeros [G, N/8]` and `g_idx [K]`. Reordered groups are refused.

    `checkpoint_format` is the configuration's: "gptq" stores each zero point less one, and "gptq_v2" as it is.
    """
    call = _start("from_gptq", _PACKED_NAMES, qweight, scales=scales, zeros=qzeros, group_index=g_idx)
    if checkpoint_format not in ("gptq", "gptq_v2"):
        call.refuse("checkpoint_format", f'value "{checkpoint_format}"', '"gptq" or "gptq_v2"')
    return _finish(
        call, integers.read_gptq(call, qweight, scales, qzeros, group_size, 4, checkpoint_format == "gptq"), g_idx
    )


def from_compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor | None,
    group_size: int,
    weight_g_idx: Tensor | None = None,
) -> Int4Weight:
    """compressed-tensors' pack-quantized format: `weight_packed [N, K/8]` and `weight_scale [N, G]`.

    `weight_zero_point` is None if the scheme is symmetric, else int32 `[N/8, G]` or, in older files, int8 `[N, G]`.
    Reordered groups are refused.
    """
    others = {"scales": weight_scale, "zeros": weight_zero_point, "group_index": weight_g_idx}
    call = _start("from_compressed_tensors", _COMPRESSED_NAMES, weight_packed, **others)
    layer = integers.read_compressed(call, weight_packed, weight_scale, weight_zero_point, group_size, 4)
    return _finish(call, layer, weight_g_idx)
