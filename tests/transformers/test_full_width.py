"""At published models' widths, our logits are as close to stock's float32 as stock's own 16-bit ones are.

In any 16-bit run near ties send some tokens to another expert, and attention spreads that to all later tokens. It
outweighs the arithmetic's error, and is a matter of luck. So stock follows our choices, which must be near ties.
"""

import contextlib
import copy
from functools import partial

import pytest
import torch

pytest.importorskip("transformers.models")

from transformers import AutoConfig, AutoModelForCausalLM

from ex_kernels.transformers import patch
from ex_kernels.transformers.layers.decoder import find_decoder
from support import matrix_dtypes
from support.model_logits import copy_packed_values, recorded_routings, worst_error

QWEN3 = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "norm_topk_prob": True}
MODELS = {
    "qwen3_moe": (QWEN3, torch.float16, "int4"),
    "qwen3_5_moe_text": ({}, torch.bfloat16, "int4"),
    "gpt_oss": ({"num_local_experts": 32}, torch.bfloat16, "mxfp4"),
}
LAYERS, VOCABULARY, BATCH, PROMPT, STEPS = 4, 8192, 2, 200, 48  # the prompt passes gpt-oss's window


def random_model(family, settings, dtype, device):
    sizes = {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    config = AutoConfig.for_model(family, **settings, **sizes, eos_token_id=None)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager").eval()
    model.model.embed_tokens.weight.normal_()
    for name, parameter in model.named_parameters():
        if name.endswith(("gate.weight", "router.weight")):
            parameter.normal_(0, parameter.shape[1] ** -0.5)
    return model


def choices_of(routings):
    """For each layer, the experts' ids `[sequence, token, slot]` of all its calls."""
    calls = [ids.unflatten(0, (BATCH, -1)) for ids, _ in routings]
    return [torch.cat(calls[layer::LAYERS], 1) for layer in range(LAYERS)]


def prefilled(model, ids):
    with recorded_routings(model) as routings:
        return model(ids).logits, choices_of(routings)


def decoded(model, prompts):
    """The tokens that were fed, and the logits and choices that they gave."""
    generate = partial(
        model.generate, prompts, max_new_tokens=STEPS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    result = generate()
    with recorded_routings(model) as routings:  # which sees nothing in a graph
        assert torch.equal(torch.stack(generate(disable_compile=True).logits), torch.stack(result.logits))
    return result.sequences[:, :-1], torch.stack(result.logits, 1), choices_of(routings)


def following(stock, ids, choices):
    """Stock's logits with these experts and its own weights for them, and the most by which it preferred another."""
    margins = []

    def follow(chosen, router, arguments, output):
        scores, own_weights, own_ids = output
        experts = own_ids.unflatten(0, (BATCH, -1)).clone()
        experts[:, -chosen.shape[1] :] = chosen  # generate's last layer skips the prompt
        experts = experts.flatten(0, 1)
        taken = scores.float().gather(1, experts)
        margins.append((scores.scatter(1, experts, -torch.inf).amax(1) - taken.amin(1)).max().item())
        return scores, taken.softmax(1).to(own_weights.dtype), experts

    routers = [module for name, module in stock.named_modules() if name.endswith((".gate", ".router"))]
    with contextlib.ExitStack() as hooks:
        for router, chosen in zip(routers, choices, strict=True):
            hooks.enter_context(router.register_forward_hook(partial(follow, chosen)))
        return stock(ids).logits, max(margins)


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
    stock.set_experts_implementation("eager")
    fed, *decode = decoded(model, torch.randint(VOCABULARY, (BATCH, PROMPT), device=cuda))
    runs = {"prefill": prefilled(model, fed), "decode": decode}
    narrow = {name: following(stock, fed, choices)[0] for name, (_, choices) in runs.items()}
    stock.float()
    for name, (logits, choices) in runs.items():
        wide, margin = following(stock, fed, choices)
        ours, theirs, answer = (x[:, -logits.shape[1] :].flatten(0, 1).float() for x in (logits, narrow[name], wide))
        error, stock_error = ((each - answer).norm() / answer.norm() for each in (ours, theirs))
        worst, stock_worst = (worst_error(each, answer) for each in (ours, theirs))
        print(f"{name}: error {error:.2e}, stock's {stock_error:.2e}", end="; ")
        print(f"worst row {worst:.2e}, stock's {stock_worst:.2e}; routing margin {margin:.2e}")
        assert error <= stock_error < 0.2
        assert worst < 1.5 * stock_worst
        assert margin < 10 * stock_error  # the router's scores have unit variance
