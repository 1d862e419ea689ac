"""The race on whole models, with small checkpoints, the CPU and a stand-in for vLLM."""

import fcntl
import importlib
import json
import os
import threading
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("transformers.models")

from safetensors.torch import load_file

FOLDER = Path(__file__).resolve().parents[2] / "benchmarks"
NAMES = ("model_engines", "model_measures", "model_table", "published_models", "random_checkpoints", "time_model")
SMALL = {
    "vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 32, "num_experts_per_tok": 2,
}  # fmt: skip
QWEN = SMALL | {"num_experts": 4, "moe_intermediate_size": 128}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    "head_dim": 256, "shared_expert_intermediate_size": 32,
}  # fmt: skip
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
STAND_IN = """
from types import SimpleNamespace
__version__, SamplingParams = "0.26.0", SimpleNamespace

class LLM:
    def __init__(self, folder, **settings):
        print("a line of the log")

    def generate(self, prompts, options, use_tqdm):
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=[7] * options.max_tokens)]) for _ in prompts]
"""


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return SimpleNamespace(**{name: importlib.import_module(name) for name in NAMES})


def small(published):
    settings = published.settings
    if "text_config" in settings:
        changes = {"text_config": settings["text_config"] | QWEN | DELTA, "vision_config": VISION}
    else:
        changes = QWEN if "num_experts" in settings else SMALL | {"num_local_experts": 4, "intermediate_size": 128}
    return published._replace(settings=settings | changes)


@pytest.fixture
def write(scripts, tmp_path):
    checkpoints = scripts.random_checkpoints
    return lambda name: checkpoints.write(small(checkpoints.MODELS[name]), tmp_path / name, "cpu")


@pytest.mark.parametrize("name", ["qwen3-30b", "qwen3.5-35b", "gpt-oss-20b"])
def test_a_checkpoint_loads_and_takes_every_measure(scripts, write, tmp_path, monkeypatch, name):
    sizes = {"PROMPT": 4, "LONG_PROMPT": 9, "ANSWER": 2, "FIRST_TOKENS": 1, "REQUESTS": 2}
    for constant, value in (sizes | {"REQUEST_LENGTHS": range(2, 6), "TOKEN_IDS": range(256)}).items():
        monkeypatch.setattr(scripts.model_measures, constant, value)
    monkeypatch.setattr(scripts.random_checkpoints, "SHARD_BYTES", 200_000)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    write(name)
    index = json.loads((tmp_path / name / "model.safetensors.index.json").read_text())
    shards = {path.name: load_file(path) for path in (tmp_path / name).glob("*.safetensors")}
    assert len(shards) > 1
    assert index["weight_map"] == {key: file for file, tensors in shards.items() for key in tensors}
    assert scripts.time_model.main([str(tmp_path), name, "ex_kernels", "--json", str(tmp_path / "a.json")]) == 0
    (result,) = scripts.model_table.read([tmp_path / "a.json"]).values()
    assert list(result.ms) == list(scripts.model_measures.MEASURES)
    assert 0.5 < result.weights_gib * 2**30 / index["metadata"]["total_size"] < 1.1


def test_holding_the_lock_delays_the_timing_and_not_the_loading(scripts, tmp_path, monkeypatch):
    loaded, timed = threading.Event(), threading.Event()

    def generate(prompts, new):
        timed.set()
        return [[7] * min(new, 8) for _ in prompts]

    def load(folder):
        loaded.set()
        return scripts.model_engines.Engine(generate, "1")

    monkeypatch.setitem(scripts.model_engines.ENGINES, "vllm", load)
    arguments = tmp_path, "qwen3-30b", "vllm", ["answer", "prompt"], tmp_path / "a.json"
    run = threading.Thread(target=scripts.time_model.run, args=arguments, daemon=True)
    with (tmp_path / "loading.lock").open("w") as another_loads:
        fcntl.flock(another_loads, fcntl.LOCK_SH)
        with (tmp_path / "timing.lock").open("w") as outsider:
            fcntl.flock(outsider, fcntl.LOCK_EX)
            run.start()
            assert loaded.wait(30) and not timed.wait(0.2)
        assert not timed.wait(0.2)
    run.join(30)
    result = json.loads((tmp_path / "a.json").read_text())
    assert list(result["ms"]) == ["prompt"]
    assert result["failed"] == {"answer": "RuntimeError: only 0 of 1 prompts got their 128 tokens"}


def test_the_table_merges_files_and_shows_failures(scripts, tmp_path, capsys):
    def save(engine, ms, failed=(), setup="H100", tokens=(1, 2, 3)):
        size = 15.5 if engine == "ex_kernels" else None
        result = scripts.model_measures.Result("qwen3-30b", engine, "1", setup, size, 9, list(tokens), ms, dict(failed))
        (path := tmp_path / f"{len(os.listdir(tmp_path))}.json").write_text(json.dumps(asdict(result)))
        return str(path)

    ours = save("ex_kernels", {"step": 9, "prompt": 100}, {"answer": "broke"}), save("ex_kernels", {"step": 2})
    scripts.model_table.main([*ours, save("vllm", {"step": 5, "answer": 600}, tokens=(1, 2, 4))])
    output = " ".join(capsys.readouterr().out.split())
    assert "| qwen3-30b | ex_kernels | 15.5 | 2.00 | | 100 | FAILED | |" in output
    assert "| qwen3-30b | vLLM | | 5.00 | | | 600 | | | qwen3-30b | Speed-up | | 2.50 | | | | |" in output
    assert "agree on the first 2 of 3 tokens. - qwen3-30b in ex_kernels, answer: FAILED: broke" in output
    for file, words in ((save("vllm", {}, setup="H200"), "different setups"), (__file__, "is not a result")):
        with pytest.raises(SystemExit, match="2"):
            scripts.model_table.main([*ours, file])
        assert words in capsys.readouterr().err


@pytest.mark.slow
def test_the_race_runs_vllm_from_its_folder(scripts, write, tmp_path, monkeypatch, capfd):
    (package := tmp_path / "peers" / "vllm").mkdir(parents=True)
    (package / "__init__.py").write_text(STAND_IN)
    write("qwen3-30b")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    folders = [f"--vllm={package.parent}", f"--store={tmp_path}", f"--results={tmp_path / 'results'}"]
    assert scripts.published_models.main([*folders, "--only=qwen3-30b", "--engines=vllm", "--side-by-side"]) == 0
    output, progress = capfd.readouterr()
    assert "| qwen3-30b | vLLM " in output and "a line of the log" in progress
    assert os.listdir(tmp_path / "results") == ["qwen3-30b-vllm.json"]


def test_refusals(scripts, tmp_path, monkeypatch, capsys):
    def refusal(script, *flags):
        with pytest.raises(SystemExit, match="2"):
            script.main([*map(str, flags)])
        return capsys.readouterr().err

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no CUDA GPU" in refusal(scripts.published_models, "--only", "gpt-oss-20b")
    assert "holds the package vllm" in refusal(scripts.published_models, "--vllm", tmp_path)
    assert "has no qwen3-30b" in refusal(scripts.time_model, tmp_path, "qwen3-30b", "vllm", "--json", tmp_path / "a")
