"""Calls of `generate` on small models, and a stand-in for CUDA graphs on the CPU."""

import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ex_kernels.transformers import patch, release_memory
from ex_kernels.transformers.generation import capture, context, loop, pages, steps, workspace
from support import tier
from support.models import CACHE, padded_batch, tiny_model

STEPS = 9
SETTINGS = {"deepseek_v3": {"qk_rope_head_dim": 16}}
KINDS = ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text", "deepseek_v3"]  # full, sliding, delta rule and latent layers


class Tape(TorchDispatchMode):
    """Like a graph, it holds tensors and scalars, and none of the Python that chose them."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket.__name__ not in ("_local_scalar_dense", "item", "nonzero", "lift_fresh"), op
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | (kwargs or {})
        for argument in op._schema.arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = tree_leaves(given.get(argument.name))
                self.overwritten += [(tensor, tensor.clone()) for tensor in written if tensor is not None]
        result = op(*args, **kwargs or {})
        if "empty" not in op.name():
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        for op, args, kwargs, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


class TapeRecorder:
    def __init__(self, device):
        pass

    def capture(self, call):
        tape = Tape()
        try:
            with tape:
                return tape.replay, call()
        finally:
            while tape.overwritten:  # a capture runs nothing
                torch.Tensor.copy_(*tape.overwritten.pop())

    def forget(self):
        pass


class Watch:
    """Counts the calls that our loop took, and its captures and replays."""

    def __init__(self, monkeypatch):
        self.calls = self.captures = self.replays = 0
        for owner, method, name in (
            (loop.Generation, "run", "calls"),
            (steps._Graph, "__init__", "captures"),
            (steps._Graph, "__call__", "replays"),
        ):
            monkeypatch.setattr(owner, method, self._counted(getattr(owner, method), name))

    def _counted(self, method, name):
        def counted(*arguments):
            result = method(*arguments)
            setattr(self, name, getattr(self, name) + 1)
            return result

        return counted


def use_graphs(device, monkeypatch):
    """Real ones on a GPU, and tapes on the CPU."""
    if device.type == "cpu":
        monkeypatch.setattr(workspace, "Recorder", TapeRecorder)
        monkeypatch.setattr(capture, "check_devices", lambda devices, dtype: None)
        monkeypatch.setattr(loop, "kept_bytes", lambda devices: 2**30)
    elif tier(device) == "torch":
        pytest.skip("needs compiled kernels")


def shrink(monkeypatch):
    """A few tokens then cross pages, blocks of steps and bounds, and outgrow the pools. New pages hold NaN."""
    for module, name, value in (
        (pages, "PAGE_SIZE", 4), (pages, "MIN_PAGES", 1), (steps, "BLOCK_STEPS", 3), (context, "MIN_BOUND", 16),
    ):  # fmt: skip
        monkeypatch.setattr(module, name, value)
    allocate = pages.PagedCache._allocate

    def poisoned(cache, group, size, keep):
        kept = cache._size(group) if keep else 0
        allocate(cache, group, size, keep)
        for tensor in (tensor for index in group for tensor in cache.tensors[index]):
            tensor[kept:] = torch.nan

    monkeypatch.setattr(pages.PagedCache, "_allocate", poisoned)


@functools.cache
def stock_model(family):
    """In float32, on the CPU."""
    return tiny_model(family, **SETTINGS.get(family, {}))


def new_model(family, device, **settings):
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    return patch(tiny_model(family, device, dtype, **SETTINGS.get(family, {}) | settings))


_shared_model = functools.cache(new_model)


def our_model(family, device):
    """Shared between tests, which must not change it. It has kept nothing."""
    release_memory(model := _shared_model(family, device))
    return model


def generate(model, lengths=(11, 4, 9), **options):
    settings = {"max_new_tokens": STEPS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**padded_batch(model.device, lengths) | settings | options)


def assert_logits_close(ours, answer, dtype):
    """In 16 bits, a few tokens may go to another expert."""
    errors = (ours.float().cpu() - answer).norm(dim=-1) / answer.norm(dim=-1)
    assert errors.isfinite().all()
    if dtype == torch.float32:
        assert errors.max() < 5e-5
    else:
        assert errors.quantile(0.6) < 20 * torch.finfo(dtype).eps


def stock_logits(stock, sequences, mask):
    """Of one plain pass. `mask` is the prompts'."""
    mask = torch.nn.functional.pad(mask.cpu(), (0, sequences.shape[1] - mask.shape[1]), value=1)
    with torch.no_grad():
        return stock(sequences.cpu(), attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits


def assert_greedy(model, stock, lengths=(11, 4, 9), **options):
    """Each token is the largest of logits that are close to stock's."""
    result = generate(model, lengths, **options)
    width, logits = max(lengths), torch.stack(result.logits, 1)
    answer = stock_logits(stock, result.sequences, padded_batch(lengths=lengths)["attention_mask"])
    assert_logits_close(logits, answer[:, width - 1 : -1], model.dtype)
    assert logits.shape[1] == options.get("max_new_tokens", STEPS)
    assert torch.equal(logits.gather(2, result.sequences[:, width:, None])[..., 0], logits.amax(2))
    return result


def next_logits(model, sequences, mask, cache):
    """Those of a forward pass over the last column, from a copy of the cache."""
    mask = torch.nn.functional.pad(mask, (0, sequences.shape[1] - mask.shape[1]), value=1)
    inputs = {"attention_mask": mask, "position_ids": mask.sum(1, keepdim=True) - 1}
    with torch.no_grad():
        return model(sequences[:, -1:], **inputs, **{CACHE: copy.deepcopy(cache)}).logits[:, 0]
