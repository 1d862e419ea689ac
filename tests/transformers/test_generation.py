"""Our decode loop returns what stock transformers does. On the CPU in float32, so that tokens are equal."""

import copy

import pytest
import torch

pytest.importorskip("transformers.models")

import transformers

from ex_kernels.transformers import patch
from ex_kernels.transformers.generation import prefill
from ex_kernels.transformers.layers.layer import Layer
from support.generation import KINDS, STEPS, Watch, generate, new_model, our_model, shrink, stock_model, use_graphs
from support.models import CACHE, VOCABULARY, WINDOW, padded_batch, tiny_model

CPU = torch.device("cpu")


@pytest.fixture
def watch(monkeypatch):
    shrink(monkeypatch)
    use_graphs(CPU, monkeypatch)
    return Watch(monkeypatch)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def assert_same_cache(ours, theirs, padding):
    """But for the keys of padding."""
    assert type(ours) is type(theirs)
    length = int(theirs.get_seq_length())
    assert int(ours.get_seq_length()) == length
    for our_layer, their_layer in zip(ours.layers, theirs.layers, strict=True):
        assert type(our_layer) is type(their_layer)
        if hasattr(their_layer, "conv_states"):
            for name in ("conv_states", "recurrent_states", "has_previous_state"):
                assert_close(getattr(our_layer, name), getattr(their_layer, name))
            continue
        assert int(our_layer.get_seq_length()) == length
        size = their_layer.keys.shape[2]
        real = torch.arange(size) + max(length - size, 0) >= padding[:, None]
        for name in ("keys", "values"):
            assert_close(*(getattr(layer, name).transpose(1, 2)[real] for layer in (our_layer, their_layer)))


def assert_same_result(ours, theirs, lengths=(11, 4, 9)):
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    assert torch.equal(ours.sequences, theirs.sequences)
    for name in ours.keys() & {"logits", "scores"}:
        assert type(ours[name]) is tuple
        assert_close(ours[name], theirs[name])
    if CACHE in ours:
        assert_same_cache(ours[CACHE], theirs[CACHE], max(lengths) - torch.tensor(lengths))


def assert_as_stock(family, watch, lengths=(11, 4, 9), **options):
    calls = watch.calls
    ours, theirs = (generate(model, lengths, **options) for model in (our_model(family, CPU), stock_model(family)))
    assert watch.calls == calls + 1
    assert_same_result(ours, theirs, lengths)
    return ours


def early_stops(family, lengths=(11, 4, 9)):
    """Tokens that end the sequences at different steps, well before the limit."""
    new = generate(stock_model(family), lengths).sequences[:, max(lengths) :]
    return [int(row[2 + number]) for number, row in enumerate(new)]


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", KINDS)
def test_each_kind_of_layer(watch, family, cache):
    for model in (our_model(family, CPU), stock_model(family)):
        vars(model).pop("_previous_max_cache_length", None)  # a static cache is as long as the longest so far
    assert_as_stock(family, watch, cache_implementation=cache)
    assert watch.replays


@pytest.mark.parametrize("family", KINDS)
def test_without_graphs_and_at_full_size(monkeypatch, family):
    watch = Watch(monkeypatch)
    assert_as_stock(family, watch, (70, 1, 9), max_new_tokens=3)
    assert watch.captures == 0


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("size", [1, 3])
def test_prompts_in_pieces(watch, family, size):
    lengths, options = (17, 1, 9) if size > 1 else (7,), {"max_new_tokens": 2}
    ours = generate(our_model(family, CPU), lengths, prefill_chunk_size=size, **options)
    assert watch.calls == 1
    assert_same_result(ours, generate(stock_model(family), lengths, **options), lengths)


@pytest.mark.parametrize("family", KINDS)
def test_surplus_steps_after_the_stop_tokens_leave_no_trace(watch, family):
    result = assert_as_stock(family, watch, eos_token_id=early_stops(family), output_scores=True)
    assert len(result.logits) < STEPS - 2
    assert watch.captures + watch.replays == len(result.logits) + 1


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 1},
        {"max_new_tokens": None, "max_length": 14},
        {"repetition_penalty": 1.7, "output_scores": True},
        {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(3.0, 6)], "output_scores": True},
        {"do_sample": True, "top_k": 1, "temperature": 0.5, "output_scores": True},
        {"do_sample": True, "top_p": 1e-4, "top_k": 0},
        {"do_sample": True, "min_p": 1.0},
        {"use_cache": False},
        {"attention_mask": None, "eos_token_id": VOCABULARY + 5},
    ],
    ids="-".join,
)
def test_settings(watch, options):
    assert_as_stock("qwen3_moe", watch, **options)


def test_a_minimum_length(watch):
    stops = early_stops("qwen3_moe", (9,))
    for options in ({"min_new_tokens": 2}, {"min_new_tokens": 3}, {"min_length": 14}):
        assert_as_stock("qwen3_moe", watch, (9,), eos_token_id=stops, output_scores=True, **options)


def test_a_plain_call_returns_a_plain_tensor(watch):
    inputs = padded_batch() | {"max_new_tokens": 10**9, "eos_token_id": early_stops("gpt_oss"), "pad_token_id": 5}
    ours = our_model("gpt_oss", CPU).generate(**inputs)
    assert watch.calls == 1 and not ours.is_inference()
    assert torch.equal(ours, stock_model("gpt_oss").generate(**inputs))


def test_several_sequences_for_each_prompt(watch):
    options = {"do_sample": True, "num_return_sequences": 2, "top_k": 1, "max_new_tokens": 3}
    ours, theirs = (
        generate(model, (5, 3), **options) for model in (our_model("qwen3_moe", CPU), stock_model("qwen3_moe"))
    )
    assert watch.calls == 1
    assert_same_result(ours, theirs, (5, 5, 3, 3))


class Recording:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")

    def __call__(self, ids, scores):
        """As a criterion, it ends one sequence after another."""
        self.seen.append((ids.tolist(), scores and len(scores)))
        return torch.arange(len(ids)) <= ids.shape[1] - 14


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("role", ["streamer", "stopping_criteria"])
def test_callbacks_see_what_they_do_in_stock(watch, role, stops):
    options = {"eos_token_id": early_stops("qwen3_moe") if stops else None, "output_scores": stops}
    results, seen = [], []
    for model in (our_model("qwen3_moe", CPU), stock_model("qwen3_moe")):
        callback = Recording()
        results.append(generate(model, **options, **{role: callback if role == "streamer" else [callback]}))
        seen.append(callback.seen)
    assert watch.calls == 1 and seen[0] == seen[1]
    assert_same_result(*results)


CACHES = {
    "dynamic": lambda config: transformers.DynamicCache(config=config),
    "static": lambda config: transformers.StaticCache(config, 30),
    "bare": lambda config: transformers.DynamicCache(),
}


@pytest.mark.parametrize(
    ("family", "kind"), [*((family, kind) for family in KINDS for kind in ("dynamic", "static")), ("gpt_oss", "bare")]
)
def test_a_second_turn_from_the_callers_cache(watch, family, kind):
    results = []
    for model in (our_model(family, CPU), stock_model(family)):
        cache, inputs = CACHES[kind](model.config), padded_batch()
        first = model.generate(**inputs, max_new_tokens=3, **{CACHE: cache})
        ids = torch.cat([first, inputs["input_ids"][:, -2:]], 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1)
        results.append(generate(model, input_ids=ids, attention_mask=mask, max_new_tokens=3, **{CACHE: cache}))
        assert results[-1][CACHE] is cache
    assert watch.calls == 2
    assert_same_result(*results)


def test_a_turn_that_gives_only_its_new_tokens(watch):
    results = []
    for model in (our_model("qwen3_moe", CPU), stock_model("qwen3_moe")):
        first = generate(model, (5,), max_new_tokens=2)
        inputs = {"input_ids": first.sequences[:, -1:], "attention_mask": torch.ones_like(first.sequences)}
        results.append(generate(model, **inputs, max_new_tokens=2, **{CACHE: first[CACHE]}))
    assert watch.calls == 2
    assert_same_result(*results, (5,))


def test_a_later_call_leaves_a_result_alone(watch):
    model = our_model("qwen3_5_moe_text", CPU)
    result = generate(model, max_new_tokens=4, output_scores=True)
    before = copy.deepcopy(result)
    generate(model, (9, 11, 2), max_new_tokens=4)
    assert_same_result(result, before)
    assert not any(tensor.is_inference() for tensor in (*result.logits, result[CACHE].layers[1].keys))


def test_a_static_cache_that_is_too_short(watch):
    model = our_model("qwen3_moe", CPU)
    generate(model, max_new_tokens=4, **{CACHE: transformers.StaticCache(model.config, 14)})
    generate(model, eos_token_id=early_stops("qwen3_moe"), **{CACHE: transformers.StaticCache(model.config, 15)})
    for size in (10, 13):
        cache = transformers.StaticCache(model.config, size)
        with pytest.raises(RuntimeError, match=f"the static cache is full, at {size} tokens"):
            generate(model, max_new_tokens=4, **{CACHE: cache})
        assert cache.get_seq_length() == 0


def test_a_sliding_layer_holds_a_window_and_a_piece(watch):
    model = our_model("gpt_oss", CPU)
    ours = generate(model, (120,), max_new_tokens=20, prefill_chunk_size=12)
    assert_same_result(ours, generate(stock_model("gpt_oss"), (120,), max_new_tokens=20), (120,))
    tables = model._ex_loop.workspaces.idle[0].cache.tables
    assert (tables[WINDOW].used, tables[0].used) == (6, 35)


@pytest.mark.parametrize(("free", "cached", "size"), [(40, 0, 8192), (1.5, 0, 4096), (0.3, 0.3, 2048), (0, 0, 512)])
def test_the_size_of_a_piece_follows_the_free_memory(monkeypatch, free, cached, size):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(free * 2**30), 80 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: int((5 + cached) * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 5 * 2**30)
    assert prefill.piece_size(20000, 2048, [torch.device("cuda", 0)]) == size


def test_frequencies_that_change_with_the_length(watch, caplog):
    settings = {"max_position_embeddings": 14, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}
    ours, stock = new_model("llama", CPU, **copy.deepcopy(settings)), tiny_model("llama", **settings)
    for new_tokens in (3, 7):
        assert_same_result(*(generate(model, max_new_tokens=new_tokens) for model in (ours, stock)))
        assert watch.calls == 1
    assert "transformers' loop" in caplog.text


@pytest.fixture
def compilations(monkeypatch):
    """As on a GPU, transformers wants to compile the steps over a static cache. Nothing is really compiled."""
    criteria, compilations = transformers.GenerationMixin._valid_auto_compile_criteria, []

    def on_any_device(model, inputs, settings):
        settings = copy.copy(settings)
        settings.compile_config = transformers.CompileConfig()
        settings.compile_config._compile_all_devices = True
        return criteria(model, inputs, settings)

    monkeypatch.setattr(transformers.GenerationMixin, "_valid_auto_compile_criteria", on_any_device)
    monkeypatch.setattr(transformers.PreTrainedModel, "get_compiled_call", lambda m, _: compilations.append(m) or m)
    return compilations


def reasons(caplog):
    return [line.partition("because ")[2] for line in caplog.messages if "to transformers' loop" in line]


LEFT = {
    "a beam search": {"num_beams": 2},
    "assisted decoding": {"prompt_lookup_num_tokens": 2, "lengths": (5,), "cache_implementation": None},
    "no_repeat_ngram_size is set": {"no_repeat_ngram_size": 2},
    "output_hidden_states is set": {"output_hidden_states": True},
    "function among its logits processors": {"logits_processor": [lambda ids, scores: -scores]},
    "has options of its own": {"logits_processor": [transformers.TopKLogitsWarper(3, filter_value=0.0)]},
    "TemperatureLogitsWarper among": {
        "logits_processor": [transformers.TopPLogitsWarper(0.5), transformers.TemperatureLogitsWarper(2.0)]
    },
    "more than left padding": padded_batch(side="right"),
    "position_ids do not count": {"position_ids": torch.arange(11).expand(3, -1)},
    "given inputs_embeds": {"inputs_embeds": torch.linspace(-1, 1, 3 * 11 * 128).view(3, 11, 128).sin()},
}


@pytest.mark.parametrize("reason", LEFT)
def test_other_calls_take_transformers_loop_and_are_not_compiled(watch, compilations, caplog, reason):
    model, options = our_model("qwen3_moe", CPU), {"max_new_tokens": 2, "cache_implementation": "static"} | LEFT[reason]
    for _ in range(2):
        ours = generate(model, **options)
    assert (watch.calls, compilations) == (0, [])
    assert [reason in line for line in reasons(caplog)] == [True]
    assert torch.equal(ours.sequences, generate(stock_model("qwen3_moe"), **options).sequences)
    assert not model.generation_config.disable_compile


def test_a_cache_of_the_callers_own_class(watch, caplog):
    class Own(transformers.DynamicCache):
        pass

    generate(our_model("qwen3_moe", CPU), max_new_tokens=2, **{CACHE: Own()})
    assert watch.calls == 0 and reasons(caplog) == ["its Own is not a plain DynamicCache or StaticCache."]


def test_a_compile_config_is_obeyed_without_a_word(watch, compilations, caplog):
    model = our_model("qwen3_moe", CPU)
    generate(model, max_new_tokens=2, cache_implementation="static", compile_config=transformers.CompileConfig())
    assert (watch.calls, compilations, reasons(caplog)) == (0, [model], [])


def test_a_model_that_is_not_all_ours_does_as_in_stock(watch, compilations, caplog):
    model = patch(tiny_model("cohere"))
    generate(model, max_new_tokens=2, cache_implementation="static")
    assert (watch.calls, compilations, len(reasons(caplog))) == (0, [model], 1)


def test_a_hook_is_not_skipped(watch, caplog):
    model, seen = our_model("qwen3_moe", CPU), []
    generate(model, max_new_tokens=2)
    with model.lm_head.register_forward_hook(lambda *_: seen.append(1)):
        generate(model, max_new_tokens=3)
    assert (watch.calls, len(seen), len(reasons(caplog))) == (1, 3, 1)


def test_disable_compile_means_no_graph(watch, caplog):
    assert_as_stock("qwen3_moe", watch, max_new_tokens=3, disable_compile=True)
    assert (watch.captures, reasons(caplog)) == (0, [])


@pytest.mark.parametrize("family", KINDS)
def test_the_last_layer_of_a_prefill_finishes_only_the_last_tokens(family, monkeypatch):
    rows, call = [], Layer.__call__
    model = our_model(family, CPU)
    generate(model, max_new_tokens=1)  # which tries the layers

    def counted(layer, *arguments):
        rows.append(len((residual := call(layer, *arguments)).update))
        return residual

    monkeypatch.setattr(Layer, "__call__", counted)
    generate(model, (11, 4, 9), max_new_tokens=1)
    assert rows == [24] * (model.config.num_hidden_layers - 1) + [3]
