"""Runs a small model through a cache, and judges its logits against a stock model's."""

import torch
import transformers

from support.models import CACHE, padded_batch, recorded_ops

CHUNKS = (5, 1, 7, 1, 1)  # a prompt, a step, a second prompt that passes the window, and more steps
LENGTHS = (15, 11, 13)


@torch.no_grad()
def logits_in_chunks(model, cache):
    """The logits of the real tokens of a left-padded batch that is fed piece by piece."""
    ids, mask = padded_batch(model.device, LENGTHS).values()
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    past = (
        transformers.StaticCache(model.config, 24)
        if cache == "static"
        else transformers.DynamicCache(config=model.config)
    )
    logits, end = [], 0
    for count in CHUNKS:
        new, end = slice(end, end + count), end + count
        inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, new], CACHE: past}
        logits.append(model(ids[:, new], **inputs).logits)
    return torch.cat(logits, dim=1)[mask.bool()].float().cpu()


def worst_error(logits, answer):
    return ((logits - answer).norm(dim=1) / answer.norm(dim=1)).max()


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def _logits_with(stock, routings):
    """Rounding can tip a token to another expert. So the stock model follows these routings, if most are its own."""
    gaps = []

    def follow(module, arguments):
        hidden, *own = arguments
        given = routings.pop(0)
        ours, theirs = (torch.zeros(len(hidden), module.num_experts).scatter(1, *routing) for routing in (given, own))
        gaps.append((ours - theirs).norm(dim=1) / theirs.norm(dim=1))
        return hidden, *given

    for experts in experts_of(stock):
        experts.register_forward_pre_hook(follow)
    logits = logits_in_chunks(stock, "dynamic")
    assert torch.cat(gaps).quantile(0.7) < 0.03
    return logits


def assert_logits_match(model, stock, cache="dynamic"):
    """`stock` is in float32 on the CPU. Uses up both models, and returns the ops that `model` ran."""
    routings = []
    for experts in experts_of(model):
        experts.register_forward_pre_hook(lambda _, inputs: routings.append([t.cpu() for t in inputs[1:]]))
    with recorded_ops() as calls:
        logits = logits_in_chunks(model, cache)
    if model.dtype == torch.float32:
        assert worst_error(logits, logits_in_chunks(stock, "dynamic")) < 2e-5
    else:
        error = worst_error(logits, _logits_with(stock, routings)) / torch.finfo(model.dtype).eps
        assert error < 10, f"{error:.1f} epsilons"  # the torch tier gives up to 4
    return calls
