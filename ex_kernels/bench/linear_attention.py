"""Cases for the gated delta rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import ex_kernels
from ex_kernels.bench.attention import Heads
from ex_kernels.bench.case import Case, Peers, Unsuitable, over
from ex_kernels.bench.inputs import Source, cold_sets
from ex_kernels.linear_attention import MAX_HEAD_SIZE

CHUNK = 64


class Tokens(NamedTuple):
    """The arguments of `gated_delta_rule` that have a row for each token."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor


def _torch_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    state *= log_decay.exp()
    return q @ state.addcmul_(k.mT, beta * (v - k @ state))


def _torch_chunks(state: Tensor, *inputs: Tensor) -> Tensor:
    """All that does not depend on the state is computed for every chunk at once."""
    length = inputs[0].shape[2]
    q, k, v, log_decay, beta = (functional.pad(t, (0, 0, 0, -length % CHUNK)).unflatten(2, (-1, CHUNK)) for t in inputs)
    running = log_decay.cumsum(-2)
    between = (running - running.mT).tril().exp().tril()
    # Inverts I + L by doubling, since a graph cannot capture every solver. Random keys keep the powers of L small.
    power = -(beta * between * (k @ k.mT)).tril(-1)
    inverse = power + torch.eye(CHUNK, device=q.device)
    for _ in range(CHUNK.bit_length() - 2):
        power = power @ power
        inverse = inverse + inverse @ power
    targets, probes = inverse @ (beta * v), inverse @ (beta * running.exp() * k)
    scores, q, k = between * (q @ k.mT), q * running.exp(), k.mT * between[..., -1:, :]
    outputs = []
    for n in range(q.shape[2]):
        deltas = targets[:, :, n] - probes[:, :, n] @ state
        outputs.append(q[:, :, n] @ state + scores[:, :, n] @ deltas)
        state.mul_(running[:, :, n, -1:].exp()).add_(k[:, :, n] @ deltas)
    return torch.cat(outputs, dim=2)[:, :, :length]


def torch_delta_rule(tokens: Tokens, state: Tensor) -> Tensor:
    """For sequences of one length, with a state each."""
    batch, heads, size, _ = state.shape
    q, k, *others = (t.float().view(batch, -1, t.shape[1], t[0, 0].numel()).transpose(1, 2) for t in tokens)
    q, k = (functional.normalize(t, dim=-1).repeat_interleave(heads // t.shape[1], 1) for t in (q, k))
    out = (_torch_step if q.shape[2] == 1 else _torch_chunks)(state, q, k, *others)
    return (out * size**-0.5).transpose(1, 2).to(tokens.value.dtype)


def torch_peers(tokens: Tokens, states: Sequence[Tensor]) -> Peers:
    return {"torch": over(states, lambda state: torch_delta_rule(tokens, state))}


def delta_case(
    source: Source,
    batch: int,
    length: int,
    heads: Heads,
    dtype: torch.dtype,
    peers: Callable[[Tokens, Sequence[Tensor]], Peers] = torch_peers,
) -> Case:
    """The query heads of `heads` stand for the value heads, and its KV heads for the key heads."""
    if heads.size % 16 or heads.size > MAX_HEAD_SIZE:
        raise Unsuitable(f"the delta rule's head size is a multiple of 16 up to {MAX_HEAD_SIZE}")
    rows, shape = batch * length, (batch, heads.query, heads.size, heads.size)
    query, key, value = (source.normal(dtype, rows, count, heads.size) for count in (heads.kv, heads.kv, heads.query))
    tokens = Tokens(
        query,
        key,
        value,
        log_decay=-functional.softplus(source.normal(torch.float32, rows, heads.query) - 3),
        beta=source.normal(torch.float32, rows, heads.query).sigmoid(),
    )
    out, ids, offsets = (
        torch.empty_like(tokens.value),
        source.ints(range(batch)),
        source.ints(range(0, rows + 1, length)),
    )

    def ours(state: Tensor) -> Tensor:
        ex_kernels.gated_delta_rule(out, *tokens, state, ids, offsets, length, heads.size**-0.5)
        return out

    first = source.normal(torch.float32, *shape, scale=0.1)
    size = 2 * first.nbytes + out.nbytes + sum(tensor.nbytes for tensor in tokens)
    # A call changes its state, so each entrant has its own.
    own, theirs = ([first.clone() for _ in range(cold_sets(size))] for _ in range(2))
    return Case(size, 6 * out.numel() * heads.size, over(own, ours), peers(tokens, theirs))
