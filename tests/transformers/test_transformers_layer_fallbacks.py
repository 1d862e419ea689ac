"""What our layer would skip or get wrong runs the model's own layer, in the model's dtype, and one line says so."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

pytest.importorskip("transformers.models")

import transformers
from transformers.models.mixtral import modeling_mixtral

from ex_kernels.transformers import patch
from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.layers import binding
from ex_kernels.transformers.layers.decoder import find_decoder
from support.model_logits import worst_error
from support.models import CACHE, look, padded_batch, recorded_ops, tiny_model
from support.wrappers import tiny_wrapper

INPUTS = padded_batch(lengths=(9, 9))


@torch.no_grad()
def our_layers_in(model, stock, tolerance=2e-5, **inputs):
    """Compares the logits, and counts the attention layers that were ours."""
    with recorded_ops() as calls:
        logits = model(**INPUTS, **inputs).logits
    assert logits.dtype == model.dtype
    assert worst_error(logits.flatten(0, 1).float(), stock(**INPUTS).logits.flatten(0, 1)) < tolerance
    return calls["rotary_and_cache"]


def lines_on_layers(caplog):
    return [line for line in caplog.messages if "own layers" in line or "left the forward" in line]


class HalvedLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x) / 2


def halve_forward(module):
    module.forward = functools.partial(HalvedLinear.forward, copy.copy(module))
    module.forward.args[0].__class__ = HalvedLinear


CHANGES = {
    "has a hook": lambda layer: layer.mlp.down_proj.register_forward_hook(lambda module, args, out: out / 2),
    "a LlamaDecoderLayer has a hook": lambda layer: layer.register_forward_pre_hook(lambda module, args: args[0] / 2),
    "is replaced by a .*HalvedLinear": lambda layer: setattr(layer.self_attn.v_proj, "__class__", HalvedLinear),
    "a Linear is wrapped": lambda layer: halve_forward(layer.mlp.up_proj),
    "the scaling of a LlamaAttention was changed": lambda layer: setattr(layer.self_attn, "scaling", 0.5),
    "not those that the config describes": lambda layer: setattr(
        layer.mlp.up_proj, "bias", nn.Parameter(torch.ones(64))
    ),
}


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_layer_is_noticed(reason, patch_first, caplog):
    stock, model = tiny_model("llama"), tiny_model("llama")
    if patch_first:
        assert our_layers_in(patch(model), stock) == 2
    for each in (stock, model):
        CHANGES[reason](each.model.layers[1])
    if not patch_first:
        patch(model)
    assert our_layers_in(model, stock) == our_layers_in(model, stock) == 1
    assert len(lines_on_layers(caplog)) == 1
    with pytest.raises(Unsupported, match=reason):
        find_decoder(model)


def test_a_layer_is_ours_again_once_its_hook_is_gone():
    stock, model = tiny_model("llama"), tiny_model("llama")
    with model.model.layers[0].mlp.register_forward_pre_hook(look):
        assert our_layers_in(patch(model), stock) == 1
    assert our_layers_in(model, stock) == 2


def test_a_class_that_changes_after_patch(monkeypatch, caplog):
    stock, model = tiny_model("mixtral"), patch(tiny_model("mixtral"))
    own = modeling_mixtral.MixtralSparseMoeBlock.forward
    monkeypatch.setattr(
        modeling_mixtral.MixtralSparseMoeBlock, "forward", functools.wraps(own)(lambda self, x: own(self, x) / 2)
    )
    assert our_layers_in(model, stock) == 0
    assert "forward of a MixtralSparseMoeBlock is not the one that transformers has" in caplog.text


def test_the_trial_finds_a_function_that_changed(monkeypatch, caplog):
    monkeypatch.setattr(modeling_mixtral, "rotate_half", lambda x: x.flip(-1))
    assert our_layers_in(patch(tiny_model("mixtral")), tiny_model("mixtral")) == 0
    assert lines_on_layers(caplog) == [
        "ex_kernels left the forward of 2 MixtralDecoderLayer, because its own code gives another result for a trial "
        "input."
    ]


def test_the_trial_finds_a_cache_that_changed(monkeypatch, caplog):
    """Two signs that cancel in the model's own code, but not when ours goes on from its keys."""
    own = modeling_mixtral.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_mixtral, "apply_rotary_pos_emb", lambda *given: [-x for x in own(*given)])
    assert our_layers_in(patch(tiny_model("mixtral")), tiny_model("mixtral")) == 0
    assert "another result for a trial input" in lines_on_layers(caplog)[0]


def test_one_narrow_trial_serves_each_kind_of_layer(monkeypatch):
    tried, own = [], binding.try_layer
    monkeypatch.setattr(binding, "try_layer", lambda *given: tried.append(given[3]) or own(*given))
    model = tiny_model("gpt_oss", num_hidden_layers=6)
    state = torch.get_rng_state()
    find_decoder(patch(model).half())
    assert tried == [0, 1]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_text"])
def test_the_trial_ignores_torchs_defaults(family):
    model = tiny_model(family)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), torch.inference_mode():
            assert len(find_decoder(patch(model)).layers) == 2
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("place", ["layers.0", "layers.1", "layers.1.mlp", "layers.2", "norm"])
def test_a_hook_sees_the_models_dtype(device, place):
    stock = tiny_model("llama", num_hidden_layers=3)
    model, seen = patch(tiny_model("llama", device, torch.float16, num_hidden_layers=3)), []
    module = model.model.get_submodule(place)
    module.register_forward_hook(lambda module, args, out: seen.extend([args[0].dtype, out.dtype]))
    with torch.no_grad(), recorded_ops() as calls:
        logits = model(**padded_batch(device, (9, 9))).logits
        assert worst_error(logits.flatten(0, 1).float().cpu(), stock(**INPUTS).logits.flatten(0, 1)) < 0.01
    assert seen == [torch.float16] * 2
    assert calls["rotary_and_cache"] == (3 if place == "norm" else 2)


def test_a_foreign_module_between_layers_gets_the_models_dtype():
    class Wrapper(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, hidden, **options):
            assert hidden.dtype == torch.float16
            hidden = self.layer(hidden, **options)
            assert hidden.dtype == torch.float16
            return hidden

    model = patch(tiny_model("llama", dtype=torch.float16))
    model.model.layers[1] = Wrapper(model.model.layers[1])
    assert our_layers_in(model, tiny_model("llama"), 0.01) == 2
    with pytest.raises(Unsupported, match="not those that patch found"):
        find_decoder(model)


@pytest.mark.parametrize("trained", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_gradients_behind_frozen_layers(trained):
    stock, model = tiny_model("llama"), patch(tiny_model("llama", dtype=torch.float16))
    with recorded_ops() as calls:
        for each in (stock, model):
            each.requires_grad_(False).get_parameter(trained).requires_grad_(True)
            each(**INPUTS).logits.float().square().sum().backward()
    ours, theirs = (each.get_parameter(trained).grad.float() for each in (model, stock))
    assert (ours - theirs).norm() < 0.01 * theirs.norm()
    assert calls["rotary_and_cache"] == (2 if "norm" in trained else 1)


def test_gradients_of_a_cached_prefix():
    gradients = []
    for model in (tiny_model("llama"), patch(tiny_model("llama"))):
        prefix, cache = torch.linspace(-1, 1, 384).view(2, 2, 3, 32).requires_grad_(), transformers.DynamicCache()
        for layer in range(2):
            cache.update(prefix, prefix, layer)
        model.requires_grad_(False)(INPUTS["input_ids"], **{CACHE: cache}).logits.square().mean().backward()
        gradients.append(prefix.grad)
    torch.testing.assert_close(*gradients)


def test_recorded_outputs_have_the_models_dtype_and_leave_no_trace(caplog):
    stock, model = tiny_model("llama"), patch(tiny_model("llama", dtype=torch.float16))
    with torch.no_grad():
        states = model(**INPUTS, output_hidden_states=True).hidden_states
    assert [state.dtype for state in states] == [torch.float16] * 3
    assert our_layers_in(model, stock, 0.01) == 2
    assert lines_on_layers(caplog) == [
        "ex_kernels runs the model's own layers, because outputs from inside the layers were asked for."
    ]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.train(), "training mode"),
        (lambda model: model.set_attn_implementation("sdpa"), "attention is switched"),
        (lambda model: model.set_experts_implementation("eager"), "experts are switched"),
    ],
)
def test_the_users_choice_is_honoured(change, reason, caplog):
    model = patch(tiny_model("mixtral"))
    change(model)
    assert our_layers_in(model, tiny_model("mixtral")) == 0
    assert [reason in line for line in lines_on_layers(caplog)] == [True]


@pytest.mark.parametrize("name", ["", "model", "model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"])
def test_the_decoder_skips_no_hook_outside_the_layers(name):
    model = patch(tiny_model("llama"))
    with model.get_submodule(name).register_forward_pre_hook(look), pytest.raises(Unsupported, match="has a hook"):
        find_decoder(model)
    assert len(find_decoder(model).layers) == 2


def test_what_has_no_record_keeps_its_own_layers(caplog):
    for model in (tiny_model("cohere"), tiny_wrapper("mistral3")):
        with pytest.raises(Unsupported, match="not one of the families"):
            find_decoder(patch(model))
    assert "left the forward of 2 CohereDecoderLayer, because its model type is not one of the families" in caplog.text


def test_gemma_4_with_embeddings_for_each_layer(caplog):
    settings = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 96, "enable_moe_block": False}
    settings |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
    settings["layer_types"] = ["sliding_attention", "full_attention"] * 2
    stock, model = (tiny_model("gemma4_text", **settings) for _ in range(2))
    assert our_layers_in(patch(model), stock) == 0
    with torch.no_grad():
        torch.testing.assert_close(*(m(**INPUTS, logits_to_keep=3).logits for m in (model, stock)), atol=1e-4, rtol=0)
    assert ["it takes embeddings of its own" in line for line in lines_on_layers(caplog)] == [True]


def test_layers_under_accelerates_hooks_stay_ours():
    accelerate = pytest.importorskip("accelerate.hooks")
    stock = tiny_model("qwen3_moe")
    for patch_first in (True, False):
        model = patch(tiny_model("qwen3_moe")) if patch_first else tiny_model("qwen3_moe")
        accelerate.attach_execution_device_hook(model, torch.device("cpu"))
        assert our_layers_in(model if patch_first else patch(model), stock) == 2
        assert our_layers_in(copy.deepcopy(model), stock) == len(find_decoder(model).layers) == 2


def test_a_copy_of_one_layer_does_not_take_the_model_along():
    model = patch(tiny_model("llama", num_hidden_layers=4))
    assert len(pickle.dumps(model.model.layers[0])) < len(pickle.dumps(model)) / 3
    model.model.layers[2] = copy.deepcopy(model.model.layers[2])
    stock = tiny_model("llama", num_hidden_layers=4)
    assert our_layers_in(model.half(), stock, 0.01) == 3
    assert our_layers_in(patch(model), stock, 0.01) == 4


def test_deleting_the_model_frees_its_experts_at_once():
    model = patch(tiny_model("qwen3_moe"))
    assert our_layers_in(model, tiny_model("qwen3_moe")) == 2
    weights = [weakref.ref(layer.mlp.experts.down_proj) for layer in model.model.layers]
    gc.disable()
    try:
        del model
        assert [weight() for weight in weights] == [None, None]
    finally:
        gc.enable()
