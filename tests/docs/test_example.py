"""The example's prefill and decode against the same layer in plain float64 PyTorch, run on whole sequences."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from support import Maker, assert_rows_close

PATH = str(Path(__file__).parents[2] / "examples" / "decoder_layer.py")


@pytest.fixture
def example():
    return SimpleNamespace(**runpy.run_path(PATH))


def plain_layer(example, layer, hidden):
    """The output, and how far each token's last chosen expert is ahead of the first one left out."""
    weights = SimpleNamespace(**{name: tensor.cpu().double() for name, tensor in vars(layer).items()})
    hidden, size = hidden.cpu().double(), example.HEAD_SIZE

    def norm(x, gain):
        return x * (x.square().mean(-1, keepdim=True) + example.EPS).rsqrt() * gain

    def rotate(x):
        angles = torch.arange(len(hidden))[:, None] / example.ROPE_BASE ** (torch.arange(0, size, 2).double() / size)
        turned = torch.complex(*x.chunk(2, dim=-1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    heads = (norm(hidden, weights.attention_norm) @ weights.qkv.T).unflatten(1, (-1, size)).transpose(0, 1)
    query, key, value = heads.split([example.HEADS, example.KV_HEADS, example.KV_HEADS])
    query, key = rotate(norm(query, weights.query_norm)), rotate(norm(key, weights.key_norm))
    key, value = (t.repeat_interleave(example.HEADS // example.KV_HEADS, dim=0) for t in (key, value))
    attended = scaled_dot_product_attention(query, key, value, is_causal=True)
    residual = hidden + attended.transpose(0, 1).flatten(1) @ weights.output.T

    x, k = norm(residual, weights.expert_norm), example.TOP_K
    logits, experts = (x @ weights.router.T).sort(descending=True)
    gate, up = (x @ weights.w13.mT).chunk(2, dim=-1)
    chosen = ((silu(gate) * up) @ weights.w2.mT)[experts[:, :k], torch.arange(len(x))[:, None]]
    return residual + (logits[:, :k, None].softmax(1) * chosen).sum(1), logits[:, k - 1] - logits[:, k]


def test_prefill_then_decode_matches_plain_pytorch(device, example):
    torch.manual_seed(0)
    make, lengths = Maker(device, torch.float16 if device.type == "cuda" else torch.float32), (70, 5, 31)
    layer = example.DecoderLayer(len(lengths), device, make.dtype)
    layer.key_cache.fill_(torch.nan)
    layer.value_cache.fill_(torch.nan)
    prompts, steps = [make.normal(n, example.HIDDEN) for n in lengths], make.normal(20, len(lengths), example.HIDDEN)
    prefilled, decoded = example.run(layer, prompts, steps)
    for b, prompt_output in enumerate(prefilled.split(lengths)):
        answer, lead = plain_layer(example, layer, torch.cat([prompts[b], steps[:, b]]))
        clear = lead > 0.01  # in a near tie, rounding may choose the other expert
        assert clear.float().mean() > 0.85
        assert_rows_close(torch.cat([prompt_output, decoded[:, b]]).half().cpu()[clear], answer[clear], floor=2.0)


def test_it_runs_as_a_script(capsys):
    runpy.run_path(PATH, run_name="__main__")
    assert capsys.readouterr().out.startswith("Prefilled 106 tokens and decoded 20 steps on the ")
