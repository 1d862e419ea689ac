"""Calls of the gated delta rule, and its recurrence in float64."""

from itertools import accumulate, pairwise

import torch

import ex_kernels

TOKEN_INPUTS = ("query", "key", "value", "log_decay", "beta")


def batch(make, lengths, ids=None):
    """By default the slots go backwards, and the first is spare."""
    ids = range(len(lengths), 0, -1) if ids is None else ids
    return {"state_ids": make.ints(list(ids)), "cu_seqlens": make.ints([0, *accumulate(lengths)])}


def sequences(arguments):
    """Each one's slot and rows."""
    return zip(arguments["state_ids"].tolist(), pairwise(arguments["cu_seqlens"].tolist()), strict=True)


def delta_arguments(make, lengths, heads=(1, 2), sizes=(128, 128), ids=None):
    tokens, (key_heads, value_heads), (key_size, value_size) = sum(lengths), heads, sizes
    return batch(make, lengths, ids) | {
        "query": make.normal(tokens, key_heads, key_size),
        "key": make.normal(tokens, key_heads, key_size),
        "value": make.normal(tokens, value_heads, value_size),
        "log_decay": -make.normal(tokens, value_heads, scale=0.05, dtype=torch.float32).abs(),
        "beta": make.normal(tokens, value_heads, dtype=torch.float32).sigmoid(),
        "state": make.normal(len(lengths) + 1, value_heads, key_size, value_size, scale=0.3, dtype=torch.float32),
        "max_seqlen": max(lengths, default=0),
        "scale": key_size**-0.5,
    }


def run_delta_rule(arguments):
    """The output and the new states. The arguments stay as they are."""
    out, state = torch.full_like(arguments["value"], torch.nan), arguments["state"].clone()
    ex_kernels.gated_delta_rule(out, **arguments | {"state": state})
    return out, state


def recurrence(arguments):
    """The same from the definition, on the CPU."""
    q, k, v, log_decay, beta = (arguments[name].cpu().double() for name in TOKEN_INPUTS)
    if "a_log" in arguments:
        a_log, dt_bias = (arguments[name].cpu().double() for name in ("a_log", "dt_bias"))
        log_decay, beta = -a_log.exp() * torch.nn.functional.softplus(log_decay + dt_bias), beta.sigmoid()
    if arguments.get("normalize_qk", True):
        q, k = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (q, k))
    q, k = (t.repeat_interleave(v.shape[1] // t.shape[1], 1)[:, :, None] for t in (q, k))
    decay, beta, v = log_decay.exp()[..., None, None], beta[..., None, None], v[:, :, None]
    out, states = torch.zeros_like(v), arguments["state"].cpu().double()
    for slot, (begin, end) in sequences(arguments):
        for t in range(begin, end) if slot >= 0 else ():
            state = states[slot].mul_(decay[t])
            state.addcmul_(k[t].mT, beta[t] * (v[t] - k[t] @ state))
            out[t] = q[t] @ state
    return arguments["scale"] * out[:, :, 0], states
