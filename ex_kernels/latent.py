"""Decode for multi-head latent attention, as in DeepSeek-V3 and GLM-4.7-Flash."""

from __future__ import annotations

from torch import Tensor

from ex_kernels._checks import FLOATS, INDICES, MAX_SIZE, Call
from ex_kernels._registry import define
from ex_kernels.torch_tier import latent as torch_tier

MAX_RANK, MAX_ROTARY = 512, 64
MAX_SEQUENCES, MAX_HEADS = 2**22, 2**16


def _check_widths(call: Call, width: int, rank: int) -> None:
    if not (isinstance(width, int) and isinstance(rank, int)):
        return
    if rank % 32 or not 32 <= rank <= MAX_RANK:
        call.refuse("out", f"width {rank}", f"a multiple of 32 up to {MAX_RANK}")
    if width % 16 or not rank <= width <= rank + MAX_ROTARY:
        call.refuse("query", f"width {width}", f"out's {rank} plus a multiple of 16 up to {MAX_ROTARY}")


def _check(
    call: Call,
    out: Tensor,
    query: Tensor,
    cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    scale: float,
) -> None:
    sequences, heads, width = call.shape("query", query, "B", "H", "R + P")
    call.dtype("query", query, *FLOATS)
    call.limit("query", sequences, "sequences", MAX_SEQUENCES)
    call.limit("query", heads, "heads", MAX_HEADS)
    call.shape("out", out, sequences, heads, "R")
    call.dtype("out", out, query.dtype)
    _check_widths(call, width, out.shape[2])
    call.shape("cache", cache, "blocks", "block_size", width)
    call.dtype("cache", cache, query.dtype)
    call.between("cache", cache.shape[1], 1, MAX_SIZE, "block size")
    call.dtype("block_tables", block_tables, *INDICES)
    call.shape("block_tables", block_tables, sequences, "pages")
    call.dtype("seq_lens", seq_lens, *INDICES)
    call.shape("seq_lens", seq_lens, sequences)
    if isinstance(max_seq_len, int) and max_seq_len < 0:
        call.refuse("max_seq_len", f"value {max_seq_len}", "0 or more")
    call.float32("scale", scale)


_latent_attention = define(
    "latent_attention(Tensor(a!) out, Tensor query, Tensor cache, Tensor block_tables, Tensor seq_lens, "
    "SymInt max_seq_len, float scale) -> ()",
    _check,
    torch_tier.latent_attention,
)


def latent_attention(
    out: Tensor, query: Tensor, cache: Tensor, block_tables: Tensor, seq_lens: Tensor, max_seq_len: int, scale: float
) -> None:
    """Decode from a latent cache: all heads share each token's row, which is the key and begins with the value.

    Args:
        out: `[B, H, R]`, written. R is a multiple of 32 up to 512. A sequence without keys gets zeros.
        query: `[B, H, R + P]`, with the keys' up-projection folded in. P is a multiple of 16 up to 64.
        cache: `[blocks, block_size, R + P]`: each token's latent, then its rotated key. It includes the query's own
            token. Rows past a sequence's length may hold anything.
        block_tables: `[B, pages]`. Key j of sequence b is in block `block_tables[b, j // block_size]`.
        seq_lens: `[B]`, the number of keys of each sequence.
        max_seq_len: An upper bound on `seq_lens`; it may be loose.
        scale: The factor of `q . k`. It is the model's own, not `(R + P) ** -0.5`.
    """
    _latent_attention(out, query, cache, block_tables, seq_lens, max_seq_len, scale)
