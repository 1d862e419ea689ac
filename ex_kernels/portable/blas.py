"""Large products, through torch's BLAS. They are in fp32, since these cards are slow at float16 and lack bfloat16."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from ex_kernels.portable.library import PortableCall
from ex_kernels.portable.weights import Weight

# By a Pascal card's peak rates, the GEMV multiplies about this many rows while BLAS's weights go through fp32.
FEW_ROWS = 64
PIECE_ROWS = 1024  # of activations
PIECE_VALUES, PIECE_COLUMNS = 2**22, 4096  # of weights


def takes_groups(call: PortableCall, rows: int, experts: int) -> bool:
    """Whether a grouped product goes to BLAS, for which the host reads the groups' sizes."""
    if rows <= FEW_ROWS * experts:
        return False
    if call.device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        return True
    warnings.warn(
        f"{call.op}: in a CUDA graph the portable tier runs its few-token kernel at any size, which is slow with "
        f"more than {FEW_ROWS} rows an expert. Call it outside the graph.",
        RuntimeWarning,
        stacklevel=2,
    )
    return False


def multiply(call: PortableCall, out: Tensor, x: Tensor, weight: Weight, expert: int, bias: Tensor | None) -> Tensor:
    """Writes and returns `out = x @ weight[expert].T + bias[expert]`. Only a piece of each is ever in fp32."""
    n, k = out.shape[1], x.shape[1]
    step = max(1, min(n, PIECE_COLUMNS, PIECE_VALUES // max(k, 1)))
    buffer = x.new_empty(step, k, dtype=torch.float32)
    for results, rows in zip(out.split(PIECE_ROWS), x.split(PIECE_ROWS), strict=True):
        wide = rows.float()
        for first in range(0, n, step):
            columns, piece = slice(first, first + step), buffer[: n - first]
            if weight.format is None:
                piece.copy_(weight.codes[expert, columns])
            else:
                call.launch("unpack_weights", piece, *weight.arguments, expert, first)
            product = wide @ piece.T
            results[:, columns] = product if bias is None else product.add_(bias[expert, columns])
    return out
