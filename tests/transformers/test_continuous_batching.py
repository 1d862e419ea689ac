"""`generate_batch` and transformers' manager on patched models: each answer is that of its prompt alone."""

import gc
import random
import weakref

import pytest
import torch

pytest.importorskip("transformers.models")

from transformers import ContinuousBatchingConfig, GenerationConfig

from ex_kernels.transformers import patch
from ex_kernels.transformers.batching import paged
from support.generation import KINDS, Watch, new_model, our_model, shrink, stock_model, use_graphs
from support.models import VOCABULARY, in_single_parts, recorded_ops, tiny_model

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
