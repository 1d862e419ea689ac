"""`generate_batch` and transformers' manager on patched models: each answer is that of its prompt alone."""

import gc
import random
import weakref

import pytest
import torch

pytest.importorskip("transformers.models")

from transformers import ContinuousBatchingConfig, GenerationConfig

from ex_kernels.transformers.batching import paged
from ex_kernels.transformers.layers.decoder import Decoder
from support.generation import KINDS, Watch, assert_greedy, new_model, our_model, shrink, stock_model, use_graphs
from support.models import VOCABULARY, in_single_parts

LENGTHS, NEW = (11, 1, 23, 4, 9), 7
CPU = torch.device("cpu")


def prompts_of(lengths=LENGTHS):
    draw = random.Random(0)
    return [[draw.randrange(2, VOCABULARY) for _ in range(length)] for length in lengths]


def run(model, prompts, generation=None, **batching):
    config = GenerationConfig(**{"max_new_tokens": NEW, "do_sample": False, "eos_token_id": -1} | (generation or {}))
    return list(model.generate_batch(prompts, config, ContinuousBatchingConfig(**batching)).values())


def cache_of(tokens):
    return {
        "num_blocks": tokens // 4,
        "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size": 4,
    }


def alone(model, prompt, new=NEW, **options):
    ids = torch.tensor([prompt], device=model.device)
    return model.generate(ids, max_new_tokens=new, do_sample=False, **options)[0, len(prompt) :].tolist()


def assert_answers(answers, prompts, stock, dtype=torch.float32, new=NEW):
    """Each token is stock's choice after that prompt alone. In 16 bits, a few may be a near tie's other side."""
    assert [(answer.error, answer.prompt_ids) for answer in answers] == [(None, prompt) for prompt in prompts]
    assert [len(answer.generated_tokens) for answer in answers] == [new] * len(prompts)
    matches = []
    for answer in answers:
        with torch.no_grad():
            logits = stock(torch.tensor([answer.prompt_ids + answer.generated_tokens[:-1]])).logits[0, -new:]
        matches.append(logits.argmax(1) == torch.tensor(answer.generated_tokens))
    assert torch.cat(matches).float().mean() >= (1 if dtype == torch.float32 else 0.85)


@pytest.fixture
def graphs(device, monkeypatch):
    use_graphs(device, monkeypatch)
    if device.type == "cpu":
        monkeypatch.setattr(paged, "kept_bytes", lambda devices: 2**30)
    return Watch(monkeypatch)


@pytest.mark.parametrize("family", [*KINDS, "mixtral"])
def test_each_answer_of_a_ragged_batch_is_that_of_its_prompt_alone(family, device, graphs, monkeypatch):
    """Prompts are cut, share batches with decoding requests, and take over the seats and pages of those that end."""
    shrink(monkeypatch)
    model, prompts = our_model(family, device), prompts_of()
    answers = run(model, prompts, max_batch_tokens=8, max_requests_per_batch=3)
    assert_answers(answers, prompts, stock_model(family), model.dtype)
    assert graphs.replays > 0


def test_generate_batch_works_on_a_patched_model_with_no_settings(device):
    model, prompts = our_model("qwen3_moe", device), prompts_of()
    answers = list(model.generate_batch(prompts, max_new_tokens=NEW).values())
    assert_answers(answers, prompts, stock_model("qwen3_moe"), model.dtype)
    assert model.generation_config.eos_token_id is None


def test_a_second_call_replays_the_graphs_of_the_first_and_generate_still_works(device, graphs):
    model, prompts = our_model("qwen3_moe", device), prompts_of()
    first = run(model, prompts)
    captures, replays = graphs.captures, graphs.replays
    second = run(model, prompts)
    assert (captures, graphs.captures, graphs.replays - replays) == (1, 1, NEW - 1)
    assert_answers(second, prompts, stock_model("qwen3_moe"), model.dtype)
    assert [answer.generated_tokens for answer in first] == [answer.generated_tokens for answer in second]
    assert_greedy(model, stock_model("qwen3_moe"))


def test_a_batch_shares_its_launches_and_only_last_tokens_get_logits(monkeypatch):
    model, rows, logits = our_model("qwen3_moe", CPU), [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda self, stream: rows.append(len(stream.update)) or logits(self, stream))
    run(model, prompts_of())
    assert rows == [len(LENGTHS)] * NEW


def test_a_full_cache_starts_requests_afresh_and_fails_only_one_that_cannot_fit(monkeypatch, caplog):
    shrink(monkeypatch)
    model, prompts = our_model("gpt_oss", CPU), prompts_of((7, 8, 6, 26, 40))
    *answers, cut, refused = run(model, prompts, **cache_of(28), safety_margin=0.0)
    assert_answers(answers, prompts[:3], stock_model("gpt_oss"))
    assert "starts requests afresh" in caplog.text
    assert "filled the cache" in cut.error
    assert cut.generated_tokens == alone(model, prompts[3], 2)
    assert "28" in refused.error


def test_linear_attention_and_layers_with_hooks_take_requests_in_turn(caplog):
    prompts = prompts_of((5, 3))
    run(our_model("qwen3_5_moe_text", CPU), prompts, {"max_new_tokens": 1})
    assert "in turn, because transformers' scheduler has no state for linear attention" in caplog.text
    answers = run(in_single_parts(new_model("gpt_oss", CPU)), prompts, {"max_new_tokens": 4})
    assert_answers(answers, prompts, stock_model("gpt_oss"), new=4)
    assert "in turn, because a GptOssDecoderLayer has a hook" in caplog.text


def results_of(model, requests, **batching):
    """Each request is the arguments of `add_request`."""
    config = GenerationConfig(max_new_tokens=NEW, do_sample=False)
    with model.continuous_batching_context_manager(
        config, continuous_batching_config=ContinuousBatchingConfig(**batching)
    ) as manager:
        ids = [manager.add_request(**request) for request in requests]
        results = {result.request_id: result for result in (manager.get_result(timeout=60) for _ in ids)}
    return [results[each] for each in ids]


def test_each_request_has_its_own_settings(device, graphs):
    model, prompt = our_model("qwen3_moe", device), prompts_of()[0]
    settings = [
        {}, {"repetition_penalty": 5.0}, {"temperature": 3.0, "top_p": 1e-6}, {"temperature": 3.0, "seed": 1},
        {"temperature": 3.0, "seed": 1}, {"temperature": 3.0, "seed": 2},
    ]  # fmt: skip
    requests = [{"input_ids": prompt, "max_new_tokens": 12, **each} for each in settings]
    greedy, penalized, narrow, drawn, again, other = (each.generated_tokens for each in results_of(model, requests))
    assert len({tuple(greedy), tuple(penalized), tuple(drawn), tuple(other)}) == 4
    assert (greedy[0], drawn[0]) == (narrow[0], again[0])
    if model.dtype == torch.float32:
        assert (greedy, drawn) == (narrow, again)
        assert (greedy, penalized) == (alone(model, prompt, 12), alone(model, prompt, 12, repetition_penalty=5.0))


def test_the_configs_stop_token_processors_and_log_probabilities():
    model, prompt = our_model("qwen3_moe", CPU), prompts_of()[0]
    tokens = alone(model, prompt)
    (stopped,) = run(model, [prompt], {"eos_token_id": tokens[2]}, return_logprobs=True)
    assert stopped.generated_tokens == tokens[: tokens.index(tokens[2]) + 1]
    with torch.no_grad():
        logprobs = stock_model("qwen3_moe")(torch.tensor([prompt])).logits[0, -1].log_softmax(0)
    assert stopped.logprobs[0] == pytest.approx(float(logprobs.max()), abs=1e-4)
    (suppressed,) = run(model, [prompt], {"suppress_tokens": tokens[:1], "max_new_tokens": 1})
    assert suppressed.generated_tokens == [int(logprobs.topk(2).indices[1])]


def test_sampling_follows_the_config_and_repeats_with_a_seed():
    model, prompt = our_model("qwen3_moe", CPU), prompts_of()[3]
    config = {"do_sample": True, "top_k": 3, "temperature": 5.0, "max_new_tokens": 1}
    first, again = ([each.generated_tokens[0] for each in run(model, [prompt] * 40, config, seed=1)] for _ in range(2))
    with torch.no_grad():
        largest = stock_model("qwen3_moe")(torch.tensor([prompt])).logits[0, -1].topk(3).indices
    assert first == again
    assert set(first) == set(largest.tolist())


def test_each_return_sequence_is_a_request():
    config = GenerationConfig(do_sample=True, temperature=5.0, num_return_sequences=3, max_new_tokens=4)
    with our_model("qwen3_moe", CPU).continuous_batching_context_manager(config) as manager:
        manager.add_request([3, 4, 5], "a")
        results = [manager.get_result(timeout=60) for _ in range(3)]
    assert {each.request_id for each in results} == {"a", "a__child#0", "a__child#1"}
    assert len({tuple(each.generated_tokens) for each in results}) == 3


def test_a_bad_request_fails_alone():
    faults = {
        "empty": {"input_ids": []}, "vocabulary": {"input_ids": [VOCABULARY]}, "integer": {"input_ids": [1.5]},
        "max_new_tokens": {"max_new_tokens": 0}, "temperature": {"temperature": -1.0}, "top_k": {"top_k": 0.5},
        "top_p": {"top_p": float("nan")}, "colour": {"colour": 1},
    }  # fmt: skip
    prompt = prompts_of()[0]
    good, *bad = results_of(
        our_model("qwen3_moe", CPU), [{"input_ids": prompt} | each for each in ({}, *faults.values())]
    )
    assert_answers([good], [prompt], stock_model("qwen3_moe"))
    assert [cause for cause, result in zip(faults, bad, strict=True) if cause not in result.error] == []


def test_a_stream_that_is_cancelled_frees_its_seat():
    model, prompt = our_model("qwen3_moe", CPU), prompts_of()[0]
    config = ContinuousBatchingConfig(max_requests_per_batch=1)
    with model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        manager.add_request([5, 6], "endless", max_new_tokens=10**6, streaming=True)
        manager.add_request(prompt, "next", max_new_tokens=NEW)
        assert [len(manager.get_result(timeout=60).generated_tokens) for _ in range(3)] == [1, 2, 3]
        manager.cancel_request("endless")
        while (result := manager.get_result(timeout=60)).request_id != "next":
            pass
    assert_answers([result], [prompt], stock_model("qwen3_moe"))


def test_running_out_of_memory_fails_the_running_requests_and_no_others(monkeypatch):
    errors, logits = [torch.OutOfMemoryError("no memory")], Decoder.logits

    def fail_once(decoder, stream):
        if errors:
            raise errors.pop()
        return logits(decoder, stream)

    monkeypatch.setattr(Decoder, "logits", fail_once)
    prompts = prompts_of((5, 3))
    failed, served = run(our_model("qwen3_moe", CPU), prompts, max_requests_per_batch=1)
    assert failed.error == "no memory"
    assert_answers([served], prompts[1:], stock_model("qwen3_moe"))


def test_a_kept_manager_serves_again_and_a_finished_one_lets_go_of_the_model():
    model, prompts = new_model("qwen3_moe", CPU), prompts_of((5, 3))
    for _ in range(2):
        answers = model.generate_batch(prompts, max_new_tokens=2, persistent_manager=True).values()
        assert_answers(list(answers), prompts, stock_model("qwen3_moe"), new=2)
    model.destroy_cached_continuous_batching_manager()
    gc.disable()
    try:
        run(model, prompts, {"max_new_tokens": 2})
        reference = weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_another_attention_is_left_to_transformers(caplog):
    model = new_model("qwen3_moe", CPU)
    model.set_attn_implementation("sdpa")
    assert type(model.init_continuous_batching(GenerationConfig())).__module__.startswith("transformers.")
    assert "leaves continuous batching of Qwen3MoeForCausalLM to transformers" in caplog.text
