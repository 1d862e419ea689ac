"""Our decode loop's graphs, and what it keeps between calls. On the CPU, a tape of operators stands in for a graph."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers.models")

import transformers

from ex_kernels.transformers import load, release_memory, shard_experts
from ex_kernels.transformers.generation import loop, prefill, steps, stretches
from ex_kernels.transformers.replay import StepChooser
from support import tier
from support.checkpoints import LINEAR, Checkpoint
from support.generation import (
    KINDS,
    STEPS,
    Watch,
    assert_greedy,
    assert_logits_close,
    generate,
    new_model,
    next_logits,
    our_model,
    shrink,
    stock_logits,
    stock_model,
    use_graphs,
)
from support.models import CACHE, VOCABULARY, padded_batch, tiny_model


@pytest.fixture
def watch(device, monkeypatch, caplog):
    use_graphs(device, monkeypatch)
    yield Watch(monkeypatch)
    assert [record.message for record in caplog.get_records("call") if "capture failed" in record.message] == []


def idle(model):
    return model._ex_loop.workspaces.idle


@pytest.mark.parametrize("family", KINDS)
def test_one_graph_serves_call_after_call(device, watch, family):
    model, stock = our_model(family, device), stock_model(family)
    with torch.inference_mode():
        assert_greedy(model, stock, (11, 4, 9, 2), max_new_tokens=4)
    assert_greedy(model, stock, (3, 70, 20), max_new_tokens=4, cache_implementation="static")
    assert (watch.calls, watch.captures, watch.replays) == (2, 1, 5)


@pytest.mark.parametrize("family", KINDS)
def test_a_call_that_outgrows_its_pools_and_its_bound(device, watch, monkeypatch, family):
    shrink(monkeypatch)
    assert_greedy(our_model(family, device), stock_model(family), (11, 2), max_new_tokens=15, prefill_chunk_size=3)
    assert 1 < watch.captures < watch.replays


@pytest.mark.parametrize("family", KINDS)
def test_a_stop_token_and_a_second_turn(device, watch, family):
    model, stock, mask = our_model(family, device), stock_model(family), torch.ones(1, 9, dtype=int, device=device)
    tokens = generate(model, (9,)).sequences[0, 9:].tolist()
    count = max(tokens.index(token) for token in tokens[:-3]) + 1
    streamed = []
    streamer = type("Streamer", (), {"put": streamed.append, "end": lambda _: None})()
    first = generate(model, (9,), eos_token_id=tokens[count - 1], streamer=streamer)
    assert first.sequences[0, 9:].tolist() == torch.cat(streamed[1:]).tolist() == tokens[:count]
    assert first[CACHE].get_seq_length() == 9 + count - 1
    forward = next_logits(model, first.sequences, mask, first[CACHE])
    inputs = {"input_ids": first.sequences, "attention_mask": torch.ones_like(first.sequences), CACHE: first[CACHE]}
    second = generate(model, **inputs, max_new_tokens=4)
    answer = stock_logits(stock, second.sequences, mask)[0, -5:-1]
    assert_logits_close(torch.cat([forward, *second.logits]), torch.cat([answer[:1], answer]), model.dtype)
    assert (watch.calls, watch.captures) == (3, 1)


def test_a_large_batch(device, watch):
    assert_greedy(our_model("qwen3_moe", device), stock_model("qwen3_moe"), range(1, 20), max_new_tokens=3)
    assert watch.replays == 1


def test_a_long_call_at_full_size(cuda, monkeypatch):
    """It crosses pieces, blocks of steps and a bound on the lengths."""
    use_graphs(cuda, monkeypatch)
    monkeypatch.setattr(prefill, "MAX_PIECE", 512)
    watch = Watch(monkeypatch)
    assert_greedy(our_model("gpt_oss", cuda), stock_model("gpt_oss"), (700, 30), max_new_tokens=400)
    assert (watch.captures, watch.replays) == (2, 397)


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "gptq", "order_seed": lambda key: sum(key.encode())},
        {"format": "compressed_mxfp4"},
    ],
    ids=["int4 in split orders", "mxfp4"],
)
def test_packed_layers(tmp_path, device, watch, settings):
    folder = Checkpoint(**settings, pack=LINEAR + "|lm_head").write(tmp_path)
    model = load(folder, dtype=torch.float32 if device.type == "cpu" else torch.float16, device_map=device)
    assert_greedy(model, load(folder, dtype=torch.float32, device_map="cpu"), max_new_tokens=4, eos_token_id=None)
    assert watch.replays == 2


def test_a_graph_follows_the_weights(device, watch):
    model, stock = new_model("qwen3_moe", device), copy.deepcopy(stock_model("qwen3_moe"))
    generate(model, max_new_tokens=3)
    for each in (model, stock):
        each.lm_head.weight.data.mul_(2)
    assert_greedy(model, stock, max_new_tokens=3)
    assert watch.captures == 1
    for each in (model, stock):
        each.lm_head.weight.data = -each.lm_head.weight.data
    assert_greedy(model, stock, max_new_tokens=3)
    assert watch.captures == 2


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_text"])
def test_a_graph_for_each_stretch(device, watch, monkeypatch, family):
    def apart(decoder):
        return [stretches.Stretch(device, layers) for layers in ([], *([layer] for layer in decoder.layers), [])]

    monkeypatch.setattr(loop, "find_stretches", apart)
    assert_greedy(our_model(family, device), stock_model(family), max_new_tokens=5)
    assert (watch.captures, watch.replays) == (4, 12)


def test_layers_on_the_cpu_and_a_gpu(cuda, monkeypatch, caplog):
    """The way between two devices, which one GPU cannot show otherwise."""
    model, watch = new_model("qwen3_moe", cuda), Watch(monkeypatch)
    model.model.layers[1].cpu()
    options = {"max_new_tokens": 5, "eos_token_id": VOCABULARY - 1, "min_new_tokens": 5}
    result = generate(model, **options)
    answer = stock_logits(stock_model("qwen3_moe"), result.sequences, padded_batch()["attention_mask"])
    assert_logits_close(torch.stack(result.logits, 1), answer[:, 10:-1], model.dtype)
    assert (watch.calls, watch.captures) == (1, 0)
    assert "without CUDA graphs, because a part of the model is not on a GPU" in caplog.text


@pytest.mark.parametrize("by", ["expert", "width"])
def test_sharded_experts_keep_their_graph(tmp_path, cuda, monkeypatch, by):
    use_graphs(cuda, monkeypatch)
    watch, store = Watch(monkeypatch), dist.FileStore(str(tmp_path / "store"), 1)
    model = new_model("qwen3_moe", cuda)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        assert_greedy(shard_experts(model, by), stock_model("qwen3_moe"))
    finally:
        release_memory(model)
        dist.destroy_process_group()
    assert (watch.captures, watch.replays) == (1, STEPS - 2)


def test_checked_values_take_the_loop_without_graphs(cuda, checked_values, monkeypatch, caplog):
    watch = Watch(monkeypatch)
    assert_greedy(our_model("gpt_oss", cuda), stock_model("gpt_oss"))
    assert (watch.calls, watch.captures) == (1, 0)
    assert ("torch tier" if tier(cuda) == "torch" else "EX_KERNELS_CHECK is set") in caplog.text


SAMPLED = {"do_sample": True, "top_k": 8, "top_p": 0.9, "temperature": 1.5, "repetition_penalty": 1.3}


def test_a_seed_repeats_its_tokens_and_settings_share_a_graph(device, watch):
    def sampled(seed, **options):
        torch.manual_seed(seed)
        result = generate(model, max_new_tokens=5, output_scores=True, **SAMPLED | options)
        assert torch.stack(result.scores, 1).gather(2, result.sequences[:, 11:, None]).isfinite().all()
        return result.sequences.tolist()

    model = our_model("qwen3_moe", device)
    assert sampled(1) == sampled(1) != sampled(2)
    assert sampled(1, top_k=1, repetition_penalty=3.0) == sampled(2, top_k=1, repetition_penalty=3.0)
    assert watch.captures == 1


def test_the_distribution_of_samples(device, watch):
    """Each token's place in its step's cumulative distribution, spread over its own share of it, is uniform."""
    torch.manual_seed(0)
    options = SAMPLED | {"max_new_tokens": 7, "num_return_sequences": 96, "output_scores": True}
    result = generate(our_model("qwen3_moe", device), (2,), **options)
    probabilities, tokens = torch.stack(result.scores, 1).softmax(2).cpu(), result.sequences[:, 2:, None].cpu()
    ranked, order = probabilities.sort(descending=True)
    rank = order.argsort().gather(2, tokens)
    places = (ranked.cumsum(2).gather(2, rank) - torch.rand(rank.shape) * ranked.gather(2, rank)).flatten()
    distance = (places.sort().values - torch.linspace(0, 1, len(places))).abs().max()
    assert distance < 1.95 / len(places) ** 0.5  # Kolmogorov and Smirnov's bound at 0.1%
    assert len(result.sequences.unique(dim=0)) > 90 and watch.replays == 5


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("place", ["prefill", "warm-up", "capture", "replay"])
def test_the_call_after_a_failure(device, monkeypatch, caplog, error, place):
    use_graphs(device, monkeypatch)
    model, watch = our_model("qwen3_5_moe_text", device), Watch(monkeypatch)
    owner, name = (steps._Graph, "__call__") if place == "replay" else (stretches.Stretch, "run")
    method, turns = getattr(owner, name), iter(range({"warm-up": 1, "capture": 2}.get(place, 0), -99, -1))

    def failing(*arguments):
        result = method(*arguments)
        if next(turns) == 0:
            raise error("on purpose")
        return result

    monkeypatch.setattr(owner, name, failing)
    if (error, place) == (torch.OutOfMemoryError, "capture"):
        assert_greedy(model, stock_model("qwen3_5_moe_text"), max_new_tokens=4)
        assert "without a graph, because its capture failed: on purpose" in caplog.text
    else:
        with pytest.raises(error, match="on purpose"):
            generate(model)
    assert idle(model) == []
    watch.replays = 0
    assert_greedy(model, stock_model("qwen3_5_moe_text"), max_new_tokens=4)
    assert watch.replays == 2


def test_calls_that_overlap(device, watch):
    model, prompts, meeting = our_model("qwen3_5_moe_text", device), [(11, 4), (7,), (5, 9)], Barrier(3, timeout=60)
    alone = [generate(model, lengths, max_new_tokens=4).sequences for lengths in prompts]
    streamer = type("Streamer", (), {"put": lambda *_: meeting.wait(), "end": lambda _: None})()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda lengths: generate(model, lengths, max_new_tokens=4, streamer=streamer), prompts))
    assert [result.sequences.tolist() for result in results] == [sequences.tolist() for sequences in alone]
    assert len(idle(model)) == 3


def test_a_call_on_another_stream(cuda, monkeypatch):
    use_graphs(cuda, monkeypatch)
    model = our_model("deepseek_v3", cuda)
    expected = generate(model).sequences.tolist()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert generate(model).sequences.tolist() == expected
    assert generate(model).sequences.tolist() == expected


def test_a_cache_beyond_the_bound_is_not_kept(device, watch, monkeypatch):
    model = our_model("qwen3_moe", device)
    generate(model, (5,), max_new_tokens=2)
    (workspace,) = idle(model)
    usual = workspace.nbytes
    monkeypatch.setattr(loop, "kept_bytes", lambda devices: usual)
    generate(model, (5,), max_new_tokens=2)
    assert workspace.nbytes == usual > 0 and watch.captures == 1
    generate(model, (1,) * 33, max_new_tokens=2)
    assert (workspace.nbytes, workspace.steps) == (0, {})


def test_release_memory(device, watch):
    model = our_model("qwen3_moe", device)
    generate(model, max_new_tokens=3)
    pool = weakref.ref(idle(model)[0].cache.tensors[0][0])
    release_memory(torch.nn.ModuleList([model]))
    assert pool() is None
    assert_greedy(model, stock_model("qwen3_moe"), max_new_tokens=3)
    assert watch.captures == 2
    with pytest.raises(TypeError, match="release_memory: model has type str"):
        release_memory("name")


def test_memory_does_not_grow_with_the_captures(cuda, monkeypatch):
    use_graphs(cuda, monkeypatch)
    monkeypatch.setattr(loop, "kept_bytes", lambda devices: 0)
    model, reserved = our_model("deepseek_v3", cuda), []
    for _ in range(6):
        generate(model)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[2]


def test_a_copy_has_no_graphs_and_nothing_keeps_the_model_alive(device, watch):
    model = new_model("qwen3_moe", device)
    generate(model, max_new_tokens=3)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    held = weakref.ref(model.lm_head.weight), weakref.ref(idle(model)[0].cache.tensors[0][0])
    gc.disable()
    try:
        del model
        assert [tensor() for tensor in held] == [None, None]
    finally:
        gc.enable()
    assert_greedy(copies.pop(), stock_model("qwen3_moe"), max_new_tokens=3)
    tokens = copies.pop().generate(**padded_batch(device), max_new_tokens=3)  # the call alone holds this model
    assert tokens.shape == (3, 14) and (watch.calls, watch.captures) == (3, 3)


def test_a_model_that_the_first_release_pickled(monkeypatch):
    model = tiny_model("qwen3_moe")
    model.get_compiled_call = StepChooser(model)
    model = pickle.loads(pickle.dumps(model))
    monkeypatch.setattr(transformers.PreTrainedModel, "get_compiled_call", lambda model, config: (model, config))
    assert model.get_compiled_call("config") == (model, "config")
    assert_greedy(model, stock_model("qwen3_moe"), max_new_tokens=2)
