"""Float64 answers for routing and the expert layer. They share nothing with the product."""

import math

import torch


def route(logits, topk, renormalize=True):
    """Picks the first largest logit, k times over."""
    values = logits.double().nan_to_num(nan=-math.inf, posinf=math.inf, neginf=-math.inf)
    experts = values.shape[1]
    columns = torch.arange(experts, device=values.device).expand_as(values)
    free, picks = torch.ones_like(values, dtype=torch.bool), []
    for _ in range(topk):
        best = values.masked_fill(~free, -math.inf).amax(1, keepdim=True)
        picks.append(columns.masked_fill(~(free & (values == best)), experts).amin(1))
        free &= columns != picks[-1][:, None]
    ids, best = torch.stack(picks, 1), values.amax(1, keepdim=True)
    mass = torch.where(best == math.inf, (values == math.inf).double(), (values - best).exp())
    chosen = mass.gather(1, ids)
    weights = chosen / (chosen if renormalize else mass).sum(1, keepdim=True)
    return weights.masked_fill(best == -math.inf, 0), ids.int()


def slots_by_expert(ids, experts):
    groups = [[] for _ in range(experts)]
    for slot, expert in enumerate(ids.flatten().tolist()):
        if 0 <= expert < experts:
            groups[expert].append(slot)
    return groups


def gated(x, activation="silu", alpha=1.0, limit=0.0, up_offset=0.0):
    if activation == "relu2":
        return x.clamp(min=0) ** 2
    gate, up = x.chunk(2, -1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "silu":
        share = 1 / (1 + (-alpha * gate).exp())
    elif activation == "gelu":
        share = torch.erfc(-gate / math.sqrt(2)) / 2
    else:
        share = (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2
    return gate * share * (up + up_offset)


def expert_layer(hidden, topk_weights, topk_ids, w13, w2, w13_bias=None, w2_bias=None, **gating):
    """The exact layer, and the layer as plain PyTorch gives it: rounded to the dtype after each step."""
    (tokens, topk), width = topk_ids.shape, hidden.shape[1]
    groups = slots_by_expert(topk_ids, len(w13))
    order = torch.tensor([slot for group in groups for slot in group], dtype=torch.long, device=hidden.device)
    rows, scales = hidden.double()[order // topk], topk_weights.double().flatten()[order, None]

    def multiply(x, weights, bias):
        parts = zip(x.split([len(group) for group in groups]), weights, strict=True)
        y = torch.cat([x.new_zeros(0, weights.shape[1])] + [part @ w.double().T for part, w in parts if len(part)])
        return y if bias is None else y + bias.double()[topk_ids.flatten()[order].long()]

    def finish(gate_and_up, narrow):
        outputs = rows.new_zeros(tokens * topk, width)
        outputs[order] = narrow(narrow(multiply(narrow(gated(narrow(gate_and_up), **gating)), w2, w2_bias)) * scales)
        return narrow(outputs.view(tokens, topk, width).sum(1))

    gate_and_up = multiply(rows, w13, w13_bias)
    return finish(gate_and_up, lambda x: x), finish(gate_and_up, lambda x: x.to(hidden.dtype).double())
