"""`python -m ex_kernels chat`, and the flags that it shares with `serve`."""

import io
import re
import socket
import sys
from unittest.mock import Mock

import pytest

pytest.importorskip("transformers.models")

import ex_kernels.transformers
from ex_kernels.__main__ import main
from ex_kernels.transformers.commands.conversation import Conversation
from ex_kernels.transformers.commands.settings import Settings
from support.chat_model import CONTEXT, character_tokenizer, greedy, save_chat_model, user
from support.models import recorded_ops, tiny_model
from support.process import run_python

# Like Qwen3.5's, it opens an answer with something that it leaves out of past ones.
REWRITING = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }};{% endfor %}{{ '[a]<' if add_generation_prompt }}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_chat_model(tmp_path_factory.mktemp("chat")))


@pytest.fixture
def chat(folder, monkeypatch, capsys):
    def chat(lines, *flags, device="cpu"):
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
        assert main(["chat", folder, f"--device={device}", "--max-new-tokens=6", *flags]) == 0
        return capsys.readouterr()

    return chat


def test_a_conversation(chat):
    output, log = chat("Hello\nAnd?\n/clear\nHello\n\nUnread\n", "--system=Be brief")
    stock, messages = tiny_model("qwen3_moe"), [{"role": "system", "content": "Be brief"}, *user("Hello")]
    first = greedy(stock, messages, 6)
    second = greedy(stock, [*messages, {"role": "assistant", "content": first}, *user("And?")], 6)
    assert output == f"> {first}\n> {second}\n> > {first}\n> "
    assert "float32 on cpu" in log
    cached = re.findall(r"\[6 tokens, [\d.]+ tokens/s; .*; (\d+) from the cache\]", log)
    assert cached == ["0", str(len("[s]Be brief;[u]Hello;[a]") + 5), "0"]


def test_the_defaults_suit_the_device(chat, device):
    _, log = chat("Hello\nAnd?\n", device=device)
    assert log.count("[6 tokens") == 2
    assert ("float32 on cpu" if device.type == "cpu" else "no experts in host memory") in log


def test_a_full_context_loses_only_that_turn(chat):
    output, log = chat(f"{'x' * 40}\nHello\n", "--context-length=16")
    assert "that makes 47 tokens, but the context length is 16" in log
    assert greedy(tiny_model("qwen3_moe"), user("Hello"), 4) + "\n" in output


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_text"])
def test_a_cache_that_cannot_be_rewound_outlives_a_rewritten_or_stopped_answer(family):
    stock, tokenizer = tiny_model(family), character_tokenizer()
    tokenizer.chat_template = REWRITING
    conversation = Conversation(ex_kernels.transformers.patch(tiny_model(family)), tokenizer, CONTEXT)
    history = ""
    for text in ("Hello there", "And?", "Why?"):
        with pytest.raises(KeyboardInterrupt):
            conversation.answer(text, Settings(5), Mock(put=Mock(side_effect=[None, None, KeyboardInterrupt])))
        answer = tokenizer.decode(conversation.answer(text, Settings(5)))
        history += f"[u]{text};"
        assert answer == greedy(stock, history + "[a]<", 5)
        assert conversation.cached_tokens == len(history)
        history += f"[a]{answer};"
    conversation.answer("So?", Settings(1))
    assert conversation.cached_tokens == len(history) - len(f"[a]{answer};")


def test_the_flags_reach_load(chat):
    with recorded_ops() as calls:
        _, log = chat("Hello\n", "--quantize=int4", "--group-size=32", "--dtype=bfloat16", "--local-files-only")
    assert "bfloat16 on cpu" in log and calls.of_packed_experts


def test_experts_in_host_memory_and_an_8_bit_cache(chat, device):
    flags = "Hello\nAnd?\n", "--cache-dtype=fp8", "--dtype=float16"
    resident, _ = chat(*flags, device=device)
    output, log = chat(*flags, "--expert-memory=500000", device=device)
    assert "experts in host memory, with a budget of" in log and "an fp8 cache" in log
    assert output == resident and log.count("[6 tokens") == 2


@pytest.mark.parametrize(
    ("command", "flag", "words"),
    [
        ("chat", "--quantize=int3", "int3"),
        ("chat", "--max-memory=0=1GiB", "needs --device-map"),
        ("chat", f"--context-length={CONTEXT + 1}", f"the model's is {CONTEXT}"),
        ("serve", "--api-key=", "is empty"),
    ],
)
def test_a_bad_setting_gets_a_sentence(folder, capsys, command, flag, words):
    assert main([command, folder, "--device=cpu", flag]) == 1
    assert words in capsys.readouterr().err.splitlines()[-1]


def test_a_folder_without_a_model(tmp_path, capsys):
    assert main(["chat", str(tmp_path), "--device=cpu"]) == 1
    assert str(tmp_path) in capsys.readouterr().err


def test_a_taken_port_is_refused_before_the_load(folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", folder, "--device=cpu", f"--port={taken.getsockname()[1]}"]) == 1
    assert capsys.readouterr().err.startswith("serve: cannot listen on 127.0.0.1")


def test_serve_names_a_missing_package(folder, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", folder, "--device=cpu"]) == 1
    assert "pip install uvicorn" in capsys.readouterr().err


@pytest.mark.slow
def test_only_chat_and_serve_need_transformers():
    program = """
import sys
sys.modules["transformers"] = None
sys.stderr = sys.stdout
from ex_kernels.__main__ import main
print(main(["info", "--device=cpu"]), main(["chat", "model", "--device=cpu"]))
"""
    *_, refusal, statuses = run_python("-c", program).splitlines()
    assert statuses == "0 1" and "pip install 'transformers" in refusal
