"""The openai package talks to one real `python -m ex_kernels serve`, whose answers are stock transformers'."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("transformers.models")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")
pytest.importorskip("openai")

import openai
import psutil

import ex_kernels
from support.chat_model import CONTEXT, greedy, save_chat_model, user
from support.models import tiny_model

pytestmark = pytest.mark.slow
KEY, NAME, MAX_BYTES = "the-key", "tiny", 100_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("served"))
    log = tmp_path_factory.mktemp("log") / "serve.log"
    flags = ["--device=cpu", "--port=0", f"--name={NAME}", f"--max-request-bytes={MAX_BYTES}"]
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "ex_kernels", "serve", folder, *flags],
            cwd=Path(ex_kernels.__file__).resolve().parents[1],
            env=os.environ | {"EX_KERNELS_API_KEY": KEY, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + 300
        while not (found := re.search(r"Serving tiny at http://127\.0\.0\.1:(\d+)/v1", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield SimpleNamespace(port=int(found[1]), process=psutil.Process(process.pid), log=log)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) in (0, 130)
        assert "Traceback" not in log.read_text(), log.read_text()
    finally:
        process.kill()


@pytest.fixture(scope="module")
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)  # not through a proxy
    url = f"http://127.0.0.1:{server.port}/v1"
    with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=60, http_client=direct) as client:
        yield client


@pytest.fixture(scope="module")
def stock():
    return tiny_model("qwen3_moe")


def chat(client, text, **options):
    return client.chat.completions.create(model=NAME, messages=user(text), **{"max_tokens": 12} | options)


def said(response):
    if isinstance(response, openai.Stream):
        return "".join(chunk.choices[0].delta.content or "" for chunk in response if chunk.choices)
    return response.choices[0].message.content


def send(server, path, body, method="POST"):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
    return connection


def reply(connection):
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_it_says_what_it_chose(server):
    assert re.search(r"Loading weights.*Loaded \S+: float32 on cpu", server.log.read_text(), re.DOTALL)


def test_model_list(client):
    assert [model.id for model in client.models.list()] == [NAME]


def test_chat(client, stock):
    expected = greedy(stock, user("Hello"), 12)
    response = chat(client, "Hello")
    assert (said(response), response.model, response.choices[0].finish_reason) == (expected, NAME, "length")
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len("[u]Hello;[a]"), 12)
    assert said(chat(client, [{"type": "text", "text": "Hello"}], max_completion_tokens=5)) == expected[:5]
    assert said(chat(client, "Hello", stream=True, stream_options={"include_usage": True})) == expected


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions(client, stock):
    request, expected = {"model": NAME, "prompt": "Once upon", "max_tokens": 9}, greedy(stock, "Once upon", 9)
    assert client.completions.create(**request).choices[0].text == expected
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)) == expected


def test_responses(client, stock):
    request, expected = {"model": NAME, "input": "Hello", "max_output_tokens": 7}, greedy(stock, user("Hello"), 7)
    assert client.responses.create(**request).output_text == expected
    events = client.responses.create(**request, stream=True)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_answer_and_is_left_out(client, stock, stream):
    whole = greedy(stock, user("Hello"), 12)
    stop = whole[6:9]
    assert said(chat(client, "Hello", stop=stop, stream=stream, max_tokens=None)) == whole[: whole.index(stop)]


def test_each_request_has_its_own_sampling(client, stock):
    likeliest = greedy(stock, user("Hello"), 12)
    assert len({likeliest, *(said(chat(client, "Hello", temperature=2)) for _ in range(2))}) == 3
    assert said(chat(client, "Hello", temperature=2, seed=-5)) == said(chat(client, "Hello", temperature=2, seed=-5))
    for narrow in ({"top_p": 1e-6}, {"extra_body": {"top_k": 1}}, {"temperature": 1e-40}):
        assert said(chat(client, "Hello", **{"temperature": 2} | narrow)) == likeliest


def test_eight_clients_at_once(client, stock):
    texts = [f"Client {index}" + "!" * 7 * index for index in range(8)]

    def ask(index):
        same_id = {"x-request-id": "one"}  # the client's to choose, so it must not tell answers apart
        return said(chat(client, texts[index], max_tokens=6 + index, stream=index % 2 == 0, extra_headers=same_id))

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(ask, range(8)))
    assert answers == [greedy(stock, user(text), 6 + index) for index, text in enumerate(texts)]
    assert len(set(answers)) == 8


def becomes(server, busy):
    """Whether the process starts, or stops, to use the CPU."""
    return any((server.process.cpu_percent(0.3) > 5) == busy for _ in range(40))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_place(server, client, stock, stream):
    endless = [send(server, "/v1/chat/completions", {"messages": user("Go on"), "stream": stream}) for _ in range(2)]
    time.sleep(0.3)
    assert becomes(server, busy=True)
    for connection in endless:
        connection.close()
    assert becomes(server, busy=False)
    assert said(chat(client, "Hello")) == greedy(stock, user("Hello"), 12)


def test_a_wrong_key(server, client):
    for key in ("wrong", KEY + "x", KEY[:-1]):
        with pytest.raises(openai.AuthenticationError, match="API key"):
            chat(client.with_options(api_key=key), "Hello")
    for path, status in (("/v1/models", 401), ("/health", 200)):
        (connection := http.client.HTTPConnection("127.0.0.1", server.port)).request("GET", path)
        assert reply(connection)[0] == status


BAD_CHATS = [
    ({"messages": None}, 400, "messages is None"),
    ({"messages": []}, 400, "at least one message"),
    ({"messages": ["Hello"]}, 400, "messages[0] is"),
    ({"messages": [{"role": "king", "content": "Hello"}]}, 400, "messages[0].role"),
    ({"messages": user(7)}, 400, "messages[0].content"),
    ({"messages": user([{"type": "text"}])}, 400, "a text of messages[0]"),
    ({"messages": user("\ud800")}, 400, "does not make a prompt"),
    ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, 400, "arguments"),
    ({"messages": user("x" * CONTEXT)}, 400, f"the context length is {CONTEXT}"),
    ({"messages": user("x" * MAX_BYTES)}, 413, f"{MAX_BYTES} bytes"),
    ({"max_tokens": CONTEXT, "stream": True}, 400, f"max_tokens is {CONTEXT}"),
    ({"max_tokens": 0}, 400, "max_tokens is 0"),
    ({"max_tokens": "9"}, 400, "whole number"),
    ({"temperature": float("nan")}, 400, "temperature is nan"),
    ({"top_p": 2}, 400, "top_p is 2"),
    ({"seed": 2**64}, 400, "seed is"),
    ({"stop": [1]}, 400, "stop is"),
    ({"stream": "yes"}, 400, "stream is"),
    ({"tools": ["search"]}, 400, "tools is"),
    ({"n": 2}, 400, "n is set"),
    ({"generation_config": '{"num_beams": 1000}'}, 400, "generation_config is set"),
    ({"chat_template_kwargs": {"chat_template": "mine"}}, 400, "only variables of the template"),
    ({"colour": "red"}, 422, "colour"),
]


def test_bad_requests_are_refused_and_harm_no_other(server, client, stock):
    under_way = chat(client, "Hello", max_tokens=30, stream=True)
    cases = [("chat/completions", {"messages": user("Hello")} | change, *rest) for change, *rest in BAD_CHATS]
    cases += [("chat/completions", body, 400, "JSON object") for body in ("{", "[]", "")]
    cases += [
        ("completions", {"prompt": ""}, 400, "the prompt is empty"),
        ("completions", {"prompt": [1]}, 400, "prompt is [1]"),
        ("completions", iter([b" " * (MAX_BYTES + 1)]), 413, "bytes"),  # in chunks, so with no stated length
        ("responses", {}, 400, "input"),
    ]
    for path, body, status, words in cases:
        got, text = reply(send(server, f"/v1/{path}", body))
        assert got == status and words in text, (words, got, text)
    assert said(under_way) == greedy(stock, user("Hello"), 30)


def test_no_request_fetches_a_url(server):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        url = f"http://127.0.0.1:{mock.getsockname()[1]}/picture.png"
        for kind in ("image_url", "video_url", "audio_url", "input_image"):
            messages = user([{"type": kind, kind: {"url": url}, "image_url": url}])
            for path, field in (("chat/completions", "messages"), ("responses", "input")):
                status, text = reply(send(server, f"/v1/{path}", {field: messages}))
                assert status == 400 and "only text is served" in text
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()


def test_no_request_loads_or_unloads_a_model(server, client, stock, tmp_path):
    other = str(save_chat_model(tmp_path, "llama"))
    with pytest.raises(openai.NotFoundError, match="has only"):
        client.chat.completions.create(model=other, messages=user("Hello"))
    for path in ("/load_model", "/reset", "/v1/audio/transcriptions", "/v1/systemone"):
        assert reply(send(server, path, {"model": other}))[0] == 404
    assert said(chat(client, "Hello")) == greedy(stock, user("Hello"), 12)
