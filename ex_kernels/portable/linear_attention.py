"""The gated delta rule and the causal convolution."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ex_kernels.portable import serves
from ex_kernels.portable.layouts import (
    dense_copy,
    has_aligned_rows,
    padded_copy,
    warn_of_copy,
    whole_chunks,
    written_through,
)
from ex_kernels.portable.library import PortableCall
from ex_kernels.torch_tier.linear_attention import check_batch_values


def _aligned(tensor: Tensor) -> Tensor:
    return tensor if has_aligned_rows(tensor) else dense_copy(tensor)


@serves("gated_delta_rule", "linear attention", "the delta rule in float32")
def gated_delta_rule(
    call: PortableCall,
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
) -> Any:
    if query.dtype == torch.float32:
        return NotImplemented
    check_batch_values(call, cu_seqlens, state_ids, len(out), len(state), max_seqlen)
    if len(out) > 0 and len(state_ids) > 0:
        if not has_aligned_rows(state):
            warn_of_copy(call, "state", state)
        inputs = (_aligned(query), _aligned(key), _aligned(value), log_decay, beta, a_log, dt_bias)
        with written_through(out, _aligned(out)) as result, written_through(state, _aligned(state)) as pool:
            call.launch("delta_rule", result, pool, *inputs, state_ids, cu_seqlens, scale, normalize_qk)
    return None


@serves("causal_conv1d", "linear attention")
def causal_conv1d(
    call: PortableCall,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    state_ids: Tensor,
    cu_seqlens: Tensor,
    activation: str | None,
) -> None:
    check_batch_values(call, cu_seqlens, state_ids, len(x), len(state), len(x))
    if x.numel() == 0 or len(state_ids) == 0:
        return
    # In place, a block would overwrite the inputs of the next.
    rows = padded_copy(x) if x.data_ptr() == out.data_ptr() else whole_chunks(x)
    with written_through(out, whole_chunks(out)) as result:
        call.launch("convolve", result, rows, weight, bias, state, state_ids, cu_seqlens, activation is not None)
