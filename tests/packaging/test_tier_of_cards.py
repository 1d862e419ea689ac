"""Which tier each card gets: the real csrc/runtime/device.cpp and _extension.py, on a stand-in for CUDA's runtime."""

import contextlib
import os
import subprocess
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ex_build.toolkit import find_nvcc, inspect_toolkit
from ex_kernels import _extension
from ex_kernels.__main__ import main

CSRC = Path(__file__).parents[2] / "csrc"
NVCC_BUILD = "6.0;7.5 and PTX, with CUDA 12.9"


@pytest.fixture(scope="module")
def fake_gpu(tmp_path_factory):
    if not (nvcc := find_nvcc(os.environ)):
        (pytest.fail if os.environ.get("EX_KERNELS_RELEASE") == "1" else pytest.skip)("needs CUDA's headers")
    program = tmp_path_factory.mktemp("fake") / "gpu"
    includes = [f"-I{folder}" for folder in (CSRC, *inspect_toolkit(nvcc).include_dirs)]
    sources = [Path(__file__).with_name("fake_gpu.cpp"), CSRC / "runtime/device.cpp"]
    subprocess.run(["c++", "-std=c++17", *includes, *sources, "-o", program], check=True)
    return program


@pytest.fixture
def choose(fake_gpu, monkeypatch):
    """The tier, its reason and the warnings. `code` is what _C has for the card: 0 for nothing, None for no _C."""
    monkeypatch.delenv("EX_KERNELS_TIER", raising=False)

    def tier_of(name, capability, code, *, portable=NVCC_BUILD, portable_error="", may_pass=False):
        def device_info(index):
            printed = subprocess.check_output([fake_gpu, name, *map(str, capability), str(code)], text=True)
            return dict(zip(("tier", "error"), printed.split(":"), strict=True))

        def device_problem(index, flag):
            flag._obj.value = may_pass
            return portable_error.encode()

        module = SimpleNamespace(build_info=lambda: {"targets": "7.0;7.5", "test_tier": ""}, device_info=device_info)
        extension = _extension.Extension(None, "torch is old") if code is None else _extension.Extension(module)
        library = SimpleNamespace(ex_build_info=lambda: portable.encode(), ex_device_problem=device_problem)
        monkeypatch.setattr(_extension, "load", lambda: extension)
        monkeypatch.setattr(_extension, "_open_portable", lambda: (library, "") if portable else (None, "none is here"))
        monkeypatch.setattr(_extension, "_first_warning", threading.Lock())
        monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return *_extension._gpu_tier.__wrapped__(0), [str(warning.message) for warning in caught]

    return tier_of


@pytest.mark.parametrize(
    ("name", "capability", "code", "expected"),
    [
        ("Tesla P100-PCIE-16GB", (6, 0), 0, "portable"),
        ("Tesla P40", (6, 1), 0, "portable"),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), 75, "portable"),
        ("NVIDIA GeForce GTX 1650", (7, 5), 70, "portable"),
        ("Quadro T1000", (7, 5), 75, "portable"),
        ("NVIDIA T400 4GB", (7, 5), 75, "portable"),
        ("NVIDIA GeForce MX450", (7, 5), 75, "portable"),
        ("Tesla T4", (7, 5), 75, "sm75"),
        ("Quadro RTX 4000", (7, 5), 75, "sm75"),
        ("NVIDIA GeForce RTX 2060", (7, 5), 75, "sm75"),
        ("Tesla V100-SXM2-16GB", (7, 0), 70, "sm70"),
        ("NVIDIA RTX A2000", (8, 6), 80, "sm80"),
        ("NVIDIA H100", (9, 0), 90, "sm90"),
    ],
)
def test_each_card_gets_its_tier_without_a_warning(choose, name, capability, code, expected):
    tier, reason, warned = choose(name, capability, code)
    assert (tier, warned) == (expected, [])
    assert name in reason
    assert ("no tensor cores" in reason) == (expected == "portable")


def test_the_bi_v100_beside_its_own_torch(choose):
    tier, reason, warned = choose("Iluvatar BI-V100", (7, 0), None, portable="ivcore10, with CoreX")
    assert (tier, warned) == ("portable", [])
    assert "CoreX" in reason


@pytest.mark.parametrize("asked", ["portable", "torch"])
@pytest.mark.parametrize("card", [("NVIDIA H100", (9, 0), 90), ("Tesla P40", (6, 1), 0), ("Tesla T4", (7, 5), None)])
def test_the_setting_picks_a_tier_on_any_gpu(choose, monkeypatch, asked, card):
    monkeypatch.setenv("EX_KERNELS_TIER", asked)
    assert choose(*card) == (asked, "EX_KERNELS_TIER asks for it", [])


@pytest.mark.parametrize(("code", "words"), [(0, "TORCH_CUDA_ARCH_LIST=9.0"), (None, "torch is old")])
def test_tensor_cores_that_go_unused_are_warned_of(choose, code, words):
    tier, reason, (warning,) = choose("NVIDIA H100", (9, 0), code)
    assert tier == "portable"
    assert words in reason
    assert warning == f"ex_kernels runs its slower portable kernels, because {reason}."


def test_without_portable_code_the_reason_says_how_to_get_it(choose, monkeypatch):
    tier, reason, _ = choose("NVIDIA GeForce GTX 1650", (7, 5), 75, portable="")
    assert (tier, reason) == ("torch", "none is here")
    monkeypatch.setenv("EX_KERNELS_TIER", "portable")
    tier, reason, _ = choose("NVIDIA H100", (9, 0), 90, portable_error="unsupported toolchain")
    assert tier == "torch"
    assert all(words in reason for words in (NVCC_BUILD, "unsupported toolchain", "TORCH_CUDA_ARCH_LIST=9.0"))


def test_an_error_that_may_pass_is_raised_and_gives_no_tier(choose):
    with pytest.raises(RuntimeError, match="out of memory"):
        choose("Tesla P40", (6, 1), 0, portable_error="out of memory", may_pass=True)


def test_a_bad_setting_is_refused(choose, monkeypatch, capsys):
    monkeypatch.setenv("EX_KERNELS_TIER", "sm70")
    words = "EX_KERNELS_TIER has value 'sm70', but needs portable or torch"
    with pytest.raises(RuntimeError, match=words):
        choose("NVIDIA H100", (9, 0), 90)
    with pytest.raises(SystemExit, match="2"):
        main(["info", "--device", "cpu"])
    assert words in capsys.readouterr().err
