"""Our own decoder layers give stock transformers' logits and tokens, in each family."""

import contextlib
import copy
import functools
import logging

import pytest
import torch

pytest.importorskip("transformers.models")

from torch.utils._python_dispatch import TorchDispatchMode

from ex_kernels.transformers import families, load, patch
from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.layers.batch import Batch, Pages, Slots, States
from ex_kernels.transformers.layers.decoder import find_decoder
from ex_kernels.transformers.layers.layer import Layer
from support.model_logits import CHUNKS, assert_logits_match, copy_packed_values, logits_in_chunks, worst_error
from support.models import FAMILIES, RELATIVES, WINDOW, padded_batch, tiny_model
from support.wrappers import tiny_wrapper

WRAPPERS = [name for family in families.FAMILIES.values() for name in family.wrappers]
MODELS = [*FAMILIES, *RELATIVES, *WRAPPERS]
STEPS = 4  # after a prompt of 5, which passes the window
KINDS = ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text", "deepseek_v3"]  # full, sliding, delta rule and latent layers
SETTINGS = {
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "gemma2": {"final_logit_softcapping": 5.0},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": WINDOW},
}


@functools.cache
def _original(name):
    if name not in WRAPPERS:
        return tiny_model(name, **SETTINGS.get(name, {}))
    model = tiny_wrapper(name)
    model.set_attn_implementation("eager")
    return model


def new_model(name, device="cpu", dtype=torch.float32):
    """Only the weights change their dtype, as when a checkpoint is loaded."""
    model = copy.deepcopy(_original(name)).to(device)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


@functools.cache
def patched(name):
    """Shared between tests, which must not change it."""
    return patch(new_model(name))


@pytest.fixture
def layer_calls(monkeypatch):
    """The index of each of our layers that ran, in a trial too."""
    calls, run = [], Layer.__call__

    def counted(layer, residual, batch):
        calls.append(layer.index)
        return run(layer, residual, batch)

    monkeypatch.setattr(Layer, "__call__", counted)
    return calls


def warnings_of(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "ex_kernels.transformers" and r.levelno > logging.INFO]


def test_every_family_is_tested():
    assert {_original(name).config.get_text_config().model_type for name in MODELS} == set(families.FAMILIES)


@pytest.mark.parametrize(
    ("name", "cache"), [*((name, "dynamic") for name in MODELS), *((name, "static") for name in KINDS)]
)
def test_logits_match(name, cache, layer_calls, caplog):
    model = patched(name)
    layer_calls.clear()
    assert_logits_match(model, _original(name), cache)
    assert layer_calls == [0, 1] * len(CHUNKS)
    assert name in WRAPPERS or not warnings_of(caplog)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("gemma4", "qwen3_5", "qwen3_5_moe")])
def test_float16_is_as_close_as_stocks(device, name, layer_calls):
    if device.type == "cpu" and name not in (*KINDS, "gemma4_text", "laguna", "phimoe"):
        pytest.skip("its dtypes take the paths of another family")
    model = patch(new_model(name, device, torch.float16))
    layer_calls.clear()
    assert_logits_match(model, new_model(name), narrow_stock=new_model(name, dtype=torch.float16))
    assert layer_calls == [0, 1] * len(CHUNKS)


def generated(model, **options):
    settings = {
        "max_new_tokens": STEPS,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return model.generate(**padded_batch(lengths=(5, 2)), **settings, **options)


def assert_same_generation(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    assert worst_error(torch.cat(ours.logits), torch.cat(theirs.logits)) < 2e-5


@pytest.mark.parametrize("name", MODELS)
def test_generation_past_the_window(name, layer_calls):
    """A logits processor of the user's has transformers' loop run. Without it, `Decoder` serves our own."""
    model, answer = patched(name), generated(_original(name))
    find_decoder(model)
    for options in ({"logits_processor": [lambda ids, scores: scores]}, {}):
        layer_calls.clear()
        assert_same_generation(generated(model, **options), answer)
        assert layer_calls.count(1) >= STEPS


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"use_cache": False}], ids=str)
@pytest.mark.parametrize("name", KINDS)
def test_other_ways_to_generate(name, options, layer_calls):
    model = patched(name)
    layer_calls.clear()
    assert_same_generation(generated(model, **options), generated(_original(name), **options))
    assert layer_calls == [0, 1] * (STEPS)


def test_assisted_decoding_crops_the_cache(layer_calls):
    model, ids = patched("qwen3_moe"), padded_batch(lengths=(4,))["input_ids"].repeat(1, 3)
    layer_calls.clear()
    tokens = model.generate(ids, max_new_tokens=6, do_sample=False, prompt_lookup_num_tokens=3)
    assert torch.equal(tokens, _original("qwen3_moe").generate(ids, max_new_tokens=6, do_sample=False))
    assert layer_calls


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("qwen3_moe", "int4"), ("qwen3_5_moe_text", "int8"), ("gpt_oss", "mxfp4"), ("deepseek_v3", "fp8"),
        ("phi3", "nvfp4"), ("gemma4_text", "int4"),
    ],
)  # fmt: skip
def test_packed_models(device, name, format, layer_calls):
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    model, stock = patch(new_model(name, device, dtype), quantize=format), new_model(name)
    copy_packed_values(model, stock)
    layer_calls.clear()
    assert_logits_match(model, stock)
    assert layer_calls == [0, 1] * len(CHUNKS)


class _Launches(TorchDispatchMode):
    """Every op that does more than make a view or take memory."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.name():
            self.ops.append(op.name().removeprefix("ex::"))
        return op(*args, **kwargs or {})


class _OnePage:
    """A `Past` for a first token, whose tensors all exist before the layer runs."""

    def __init__(self, layer):
        self.zero, self.one = torch.arange(2).split(1)
        if layer.mixer.rotary is None:
            channels, width, *sizes = layer.memory
            self.held = torch.zeros(1, channels, width, dtype=layer.dtype), torch.zeros(1, *sizes)
        else:
            self.held = torch.zeros(2, 1, layer.memory.heads, 16, layer.memory.key_size, dtype=layer.dtype).unbind()

    def append(self, layer, key, value, prepare):
        prepare(Slots(*self.held, self.zero))
        return Pages(*self.held, self.zero[None], self.one, None, 16)

    def states(self, layer, memory):
        return contextlib.nullcontext(States(*self.held, self.zero))


ATTEND = ["fused_norm_linear", "rotary_and_cache", "paged_attention"]
ROUTE = ["fused_norm_linear", "fused_moe_forward_quantized"]
DELTA = ["fused_norm_linear", "causal_conv1d", "gated_delta_rule"]
GATED = ["fused_gated_linear"]


@pytest.mark.parametrize(
    ("name", "launches"),
    [
        ("qwen3_moe", [*ATTEND, "linear", *ROUTE] * 2),
        ("gpt_oss", [*ATTEND, "linear", *ROUTE] * 2),
        ("qwen3_5_moe_text", [*DELTA, *GATED, *ROUTE, *GATED, *ATTEND, *GATED, *ROUTE, *GATED]),
    ],
)
def test_a_step_launches_only_our_kernels(name, launches, tmp_path):
    patch(new_model(name), int4=True, group_size=32).save_pretrained(tmp_path)
    decoder = find_decoder(load(tmp_path, dtype=torch.float16))
    zero, angles = torch.zeros(1, dtype=torch.int32), decoder.angles(4, 1, decoder.embed_device)
    batches = [Batch(torch.arange(2), 1, zero, angles, _OnePage(layer)) for layer in decoder.layers]
    with torch.no_grad():
        residual = decoder.embed(torch.tensor([5]))
        with _Launches() as seen:
            for layer, batch in zip(decoder.layers, batches, strict=True):
                residual = layer(residual, batch)
            logits = decoder.logits(residual)
    assert seen.ops == [*launches, "fused_norm_linear"]
    assert logits.isfinite().all()


def test_a_residual_that_float16_cannot_hold(device):
    stock, model = new_model("gpt_oss"), new_model("gpt_oss", device, torch.float16)
    for layer in (*stock.model.layers, *model.model.layers):
        layer.mlp.experts.down_proj_bias.data[:, 3] = 40960
    answer = logits_in_chunks(stock, "dynamic")
    assert not logits_in_chunks(model, "dynamic").isfinite().any()
    assert worst_error(logits_in_chunks(patch(model), "dynamic"), answer) < 2e-3
    first = model.generate(**padded_batch(device), max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    with torch.no_grad():
        assert worst_error(first.logits[0].cpu(), stock(**padded_batch()).logits[:, -1]) < 2e-3


def rope(kind, **more):
    settings = {"rope_type": kind, "rope_theta": 1e4, "factor": 2.0, **more}
    return {"rope_parameters": settings, "max_position_embeddings": 16 if kind == "dynamic" else 32}


LONG = {"short_factor": [1.0] * 16, "long_factor": [3.0] * 16, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("settings", "served", "refused"),
    [
        (rope("yarn", original_max_position_embeddings=16), [(16, 3), (30, 3)], []),
        (rope("dynamic"), [(16, 3)], [(17, 3), (30, 20)]),
        (rope("longrope", **LONG), [(16, 3), (30, 17)], [(17, 16)]),
    ],
    ids=["yarn", "dynamic", "longrope"],
)
def test_angles_are_those_of_the_whole_call(settings, served, refused):
    model = patch(tiny_model("llama", **settings))
    decoder = find_decoder(model)
    before = decoder.fingerprint()
    for length, shortest in served:
        cos, sin = model.model.rotary_emb(torch.zeros(1), torch.arange(shortest)[None])
        table = decoder.angles(length, shortest, model.device)[""]
        torch.testing.assert_close(table[:shortest], torch.cat([cos[0, :, :16], sin[0, :, :16]], 1))
        assert len(table) == length
    keys = {decoder.angles_key(*sizes) for sizes in served}
    assert len(keys) == (2 if "long_factor" in settings["rope_parameters"] else 1)
    for sizes in refused:
        with pytest.raises(Unsupported, match="change once a sequence passes 16 tokens"):
            decoder.angles_key(*sizes)
    assert decoder.fingerprint() == before


def test_the_fingerprint_follows_what_a_graph_holds():
    model = patch(new_model("granite"))
    attention, seen = model.model.layers[1].self_attn, [find_decoder(model).fingerprint()]
    generated(model)
    attention.q_proj.weight.data.mul_(2)
    assert find_decoder(model).fingerprint() == seen[0]
    kept = attention.k_proj.weight.data, model.lm_head.weight.data  # so that their memory is not used again
    for change in (
        lambda: setattr(attention.k_proj.weight, "data", kept[0].clone()),
        lambda: setattr(model.lm_head.weight, "data", kept[1].clone()),
        lambda: setattr(model.config, "logits_scaling", 4.0),
        lambda: setattr(model.model.rotary_emb, "attention_scaling", 2.0),
        lambda: patch(model, quantize="int8"),
        model.half,
    ):
        change()
        seen.append(find_decoder(model).fingerprint())
    assert len(set(seen)) == len(seen)
