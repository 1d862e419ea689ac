"""Decoding through latent_attention gives what transformers' own DeepSeek-V3 layer gives on the same weights."""

import pytest
import torch

import ex_kernels
from support import Maker, assert_rows_close

deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
RANK, ROTARY, PLAIN, VALUE, PAGE = 512, 64, 128, 128, 16
LENGTHS = (70, 1, 33)


def stock(layer, rotary, hidden):
    """The last token's output."""
    return layer(hidden[None], rotary(hidden, torch.arange(len(hidden), device=hidden.device)[None]), None)[0][0, -1]


def ours(layer, rotary, sequences, make):
    lengths, heads = make.ints(LENGTHS), layer.num_heads
    tables = make.permutation(15).view(3, 5)
    angles = torch.arange(max(LENGTHS), device=make.device)[:, None] * rotary.inv_freq
    turns, is_neox = torch.cat([angles.cos(), angles.sin()], 1), not layer.config.rope_interleave
    cache = make.output(15, PAGE, RANK + ROTARY)
    for hidden, table in zip(sequences, tables, strict=True):
        rows, positions = layer.kv_a_proj_with_mqa(hidden), torch.arange(len(hidden), device=make.device)
        norm = layer.kv_a_layernorm
        ex_kernels.rms_norm(rows[:, :RANK], rows[:, :RANK], norm.weight, norm.variance_epsilon)
        ex_kernels.rotary_embedding(positions, rows[:, RANK:], None, ROTARY, turns, is_neox)
        ex_kernels.write_cache(rows[:, None], cache[:, None], table[positions // PAGE] * PAGE + positions % PAGE)

    last = torch.stack([hidden[-1] for hidden in sequences])
    query = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(last))).unflatten(1, (heads, -1))
    ex_kernels.rotary_embedding(lengths - 1, query[..., PLAIN:], None, ROTARY, turns, is_neox)
    to_keys, to_values = layer.kv_b_proj.weight.view(heads, PLAIN + VALUE, RANK).split([PLAIN, VALUE], 1)
    query = torch.cat([torch.einsum("bhd,hdr->bhr", query[..., :PLAIN], to_keys), query[..., PLAIN:]], 2)
    out = make.output(3, heads, RANK)
    ex_kernels.latent_attention(out, query, cache, tables, lengths, max(LENGTHS), layer.scaling)
    return layer.o_proj(torch.einsum("bhr,hdr->bhd", out, to_values).flatten(1))


@pytest.mark.parametrize(("heads", "interleave"), [(4, True), (40, False)])
@torch.no_grad()
def test_against_the_layer(device, matrix_dtype, heads, interleave):
    config = deepseek.DeepseekV3Config(
        hidden_size=64, num_attention_heads=heads, num_key_value_heads=heads, q_lora_rank=32, kv_lora_rank=RANK,
        qk_rope_head_dim=ROTARY, qk_nope_head_dim=PLAIN, v_head_dim=VALUE, rope_interleave=interleave,
        attn_implementation="eager",
    )  # fmt: skip
    make = Maker(device, matrix_dtype)
    layer = deepseek.DeepseekV3Attention(config, 0).to(device, matrix_dtype)
    rotary = deepseek.DeepseekV3RotaryEmbedding(config).to(device)
    for weight in layer.parameters():
        weight.copy_(make.normal(*weight.shape, scale=weight.shape[1] ** -0.5 if weight.dim() == 2 else 1))
    sequences = [make.normal(length, 64) for length in LENGTHS]
    result = ours(layer, rotary, sequences, make)
    layer.double()
    assert_rows_close(result, torch.stack([stock(layer, rotary, hidden.double()) for hidden in sequences]), floor=3)
