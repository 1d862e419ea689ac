"""python -m ex_kernels verify and info."""

from types import SimpleNamespace

import pytest
import torch

import ex_kernels
from cases import CASES
from ex_kernels import _info, verify
from ex_kernels.__main__ import main
from ex_kernels.portable import supported_ops
from support import tier
from support.process import run_python


@pytest.fixture
def only_hgemm(monkeypatch):
    checks = {"hgemm": verify.all_checks()["hgemm"]}
    monkeypatch.setattr(verify, "all_checks", lambda: checks)


@pytest.mark.slow
def test_verify_passes_every_op(device, capsys):
    status = main(["verify", "--device", str(device)])
    output = capsys.readouterr().out
    assert status == 0, output
    assert f"tier        {tier(device)}: " in output
    assert {case.name for case in CASES} <= {line.split()[0] for line in output.splitlines() if " ok " in line}


@pytest.mark.parametrize(
    "spoil",
    [
        torch.zeros_like,
        lambda result: result * 1.05,
        lambda result: result.index_fill(0, torch.tensor([len(result) - 1]), torch.nan),
        lambda result: result[:, :-1],
        lambda result: result.view(7, 7, 7),
    ],
    ids=["zeros", "scaled", "one_row_of_nan", "shape", "raises"],
)
def test_verify_fails_on_a_wrong_op(only_hgemm, monkeypatch, capsys, spoil):
    monkeypatch.setattr(ex_kernels, "hgemm", lambda a, b: spoil(torch.ops.ex.hgemm(a, b)))
    assert main(["verify", "--device", "cpu"]) == 1
    assert "2 of 2 checks FAILED" in capsys.readouterr().out


@pytest.mark.slow
def test_info_as_a_program():
    output = run_python("-m", "ex_kernels", "info")
    report = dict(line.split(maxsplit=1) for line in output.splitlines())
    families = ["serves"] if report["tier"].startswith("portable") else []
    assert list(report) == ["ex_kernels", "Python", "torch", "kernels", "portable", "device", "tier", *families]
    assert report["ex_kernels"] == ex_kernels.__version__


def test_info_says_what_serves_each_family_on_the_portable_tier(monkeypatch):
    monkeypatch.setattr(_info, "device_tier", lambda device: ex_kernels.Tier("portable", "it is asked for"))
    lines = [line for line in _info.describe(torch.device("cpu")).splitlines() if line.startswith("serves")]
    families = {support.family for support in supported_ops().values()}
    assert len(lines) == len(families) > 1
    assert all(any(family in line for line in lines) for family in families)
    assert any("torch for" in line and "float32" in line for line in lines)


@pytest.mark.parametrize(
    ("text", "words"),
    [("gpu", "but needs cpu"), ("cuda:x", "but needs cpu"), ("cuda:-1", "but needs cpu"), ("cuda:999", "torch finds")],
    ids=["unknown", "letter", "negative", "absent"],
)
def test_bad_device(capsys, text, words):
    with pytest.raises(SystemExit, match="2"):
        main(["info", "--device", text])
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "targets", "runs"),
    [
        ((7, 0), "sm_75 sm_80 sm_90 sm_120 compute_120", False),
        ((7, 5), "sm_70", True),
        ((8, 9), "sm_80 sm_90", True),
        ((9, 0), "sm_80 sm_86", False),
        ((9, 0), "sm_90a", True),
        ((12, 0), "sm_90 compute_90", True),
        ((12, 0), "sm_90a compute_90a", False),
        ((10, 3), "sm_100f", True),
        ((9, 4), "gfx942", True),
    ],
)
def test_which_torch_builds_run_on_a_gpu(capability, targets, runs):
    assert _info.torch_has_code(capability, targets.split()) == runs


@pytest.mark.parametrize(("command", "status"), [("info", 0), ("verify", 1)])
def test_a_v100_beside_a_torch_without_volta(monkeypatch, capsys, command, status):
    v100 = SimpleNamespace(name="Tesla V100", major=7, minor=0, total_memory=2**34)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: v100)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "compute_120"])
    monkeypatch.setattr(_info, "device_tier", lambda device: ex_kernels.Tier("sm70", "it is built"))
    assert main([command, "--device", "cuda"]) == status
    output = capsys.readouterr().out
    assert "itself has no code for compute capability 7.0" in output
    assert "pip install torch==2.10.0" in output
