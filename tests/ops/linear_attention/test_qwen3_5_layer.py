"""The three ops, put together, against transformers' own Qwen3.5 layer on the same weights."""

import copy

import pytest
import torch

import ex_kernels
from support import Maker, assert_rows_close
from support.linear_attention import batch

qwen = pytest.importorskip("transformers.models.qwen3_5_moe.modeling_qwen3_5_moe")

HIDDEN, KEY_HEADS, VALUE_HEADS, SIZE = 96, 2, 4, 128


def stock_layer(dtype):
    config = qwen.Qwen3_5MoeTextConfig(
        hidden_size=HIDDEN,
        num_hidden_layers=4,
        linear_num_key_heads=KEY_HEADS,
        linear_num_value_heads=VALUE_HEADS,
        linear_key_head_dim=SIZE,
        linear_value_head_dim=SIZE,
    )
    torch.manual_seed(0)
    layer = qwen.Qwen3_5MoeGatedDeltaNet(config, 0).requires_grad_(False)
    layer.A_log.copy_(torch.tensor([-6.0, -3.0, -1.0, 2.0]))  # from a long memory to none
    layer.norm.weight.uniform_(0.5, 1.5)
    return layer.to(dtype)


def our_forward(layer, hidden, conv_state, state, sequences):
    projected, tokens = layer.in_proj_qkv(hidden), len(hidden)
    mixed = torch.empty_like(projected)
    ex_kernels.causal_conv1d(mixed, projected, layer.conv1d.weight[:, 0], None, conv_state, **sequences)
    q, k, v = mixed.view(tokens, -1, SIZE).split([KEY_HEADS, KEY_HEADS, VALUE_HEADS], dim=1)
    rate = torch.nn.functional.softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
    gates = -layer.A_log.float().exp() * rate, layer.in_proj_b(hidden).sigmoid()
    out = torch.empty_like(v)
    ex_kernels.gated_delta_rule(out, q, k, v, *gates, state, **sequences, max_seqlen=tokens, scale=SIZE**-0.5)
    gate = layer.in_proj_z(hidden).view_as(out)
    ex_kernels.gated_rms_norm(out, out, gate, layer.norm.weight, layer.norm.variance_epsilon)
    return layer.out_proj(out.flatten(1))


def test_two_sequences_from_prefill_through_a_mixed_batch_to_decode(device, matrix_dtype):
    make, stock = Maker(device, matrix_dtype), stock_layer(matrix_dtype)
    layer, steps = copy.deepcopy(stock).to(device), [(90, 0), (1, 37), (1, 1), (20, 1), (1, 1)]
    prompts = [make.normal(sum(lengths), HIDDEN) for lengths in zip(*steps, strict=True)]
    conv_state = make.full(0, 3, layer.conv_dim, 4)
    state = make.full(0, 3, VALUE_HEADS, SIZE, SIZE, dtype=torch.float32)
    pieces = [prompt.split(lengths) for prompt, lengths in zip(prompts, zip(*steps, strict=True), strict=True)]
    outputs = [
        our_forward(layer, torch.cat(hidden), conv_state, state, batch(make, lengths)).split(lengths)
        for lengths, *hidden in zip(steps, *pieces, strict=True)
    ]
    for prompt, own in zip(prompts, zip(*outputs, strict=True), strict=True):
        answer = copy.deepcopy(stock).double()(prompt.cpu().double()[None])[0]
        # transformers sums its decays in float32 whatever the layer's dtype, which bounds how well it can agree.
        floor = 30 if matrix_dtype == torch.float32 else 2
        assert_rows_close(torch.cat(own), answer, plain=stock(prompt.cpu()[None])[0], floor=floor)
