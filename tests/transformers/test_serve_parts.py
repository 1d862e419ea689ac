"""The server's engines, stop strings and parsing, within this process."""

import asyncio
import json
from contextlib import aclosing, closing

import pytest

pytest.importorskip("transformers.models")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")
pytest.importorskip("openai")

import httpx
import tokenizers
import torch
import transformers

from ex_kernels.transformers import patch
from ex_kernels.transformers._compat_server import build_app
from ex_kernels.transformers.batching.engine import Engine
from ex_kernels.transformers.commands.batches import Batches
from ex_kernels.transformers.commands.gate import Gate
from ex_kernels.transformers.commands.service import Service
from ex_kernels.transformers.commands.settings import Settings
from ex_kernels.transformers.commands.stops import StopFilter
from ex_kernels.transformers.commands.turns import Turns
from support.chat_model import CONTEXT, character_tokenizer, greedy, user
from support.models import tiny_model

TOKENIZER = character_tokenizer()
CHAT_ML = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' }}"


async def answer(engine, text, settings):
    return TOKENIZER.decode([token async for token in engine.generate(TOKENIZER.encode(text), settings)])


@pytest.mark.parametrize(
    ("kind", "family"), [(Turns, "qwen3_moe"), (Batches, "qwen3_moe"), (Batches, "qwen3_5_moe_text")]
)
def test_an_abandoned_request_frees_its_place(kind, family, device):
    model = patch(tiny_model(family, device, torch.float32 if device.type == "cpu" else torch.float16))
    expected = greedy(model, "Hello", 3)

    async def abandon_and_ask():
        async with aclosing(engine.generate([5, 6, 7], Settings(CONTEXT - 3))) as endless:
            await anext(endless)
            waiting = asyncio.create_task(answer(engine, "Hello", Settings(3)))
            await asyncio.sleep(0)
        return await asyncio.wait_for(waiting, 30)

    with closing(kind(model, CONTEXT)) as engine:
        assert asyncio.run(abandon_and_ask()) == expected


def test_requests_share_their_steps_and_may_fill_the_context(monkeypatch):
    sizes, launch = [], Engine.launch
    monkeypatch.setattr(Engine, "launch", lambda self, spans: sizes.append(len(spans)) or launch(self, spans))

    async def ask():
        return await asyncio.gather(*(answer(engine, text, Settings(20)) for text in ("One", "Two", "Six")))

    with closing(Batches(patch(tiny_model("qwen3_moe")), 23)) as engine:
        assert asyncio.run(ask()) == [greedy(tiny_model("qwen3_moe"), text, 20) for text in ("One", "Two", "Six")]
    assert max(sizes) == 3


async def post(service, **body):
    transport = httpx.ASGITransport(Gate(build_app(service), None, 10_000))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        return await client.post("/v1/chat/completions", json={"messages": user("Hello"), "max_tokens": 4} | body)


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize("kind", [Turns, Batches])
def test_a_failed_step_is_reported_and_the_next_request_is_served(kind, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError('a "broken"\nstep')

    async def ask():
        with monkeypatch.context() as broken:
            broken.setattr(*((model, "generate") if kind is Turns else (Engine, "launch")), fail)
            plain, streamed = await post(service), await post(service, stream=True)
        assert plain.status_code == 500 and "broken" in plain.json()["error"]["message"]
        assert "broken" in events(streamed)[-1]["error"]
        return (await post(service)).json()["choices"][0]["message"]["content"]

    model = patch(tiny_model("qwen3_moe"))
    with closing(kind(model, 100)) as engine:
        service = Service("tiny", model, TOKENIZER, engine)
        assert asyncio.run(ask()) == greedy(model, user("Hello"), 4)


def test_reasoning_and_tool_calls_of_a_text_model():
    class Script:
        context_length = 1000

        async def generate(self, prompt, settings):
            call = "<tool_call><function=look><parameter=city>Oslo</parameter></function></tool_call>"
            for token in TOKENIZER.encode(f"<think>Hm</think>{call}<|im_end|>"):
                yield token

    (tokenizer := character_tokenizer()).chat_template = CHAT_ML
    service = Service("tiny", tiny_model("qwen3_5_moe_text"), tokenizer, Script())
    (choice,) = asyncio.run(post(service, max_tokens=500)).json()["choices"]
    assert (choice["finish_reason"], choice["message"]["reasoning_content"]) == ("tool_calls", "Hm")
    deltas = [event["choices"][0]["delta"] for event in events(asyncio.run(post(service, max_tokens=500, stream=True)))]
    for message in (choice["message"], next(delta for delta in deltas if "tool_calls" in delta)):
        assert message["tool_calls"][0]["function"] == {"name": "look", "arguments": '{"city": "Oslo"}'}


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("ab.cd", ["."], "ab"),
        ("ab.cd", ["cd", "b."], "a"),
        ("aab.cé!", ["b.cd", "é!"], "aab.c"),
        ("ab.cé", ["é!"], "ab.cé"),
        ("ab.cd", ["ab"], ""),
    ],
)
def test_a_stop_string_may_start_within_a_token(text, stops, expected):
    words = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "ab."]
    merges = [("a", "b"), ("ab", ".")]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: index for index, word in enumerate(words)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    stop_filter = StopFilter(tokenizer, stops)
    passed = [out for token in tokenizer.encode(text) if not stop_filter.has_stopped for out in stop_filter.feed(token)]
    assert tokenizer.decode(passed + stop_filter.flush()) == expected
