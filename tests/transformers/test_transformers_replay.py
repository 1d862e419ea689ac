"""`generate` over a static cache replays a CUDA graph. On the CPU, a stand-in records and replays the operators."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("transformers.models")

import transformers

from ex_kernels.transformers import load, patch, replay, replayable
from support import tier
from support.checkpoints import LINEAR, Checkpoint
from support.models import CACHE, FAMILIES, RELATIVES, padded_batch, tiny_model

STEPS = 7
NO_WINDOW = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "gemma2": {"layer_types": ["full_attention"] * 2},
    "gpt_oss": {"layer_types": ["full_attention"] * 2},
}
COMPILED_FAMILIES = ["deepseek_v3", "qwen3_5_moe_text", "qwen3_next"]


class Tape(TorchDispatchMode):
    """Like a graph, it holds tensors and scalars, and none of the Python that chose them."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket.__name__ not in ("_local_scalar_dense", "item", "nonzero", "lift_fresh"), op
        for argument, value in zip(op._schema.arguments, args, strict=False):
            if argument.alias_info is not None and argument.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(value) if tensor is not None]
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

    def warm_up(self, call):
        return call()

    def capture(self, call):
        with Tape() as tape:
            result = call()
        for tensor, before in reversed(tape.overwritten):  # a capture runs nothing
            tensor.copy_(before)
        return tape.replay, result


def decode_as_on_a_gpu(monkeypatch):
    """There `generate` asks for a compiled step, and later releases run one step ahead of their check for a stop."""
    criteria = transformers.GenerationMixin._valid_auto_compile_criteria

    def on_any_device(model, inputs, settings):
        settings = copy.copy(settings)
        settings.compile_config = transformers.CompileConfig()
        settings.compile_config._compile_all_devices = True
        return criteria(model, inputs, settings)

    monkeypatch.setattr(transformers.GenerationMixin, "_valid_auto_compile_criteria", on_any_device)
    if check := getattr(transformers.generation.utils, "DeferredStopCheck", None):
        supported, gpu = check.is_supported, torch.device("cuda")
        monkeypatch.setattr(check, "is_supported", lambda _, *args, **kwargs: supported(gpu, *args, **kwargs))
        monkeypatch.setattr(transformers.generation.utils, "torch", TorchWithoutEvents())


class TorchWithoutEvents:
    Event = mock.Mock

    def __getattr__(self, name):
        return getattr(torch, name)


@pytest.fixture
def passes(device, monkeypatch):
    """How each decode step ran its Python, if it did: "own" or "compiled". Nothing is really compiled."""
    if device.type == "cpu":
        monkeypatch.setattr(replay, "Recorder", TapeRecorder)
        monkeypatch.setattr(replayable, "check_device", lambda device: None)
        decode_as_on_a_gpu(monkeypatch)
    elif tier(device) == "torch":
        pytest.skip("needs compiled kernels")
    passes, run_step = [], replay._run_step
    monkeypatch.setattr(replay, "_run_step", lambda *arguments: passes.append("own") or run_step(*arguments))
    monkeypatch.setattr(
        transformers.PreTrainedModel,
        "get_compiled_call",
        lambda model, config: lambda **inputs: passes.append("compiled") or model(**inputs),
    )
    return passes


def generate(model, lengths=(11, 4, 9), side="left", **options):
    settings = {"max_new_tokens": STEPS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    settings |= {} if CACHE in options else {"cache_implementation": "static"}
    return model.generate(**padded_batch(model.device, lengths, side), **settings | options)


def assert_replayed(model, passes, lengths=(11, 4, 9)):
    """Against one plain pass over the same tokens. In 16 bits, a few may go to another expert."""
    passes.clear()
    result = generate(model, lengths)
    assert passes == ["own", "own"]
    assert {int(layer.cumulative_length) for layer in result[CACHE].layers} == {max(lengths) + STEPS - 1}
    mask = torch.nn.functional.pad(padded_batch(model.device, lengths)["attention_mask"], (0, STEPS), value=1)
    with torch.no_grad():
        answer = model(result.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits
    answer = answer[:, -STEPS - 1 : -1].float()
    errors = (torch.stack(result.logits, 1) - answer).norm(dim=2) / answer.norm(dim=2)
    if model.dtype == torch.float32:
        assert errors.max() < 2e-5
    else:
        assert errors.quantile(0.7) < 10 * torch.finfo(model.dtype).eps


def usual_dtype(device):
    return torch.float32 if device.type == "cpu" else torch.float16


@pytest.mark.parametrize("family", [family for family in FAMILIES | RELATIVES if family not in COMPILED_FAMILIES])
def test_each_family(device, passes, family):
    assert_replayed(patch(tiny_model(family, device, usual_dtype(device), **NO_WINDOW.get(family, {}))), passes)


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe"])
def test_parameters_that_a_float16_model_keeps_in_float32(tmp_path, device, passes, family):
    """gpt-oss's norms, and in later releases GLM's router."""
    tiny_model(family, **NO_WINDOW.get(family, {})).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    assert torch.float32 in {tensor.dtype for tensor in model.state_dict().values()}
    assert_replayed(patch(model.to(device)), passes)


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "gptq"},
        {"format": "gptq", "order_seed": 1},
        {"format": "gptq", "order_seed": lambda key: sum(key.encode())},
        {"format": "fp8_block"},
        {"format": "compressed_mxfp4"},
        {"format": "modelopt_nvfp4"},
    ],
    ids=["int4", "shared order", "split orders", "fp8", "mxfp4", "nvfp4"],
)
def test_packed_layers(tmp_path, device, passes, settings):
    folder = Checkpoint(**settings, pack=LINEAR + "|lm_head").write(tmp_path)
    assert_replayed(load(folder, dtype=usual_dtype(device), device_map=device), passes)


@pytest.mark.parametrize("int4", [False, True])
def test_one_call_after_another(device, matrix_dtype, passes, int4):
    model = patch(tiny_model("qwen3_moe", device, matrix_dtype), int4=int4, group_size=32)
    with torch.inference_mode():
        assert_replayed(model, passes, lengths=(5,))
    model.lm_head.weight.data = -model.lm_head.weight.data  # no graph may outlive its call
    assert_replayed(model, passes, lengths=range(3, 13))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_a_stop_token_and_a_second_turn(device, passes, family):
    model = patch(tiny_model(family, device, usual_dtype(device)))
    whole = generate(model, (9,)).sequences
    tokens = whole[0, 9:].tolist()
    count = max(tokens.index(token) for token in tokens[:-2]) + 1
    cache = transformers.StaticCache(model.config, 9 + STEPS - 1)
    stopped = generate(model, (9,), eos_token_id=tokens[count - 1], **{CACHE: cache})
    assert stopped.sequences[0, 9:].tolist() == tokens[:count]
    assert stopped[CACHE] is cache
    assert {int(layer.cumulative_length) for layer in cache.layers} == {9 + count - 1}
    inputs = {"attention_mask": torch.ones_like(stopped.sequences), CACHE: cache}
    rest = model.generate(stopped.sequences, max_new_tokens=STEPS - count, do_sample=False, **inputs)
    assert set(passes) == {"own"}
    if model.dtype == torch.float32:  # in 16 bits, prefill and a step may break a tie differently
        assert torch.equal(rest, whole)


@pytest.mark.parametrize("size", [1, 4])
def test_a_prompt_in_chunks(device, passes, size):
    """The chunks come to our step as well."""
    model = patch(tiny_model("qwen3_moe", device, usual_dtype(device)))
    ours = generate(model, (9,), prefill_chunk_size=size).logits[0]
    assert passes[-2:] == ["own", "own"]
    whole = generate(model, (9,)).logits[0]
    assert (ours - whole).norm() < (2e-5 if model.dtype == torch.float32 else 0.2) * whole.norm()


def test_graphs_share_their_memory(cuda):
    if tier(cuda) == "torch":
        pytest.skip("needs compiled kernels")
    model, reserved = patch(tiny_model("qwen3_moe", cuda, torch.float16)), []
    for _ in range(6):
        generate(model)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[2]


def test_a_cache_that_is_too_short(device, passes):
    model = patch(tiny_model("qwen3_moe", device, usual_dtype(device)))
    generate(model, **{CACHE: transformers.StaticCache(model.config, 11 + STEPS - 1)})
    with pytest.raises(RuntimeError, match="the static cache is full, at 16 tokens"):
        generate(model, **{CACHE: transformers.StaticCache(model.config, 11 + STEPS - 2)})
    assert set(passes) == {"own"}


class Adapter(torch.nn.Identity):
    pass


CHANGES = {
    "has a hook": lambda model: model.lm_head.register_forward_hook(lambda *_: None),
    "is wrapped": lambda model: setattr(model, "forward", torch.no_grad()(model.forward)),
    "not a module of transformers": lambda model: model.add_module("adapter", Adapter()),
    "of one dtype": lambda model: model.lm_head.register_parameter(
        "extra", torch.nn.Parameter(torch.zeros(1).double())
    ),
    "training mode": lambda model: model.train(),
    "experts run the model's own code": lambda model: model.set_experts_implementation("eager"),
    "depend on the length": lambda model: setattr(model.model.rotary_emb, "rope_type", "dynamic"),
}


def assert_compiled(model, passes, caplog, reason, **options):
    """One warning gives the reason, however many calls there are. None is due where the caller asks to compile."""
    for _ in range(2):
        generate(model, **options)
    assert passes == ["compiled"] * (2 * STEPS - 2)
    lines = [line for line in caplog.messages if "to torch.compile, because" in line]
    assert [reason in line for line in lines] == ([True] if reason else [])


@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_model_is_left_to_the_compiler(device, passes, caplog, reason):
    model = patch(tiny_model("qwen3_moe", device, usual_dtype(device)))
    CHANGES[reason](model)
    assert_compiled(model, passes, caplog, reason)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("mixtral", {}, "sliding-window"),
        ("gpt_oss", {}, "sliding-window"),
        ("qwen3_5_moe_text", {}, "linear-attention"),
        ("deepseek_v3", {}, "the attention runs the model's own code"),
        ("cohere", {}, "the attention runs the model's own code"),
        ("qwen3_moe", {"side": "right"}, "the mask is not one of ours"),
        ("qwen3_moe", {"output_hidden_states": True}, "is given output_hidden_states"),
        ("qwen3_moe", {"compile_config": transformers.CompileConfig()}, None),
    ],
)
def test_other_steps_are_left_to_the_compiler(device, passes, caplog, family, options, reason):
    assert_compiled(patch(tiny_model(family, device, usual_dtype(device))), passes, caplog, reason, **options)


def test_a_copy_runs_its_own_weights_and_nothing_keeps_the_model_alive(device, passes):
    model = patch(tiny_model("qwen3_moe", device, usual_dtype(device)))
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    generate(model)
    weight = weakref.ref(model.lm_head.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
    for each in copies:
        assert_replayed(each, passes)
