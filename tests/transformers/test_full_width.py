"""At published models' widths, our logits are as close to stock's float32 as stock's own 16-bit ones are."""

import copy

import pytest
import torch

pytest.importorskip("transformers.models")

from transformers import AutoConfig, AutoModelForCausalLM

from ex_kernels.transformers import patch
from ex_kernels.transformers.layers.decoder import find_decoder
from support import matrix_dtypes
from support.model_logits import copy_packed_values

QWEN3 = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "norm_topk_prob": True}
MODELS = {
    "qwen3_moe": (QWEN3, torch.float16, "int4"),
    "qwen3_5_moe_text": ({}, torch.bfloat16, "int4"),
    "gpt_oss": ({"num_local_experts": 32}, torch.bfloat16, "mxfp4"),
}
VOCABULARY, PROMPT, STEPS = 8192, 200, 48  # the prompt passes gpt-oss's window


def random_model(family, settings, dtype, device):
    config = AutoConfig.for_model(family, **settings, num_hidden_layers=4, vocab_size=VOCABULARY, eos_token_id=None)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager").eval()
    model.model.embed_tokens.weight.normal_()
    for name, parameter in model.named_parameters():
        if name.endswith(("gate.weight", "router.weight")):
            parameter.normal_(0, parameter.shape[1] ** -0.5)
    return model


def typical_error(logits, answer):
    """The median, because in any 16-bit run a near tie sends a few tokens to another expert."""
    return ((logits.float() - answer).norm(dim=-1) / answer.norm(dim=-1)).median().item()


@pytest.mark.huge
@pytest.mark.parametrize("family", MODELS)
@torch.no_grad()
def test_logits(cuda, family):
    if torch.cuda.mem_get_info(cuda)[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    settings, dtype, format = MODELS[family]
    stock = random_model(family, settings, dtype if dtype in matrix_dtypes(cuda) else torch.float16, cuda)
    model = patch(copy.deepcopy(stock), quantize=format)
    find_decoder(model)
    copy_packed_values(model, stock)
    ids = torch.randint(VOCABULARY, (2, PROMPT), device=cuda)
    ours = model.generate(ids, max_new_tokens=STEPS, do_sample=False, output_logits=True, return_dict_in_generate=True)
    fed = ours.sequences[:, :-1]
    stock.set_experts_implementation("eager")
    narrow, answer = stock(fed).logits, stock.float()(fed).logits
    for name, logits, rows in (
        ("prefill", model(fed).logits, slice(None)),
        ("decode", torch.stack(ours.logits, 1), slice(PROMPT - 1, None)),
    ):
        errors = [typical_error(each, answer[:, rows]) for each in (logits, narrow[:, rows])]
        flips = [(each.argmax(2) != answer[:, rows].argmax(2)).float().mean() for each in (logits, narrow[:, rows])]
        print(f"{name}: error {errors[0]:.2e}, stock's {errors[1]:.2e}", end="; ")
        print(f"another best token in {flips[0]:.1%}, stock's {flips[1]:.1%}")
        assert errors[0] <= errors[1] < 0.2
