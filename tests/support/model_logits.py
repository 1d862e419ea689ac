"""Runs a small model through a cache, and judges its logits against a stock model's."""

import contextlib
from functools import partial
from unittest import mock

import torch
import transformers

from ex_kernels.transformers.layers.feed_forward import Experts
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


@contextlib.contextmanager
def recorded_routings(model):
    """The ids and weights of each call of experts. A hook on them would have the model run its own layers."""
    routings = []
    run, route_and_run = Experts.run, Experts.route_and_run

    def recording_run(experts, hidden, weights, ids):
        routings.append((ids.long().cpu(), weights.float().cpu()))
        return run(experts, hidden, weights, ids)

    def recording_route_and_run(experts, hidden, logits, renormalize):
        if experts.routes:
            shares, ids = logits.float().cpu().softmax(1).sort(descending=True, stable=True)
            weights, ids = shares[:, : experts.topk], ids[:, : experts.topk]
            routings.append((ids, weights / weights.sum(1, keepdim=True) if renormalize else weights))
        return route_and_run(experts, hidden, logits, renormalize)

    if any(layer._forward_pre_hooks for layer in model.get_decoder().layers):
        for experts in experts_of(model):
            experts.register_forward_pre_hook(
                lambda _, given: routings.append((given[1].cpu(), given[2].float().cpu()))
            )
    with mock.patch.multiple(Experts, run=recording_run, route_and_run=recording_route_and_run):
        yield routings


def copy_packed_values(model, stock):
    """Gives `stock` the values that the packed layers of `model` stand for."""
    for path, module in model.named_modules():
        if hasattr(module, "packed"):
            stock.get_submodule(path).weight.data.copy_(module.dequantize())
    for ours, theirs in zip(experts_of(model), experts_of(stock), strict=True):
        gate, up, down = (part.dequantize() for part in ours.projections())
        if theirs.is_transposed:  # and interleaved
            gate_up, down = torch.stack([gate, up], 2).flatten(1, 2).mT, down.mT
        else:
            gate_up = torch.cat([gate, up], 1)
        theirs.gate_up_proj.data.copy_(gate_up)
        theirs.down_proj.data.copy_(down)


def _logits_with(stock, routings):
    """Rounding can tip a token to another expert. So the stock model follows these routings, if most are its own."""
    gaps, routings = [], list(routings)

    def follow(scale, module, arguments):
        hidden, own_ids, own_weights = arguments
        ids, weights = routings.pop(0)
        blank = torch.zeros(len(hidden), module.num_experts)
        ours, theirs = blank.scatter(1, ids, weights / scale), blank.scatter(1, own_ids, own_weights.float())
        gaps.append((ours - theirs).norm(dim=1) / theirs.norm(dim=1))
        return hidden, ids, (weights / scale).to(own_weights.dtype)

    for block in stock.modules():
        if "experts" in block._modules:  # Laguna scales the experts' sum, and we their weights
            block.experts.register_forward_pre_hook(partial(follow, getattr(block, "routed_scaling_factor", 1)))
    logits = logits_in_chunks(stock, "dynamic")
    assert not gaps or torch.cat(gaps).quantile(0.7) < 0.03
    return logits


def assert_logits_match(model, stock, cache="dynamic", narrow_stock=None):
    """`stock` is in float32 on the CPU. Uses up the models, and returns the ops that `model` ran.

    Given `narrow_stock`, on the CPU in the dtype of `model`, the error must be about as small as that one's.
    """
    with recorded_routings(model) as routings, recorded_ops() as calls:
        logits = logits_in_chunks(model, cache)
    if model.dtype == torch.float32:
        assert worst_error(logits, logits_in_chunks(stock, "dynamic")) < 2e-5
        return calls
    answer = _logits_with(stock, routings)
    error = worst_error(logits, answer)
    if narrow_stock is None:
        assert error < 10 * torch.finfo(model.dtype).eps  # the torch tier gives up to 4
    else:
        theirs = _logits_with(narrow_stock, routings)
        assert (logits - answer).norm() < 1.5 * (theirs - answer).norm()  # the torch tier gives 0.5 to 0.95
        assert error < 3 * worst_error(theirs, answer) < 0.05
    return calls
