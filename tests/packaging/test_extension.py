"""Whatever keeps the compiled kernels from a device is said once, with its remedy."""

import importlib
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch

from ex_kernels import _extension, _registry


@pytest.fixture(autouse=True)
def no_warning_yet(monkeypatch):
    monkeypatch.setattr(_extension, "_first_warning", threading.Lock())


@pytest.fixture(autouse=True)
def no_portable_tier(monkeypatch, tmp_path):
    """test_tier_of_cards.py has the cases with one."""
    monkeypatch.delenv("EX_KERNELS_TIER", raising=False)
    monkeypatch.setattr(_extension, "_LIBRARY", tmp_path / "libportable.so")
    monkeypatch.setattr(_extension, "_open_portable", _extension._open_portable.__wrapped__)


def load_and_use():
    """What a fresh import finds, and all warnings up to the second call on a GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module, problem = _extension.load.__wrapped__()
        at_import = len(caught)
        _extension.warn_of_torch_tier(problem)
        _extension.warn_of_torch_tier(problem)
    assert module is None
    (warning,) = caught
    return str(warning.message), at_import


@pytest.mark.parametrize("version", ["2.1.0+corex.3.2.3", "2.9.1"])
def test_old_torch(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    message, at_import = load_and_use()
    assert at_import
    assert f"torch is {version} and the compiled kernels need 2.10 or later; upgrade" in message


def test_installed_without_kernels(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.10.0a0+git1234")
    monkeypatch.setattr(_extension, "_MODULE", "ex_kernels._absent")
    message, at_import = load_and_use()
    assert not at_import
    assert "installed without compiled kernels" in message


def test_kernels_that_fail_to_load(monkeypatch, tmp_path):
    (tmp_path / "broken_kernels.abi3.so").write_bytes(b"not a library")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    monkeypatch.setattr(_extension, "_MODULE", "broken_kernels")
    message, at_import = load_and_use()
    assert at_import
    assert all(words in message for words in ("beside torch 3.0.0", "broken_kernels.abi3.so", "reinstall"))


def test_a_portable_tier_that_fails_to_load():
    _extension._LIBRARY.write_bytes(b"not a library")
    assert _extension.portable_library() is None
    assert all(words in _extension.portable_build() for words in ("does not load", "libportable.so", "reinstall"))


def test_gpu_without_compiled_code(monkeypatch):
    module = SimpleNamespace(
        build_info=lambda: {"targets": "7.0;7.5", "test_tier": ""},
        device_info=lambda index: {"tier": "torch", "error": "no kernel image"},
    )
    monkeypatch.setattr(_extension, "load", lambda: _extension.Extension(module))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "NVIDIA H100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    name, reason = _extension._gpu_tier.__wrapped__(0)
    assert name == "torch"
    assert all(words in reason for words in ("7.0;7.5", "NVIDIA H100", "no kernel image", "TORCH_CUDA_ARCH_LIST=9.0"))


def test_twin_hands_its_refusal_to_the_compiled_module(monkeypatch):
    noted = []
    monkeypatch.setattr(_registry, "load", lambda: _extension.Extension(SimpleNamespace(note_failure=noted.append)))
    with pytest.raises(RuntimeError) as refusal:
        torch.ops.ex_torch_tier.hgemm(torch.ones(2, 8), torch.ones(7, 9))
    assert noted == [str(refusal.value)] == ["hgemm: b has shape [7, 9], but needs shape [8, N]"]


@pytest.mark.filterwarnings("error")
def test_the_host_gets_no_warning():
    assert torch.ops.ex.hgemm(torch.ones(1, 8), torch.ones(8, 1)).item() == 8
