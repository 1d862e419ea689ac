"""The gated delta rule and the causal convolution. Both read the lengths on the host, and batch equal ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ex_kernels._checks import Call

CHUNK = 64
NORM_EPSILON = 1e-6


def check_batch_values(
    call: Call, cu_seqlens: Tensor, state_ids: Tensor, tokens: int, slots: int, longest: int
) -> None:
    if not call.checks_values(cu_seqlens):
        return
    call.will_synchronize("cu_seqlens", cu_seqlens)
    offsets, ids = cu_seqlens.tolist(), state_ids.tolist()
    for offset in offsets:
        call.between("cu_seqlens", offset, 0, tokens)
    for begin, end in pairwise(offsets):
        call.between("cu_seqlens", end - begin, 0, min(longest, tokens), "length")
    used = [slot for slot, (begin, end) in zip(ids, pairwise(offsets), strict=True) if slot >= 0 and end > begin]
    for slot in used:
        if slot >= slots:
            call.refuse("state_ids", f"value {slot}", f"less than {slots}")
    for slot, following in pairwise(sorted(used)):
        if slot == following:
            call.refuse("state_ids", f"value {slot} twice", "each slot at most once")


def _batches(
    call: Call, out: Tensor, state: Tensor, state_ids: Tensor, cu_seqlens: Tensor, longest: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows `[B, length]` and slots `[B]` of the sequences of each length. Zeroes the padding's rows of `out`."""
    call.will_synchronize("cu_seqlens", cu_seqlens)
    offsets, ids, tokens = cu_seqlens.tolist(), state_ids.tolist(), len(out)
    check_batch_values(call, cu_seqlens, state_ids, tokens, len(state), longest)
    by_length = defaultdict(list)
    for slot, (begin, end) in zip(ids, pairwise(min(max(offset, 0), tokens) for offset in offsets), strict=True):
        if not 0 <= slot < len(state):
            out[begin:end] = 0
        elif end > begin:
            by_length[end - begin].append((begin, slot))
    for length, sequences in by_length.items():
        begins, slots = torch.tensor(sequences, device=out.device).unbind(1)
        yield begins[:, None] + torch.arange(length, device=out.device), slots


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Takes `state [..., K, V]` through one chunk, and returns its outputs. The others are `[..., tokens, width]`."""
    count = q.shape[-2]
    since_start = log_decay.cumsum(-2).exp()
    # Each span is summed by itself: a difference of running sums would lose a weak decay that follows a strong one.
    between = log_decay.expand(*log_decay.shape[:-1], count).tril(-1).cumsum(-2).exp().tril()
    deltas = beta * (v - since_start * (k @ state))
    if count > 1:
        deltas = torch.linalg.solve_triangular(beta * between * (k @ k.mT), deltas, upper=False, unitriangular=True)
    outputs = since_start * (q @ state) + (between * (q @ k.mT)) @ deltas
    state.mul_(since_start[..., -1:, :]).add_((k.mT * between[..., -1:, :]) @ deltas)
    return outputs


def gated_delta_rule(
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
    if a_log is not None and dt_bias is not None:
        log_decay = -a_log.float().exp() * torch.nn.functional.softplus(log_decay.float() + dt_bias.float())
        beta = beta.float().sigmoid()
    inputs, group = (query, key, value, log_decay[..., None], beta[..., None]), value.shape[1] // key.shape[1]
    for all_rows, slots in _batches(call, out, state, state_ids, cu_seqlens, max_seqlen):
        running = state[slots].contiguous()
        for rows in all_rows.split(CHUNK, dim=1):
            q, k, *others = (tensor[rows].float().transpose(1, 2).contiguous() for tensor in inputs)
            if normalize_qk:
                q, k = (t * (t.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for t in (q, k))
            outputs = _advance(running, q.repeat_interleave(group, 1), k.repeat_interleave(group, 1), *others)
            out[rows] = (scale * outputs).transpose(1, 2).to(out.dtype)
        state[slots] = running


def causal_conv1d(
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
    history, width = state.shape[2], weight.shape[1]
    for rows, slots in _batches(call, out, state, state_ids, cu_seqlens, len(x)):
        length = rows.shape[1]
        inputs = torch.cat([state[slots].mT, x[rows]], dim=1)
        sums = x.new_zeros((*rows.shape, x.shape[1]), dtype=torch.float32)
        if bias is not None:
            sums += bias
        for first, tap in enumerate(weight.float().unbind(1), start=history - width + 1):
            sums += inputs[:, first : first + length] * tap
        out[rows] = (torch.nn.functional.silu(sums) if activation else sums).to(out.dtype)
        state[slots] = inputs[:, length:].mT
