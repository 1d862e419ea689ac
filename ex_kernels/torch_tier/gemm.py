"""Matrix products in plain PyTorch, in fp32: not every device multiplies fp16 or bf16, or sums them in fp32."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ex_kernels._checks import Call
from ex_kernels.quant.layout import row_pieces
from ex_kernels.quant.weight import QuantizedWeight

Weights = Tensor | QuantizedWeight  # [E, N, K]


def expert_rows(call: Call, name: str, counts: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, with its range of them."""
    call.will_synchronize(name, counts)
    start = 0
    for expert, count in enumerate(counts.tolist()):
        if count > 0:
            yield expert, slice(start, start + count)
            start += count


def multiply(
    x: Tensor, weights: Weights, expert: int, bias: Tensor | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """`x [..., K] @ weights[expert].T + bias`, rounded once. Only a piece of the weights is ever in fp32."""
    _, n, k = weights.shape
    x, out = x.float(), x.new_empty(*x.shape[:-1], n, dtype=dtype)
    for rows in row_pieces(n, k, x.device):
        if isinstance(weights, Tensor):
            piece = weights[expert, rows]
        else:
            piece = weights.dequantize_piece(slice(expert, expert + 1), rows)[0]
        product = x @ piece.float().T
        out[..., rows] = product if bias is None else product.add_(bias[rows])
    return out


def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, weights_ready: bool = False) -> Tensor:
    return multiply(x, weight[None], 0, bias, x.dtype)


def hgemm(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return a.float() @ b.float()


def check_groups(call: Call, rows: int, counts: Tensor, dst_src: Tensor | None) -> None:
    """Refuse bad values, where they are checked."""
    call.values_between("counts", counts, 0, rows)
    if call.checks_values(counts):
        call.between("counts", int(counts.sum()), 0, rows, "sum")
    if dst_src is not None:
        call.values_between("dst_src", dst_src, -1, rows - 1)
        if call.checks_values(dst_src):
            call.rows_named_once("dst_src", dst_src[: int(counts.sum())])  # the other rows are stored nowhere


def group_gemm(
    call: Call, x: Tensor, weights: Weights, counts: Tensor, output_n: int | None = None, dst_src: Tensor | None = None
) -> Tensor:
    rows = len(x)
    check_groups(call, rows, counts, dst_src)
    out = x.new_zeros(rows + 1, weights.shape[1])  # the last row takes what dst_src drops
    targets = None if dst_src is None else dst_src.long().masked_fill((dst_src < 0) | (dst_src >= rows), rows)
    for expert, owned in expert_rows(call, "counts", counts.long().clamp(max=rows)):
        product = multiply(x[owned], weights, expert, dtype=x.dtype)
        out[slice(*owned.indices(rows)) if targets is None else targets[owned]] = product
    return out[:rows]
