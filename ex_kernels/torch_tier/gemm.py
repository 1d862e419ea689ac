"""Matrix products in plain PyTorch, in fp32: not every device multiplies fp16 or bf16, or sums them in fp32."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from ex_kernels._checks import Call


def expert_rows(call: Call, name: str, counts: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, with its range of them."""
    call.will_synchronize(name, counts)
    start = 0
    for expert, count in enumerate(counts.tolist()):
        if count > 0:
            yield expert, slice(start, start + count)
            start += count


def hgemm(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return a.float() @ b.float()


def group_gemm(
    call: Call, x: Tensor, weights: Tensor, counts: Tensor, output_n: int | None = None, dst_src: Tensor | None = None
) -> Tensor:
    rows = len(x)
    call.values_between("counts", counts, 0, rows)
    if call.checks_values(counts):
        call.between("counts", int(counts.sum()), 0, rows, "sum")
    if dst_src is not None:
        call.values_between("dst_src", dst_src, -1, rows - 1)
        if call.checks_values(dst_src):
            call.rows_named_once("dst_src", dst_src[: int(counts.sum())])  # the other rows are stored nowhere

    out = x.new_zeros(rows + 1, weights.shape[1])  # the last row takes what dst_src drops
    targets = None if dst_src is None else dst_src.long().masked_fill((dst_src < 0) | (dst_src >= rows), rows)
    for expert, owned in expert_rows(call, "counts", counts.long().clamp(max=rows)):
        product = x[owned].float() @ weights[expert].float().T
        out[slice(*owned.indices(rows)) if targets is None else targets[owned]] = product.to(x.dtype)
    return out[:rows]
