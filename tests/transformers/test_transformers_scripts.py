"""The examples and benchmarks that run whole models, on a small one."""

import importlib.util
import io
import re
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers.models")

import tokenizers
import transformers

from support import tier
from support.models import SHARED, VOCABULARY, recorded_ops, tiny_model
from support.process import torchrun

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.skipif(not (ROOT / "examples").exists(), reason="the tests were copied without the examples")


def load_script(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, ROOT / path)
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    return script


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint whose words are w0, w1 and so on."""
    folder = tmp_path_factory.mktemp("model")
    tiny_model("granitemoe", intermediate_size=128).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", model_input_names=["input_ids", "attention_mask"]
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} w2 {% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    def run(path, *arguments):
        monkeypatch.setattr(sys, "argv", [path, "--model", str(folder), *map(str, arguments)])
        with recorded_ops() as calls:
            load_script(path).main()
        return capsys.readouterr().out, calls

    return run


def test_chat_compares_a_padded_batch_with_stock(run):
    output, calls = run("examples/chat.py", "--device=cpu", "--compare", "--max-new-tokens=5", "w7", "w8 w9 w10 w11")
    assert "All 10 tokens equal those of stock transformers." in output
    assert (calls["fused_moe_forward"], calls["paged_attention"], calls["sample"]) == (10, 8, 5)


def test_chat_holds_a_conversation(run, device, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("w7 w8\nw9\n\nw10\n"))
    output, calls = run("examples/chat.py", "--device", device.type, "--int4", "--max-new-tokens=3")
    assert re.fullmatch(r"(> (w\d+ ?){1,3}\n){2}> ", output)
    has_graph = device.type == "cuda" and tier(device) != "torch"  # whose replays launch nothing from Python
    assert calls["fused_moe_forward_quantized"] == (12 if has_graph else 16)


def test_perplexity(run, tmp_path):
    (text := tmp_path / "text").write_text(" ".join(f"w{i}" for i in range(2, 60)))
    output, calls = run("benchmarks/perplexity.py", text, "--device=cpu", "--tokens=40", "--group-size=32")
    stock, patched, rounded = map(float, re.findall(r": ([\d.]+)\n", output))
    assert patched == pytest.approx(stock, rel=1e-4)
    assert 1e-4 < abs(rounded / stock - 1) < 0.1
    assert (calls["fused_moe_forward"], calls["fused_moe_forward_quantized"]) == (2, 2)
    output, calls = run("benchmarks/perplexity.py", text, "--device=cpu", "--tokens=40", "--format", "int8", "mxfp4")
    fine, coarse = (abs(float(value) / stock - 1) for value in re.findall(r"(?:int8|mxfp4): ([\d.]+)\n", output))
    assert 0 < fine < coarse < 0.2 and calls["linear_quantized"]


@pytest.mark.slow
def test_several_gpus_prints_one_ranks_text(folder):
    output = torchrun(ROOT / "examples/several_gpus.py", "--model", folder, "--max-new-tokens=6", "w7 w8")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (tokens,) = model.generate(torch.tensor([[7, 8]]), max_new_tokens=6, do_sample=False).tolist()
    assert output.splitlines()[-1] == " ".join(f"w{token}" for token in tokens if token)


@pytest.fixture
def whole_model():
    script = load_script("benchmarks/whole_model.py")
    script.SHAPE |= {name: SHARED[name] for name in ("vocab_size", "hidden_size")}
    script.SHAPE |= {"head_dim": 8, "num_experts": 16, "moe_intermediate_size": 32}
    script.PREFILL_TOKENS, script.PROMPT_TOKENS, script.STEPS = 24, 8, 2
    return script


def test_whole_model_prints_each_row(whole_model, capsys):
    whole_model.main(["--device=cpu", "--layers=1", "--rounds=1", "--kernels"])
    output = capsys.readouterr().out
    rows = re.findall(r"^(\w+) +stock +[\d.]+ ms +patched +[\d.]+ ms +[\d.]+x$", output, re.MULTILINE)
    assert rows == ["prefill", "eager", "static", "call"]
    assert output.count("1 x ex::fused_moe_forward") == 3


def test_whole_model_fails_on_wrong_logits(whole_model):
    whole_model.patch = lambda model: model.lm_head.register_forward_hook(lambda _, __, out: -out) and model
    with pytest.raises(SystemExit, match="logits are wrong"):
        whole_model.main(["--device=cpu", "--layers=1", "--rounds=1", "--only", "prefill"])
