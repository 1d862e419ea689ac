"""Linear attention over packed sequences: the gated delta rule, and the causal convolution that feeds it."""

from __future__ import annotations

import torch
from torch import Tensor

from ex_kernels._checks import ANY_FLOATS, FLOATS, INDICES, MAX_SIZE, Call
from ex_kernels._registry import define
from ex_kernels.torch_tier import linear_attention as torch_tier

MAX_HEAD_SIZE = 256
MAX_HEADS = 1024
MAX_SEQUENCES = 65535
MAX_CHANNELS = 2**21
MAX_CONV_WIDTH = 8


def _check_batch(call: Call, state: Tensor, state_ids: Tensor, cu_seqlens: Tensor) -> None:
    call.limit("state", state.shape[0], "slots")
    call.dtype("state_ids", state_ids, *INDICES)
    (sequences,) = call.shape("state_ids", state_ids, "B")
    call.limit("state_ids", sequences, "sequences", MAX_SEQUENCES)
    call.dtype("cu_seqlens", cu_seqlens, *INDICES)
    call.shape("cu_seqlens", cu_seqlens, sequences + 1)


def _check_head_size(call: Call, name: str, size: int) -> None:
    if isinstance(size, int) and (size % 16 or not 16 <= size <= MAX_HEAD_SIZE):
        call.refuse(name, f"head size {size}", f"a multiple of 16 up to {MAX_HEAD_SIZE}")


def _check_heads(call: Call, out: Tensor, query: Tensor, key: Tensor, value: Tensor) -> None:
    tokens, key_heads, key_size = call.shape("query", query, "T", "Hk", "K")
    call.dtype("query", query, *FLOATS)
    call.between("query", key_heads, 1, MAX_HEADS, "head count")
    _check_head_size(call, "query", key_size)
    call.shape("key", key, *query.shape)
    call.dtype("key", key, query.dtype)
    _, heads, value_size = call.shape("value", value, tokens, "Hv", "V")
    call.dtype("value", value, query.dtype)
    call.between("value", heads, 1, MAX_HEADS, "head count")
    if heads % key_heads:
        call.refuse("value", f"head count {heads}", f"a multiple of the {key_heads} key heads")
    _check_head_size(call, "value", value_size)
    call.limit("value", tokens * heads, "rows")
    call.shape("out", out, *value.shape)
    call.dtype("out", out, query.dtype)


def _check_gated_delta_rule(
    call: Call,
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    state_ids: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    scale: float,
    normalize_qk: bool,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
) -> None:
    _check_heads(call, out, query, key, value)
    tokens, heads, value_size = value.shape
    for name, gates in (("log_decay", log_decay), ("beta", beta)):
        call.shape(name, gates, tokens, heads)
        call.dtype(name, gates, *ANY_FLOATS)
    call.shape("state", state, "slots", heads, query.shape[2], value_size)
    call.dtype("state", state, torch.float32)
    _check_batch(call, state, state_ids, cu_seqlens)
    if isinstance(max_seqlen, int) and max_seqlen < 0:
        call.refuse("max_seqlen", f"value {max_seqlen}", "0 or more")
    call.float32("scale", scale)
    if a_log is None and dt_bias is None:
        return
    for name, constants in (("a_log", a_log), ("dt_bias", dt_bias)):
        if constants is None:
            call.refuse(name, "value None", "a tensor, since a_log and dt_bias go together")
        call.shape(name, constants, heads)
        call.dtype(name, constants, *ANY_FLOATS)


def _check_causal_conv1d(
    call: Call,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    state_ids: Tensor,
    cu_seqlens: Tensor,
    activation: str | None,
) -> None:
    tokens, channels = call.shape("x", x, "T", "C")
    call.dtype("x", x, *FLOATS)
    call.limit("x", tokens, "tokens")
    call.limit("x", channels, "channels", MAX_CHANNELS)
    call.shape("out", out, tokens, channels)
    call.dtype("out", out, x.dtype)
    _, width = call.shape("weight", weight, channels, "W")
    call.dtype("weight", weight, *FLOATS)
    call.between("weight", width, 1, MAX_CONV_WIDTH, "width")
    if bias is not None:
        call.shape("bias", bias, channels)
        call.dtype("bias", bias, *FLOATS)
    call.shape("state", state, "slots", channels, "L")
    call.dtype("state", state, x.dtype)
    call.between("state", state.shape[2], width - 1, MAX_SIZE, "length")
    _check_batch(call, state, state_ids, cu_seqlens)
    if activation not in ("silu", None):
        call.refuse("activation", f"value '{activation}'", "'silu' or None")


_gated_delta_rule = define(
    "gated_delta_rule(Tensor(a!) out, Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor beta, "
    "Tensor(b!) state, Tensor state_ids, Tensor cu_seqlens, SymInt max_seqlen, float scale, *, "
    "bool normalize_qk=True, Tensor? a_log=None, Tensor? dt_bias=None) -> ()",
    _check_gated_delta_rule,
    torch_tier.gated_delta_rule,
)
_causal_conv1d = define(
    "causal_conv1d(Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias, Tensor(b!) state, Tensor state_ids, "
    'Tensor cu_seqlens, *, str? activation="silu") -> ()',
    _check_causal_conv1d,
    torch_tier.causal_conv1d,
)


def gated_delta_rule(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    state_ids: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    scale: float,
    *,
    normalize_qk: bool = True,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
) -> None:
    """For each token in turn: `S *= exp(log_decay)`, `S += outer(k, beta * (v - k @ S))`, `out = scale * q @ S`.

    One call serves prefill, decode or a mix of both.

    Args:
        out: `[T, Hv, V]`, written.
        query: `[T, Hk, K]`. Value head h uses key head `h // (Hv / Hk)`. K and V are multiples of 16 up to 256.
        key: `[T, Hk, K]`.
        value: `[T, Hv, V]`.
        log_decay: `[T, Hv]`, in any float dtype; 0 or less.
        beta: `[T, Hv]`, in any float dtype.
        state: `[slots, Hv, K, V]` in float32; read, then written. Zero a slot for a new sequence.
        state_ids: `[B]`, each sequence's slot. A negative one marks padding, whose rows of `out` are zero.
        cu_seqlens: `[B + 1]`. Sequence i owns rows `cu_seqlens[i]` to `cu_seqlens[i + 1]`, and may have none.
        max_seqlen: An upper bound on the sequences' lengths. Up to 16, the call is one kernel and needs no scratch.
        scale: Multiplies the output; models use `K ** -0.5`.
        normalize_qk: First multiply each q and k by `rsqrt(sum of squares + 1e-6)`.
        a_log: `[Hv]`, in any float dtype. With it, `log_decay` and `beta` are a layer's projections a and b, and the
            gates are `-exp(a_log) * softplus(a + dt_bias)` and `sigmoid(b)`, in float32.
        dt_bias: `[Hv]`, in any float dtype; given if and only if `a_log` is.
    """
    gates, batch = (log_decay, beta), (state_ids, cu_seqlens, max_seqlen)
    _gated_delta_rule(
        out, query, key, value, *gates, state, *batch, scale, normalize_qk=normalize_qk, a_log=a_log, dt_bias=dt_bias
    )


def causal_conv1d(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    state_ids: Tensor,
    cu_seqlens: Tensor,
    *,
    activation: str | None = "silu",
) -> None:
    """Convolve each channel along its sequence's tokens, which continue those in the state.

    Args:
        out: With the shape and dtype of `x`, written. It may be `x` itself, which costs a copy.
        x: `[T, C]`, in float16, bfloat16 or float32.
        weight: `[C, W]` in any of those dtypes, with W up to 8. `weight[:, W - 1]` multiplies the token itself.
        bias: `[C]` in any of those dtypes, or None.
        state: `[slots, C, L]` in the dtype of `x`, with L from W - 1 up: each channel's last L inputs, oldest first.
            Read, then written. Zero a slot for a new sequence.
        state_ids: `[B]`, each sequence's slot. A negative one marks padding, whose rows of `out` are zero.
        cu_seqlens: `[B + 1]`. Sequence i owns rows `cu_seqlens[i]` to `cu_seqlens[i + 1]`, and may have none.
        activation: `"silu"` or None.
    """
    _causal_conv1d(out, x, weight, bias, state, state_ids, cu_seqlens, activation=activation)
