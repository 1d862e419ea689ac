"""Fixtures of the one suite that runs on every device. `-k cuda` selects the GPU's half, `-k "not cuda"` the rest.

device        "cpu" and "cuda"; `cuda` is the GPU alone, and `hopper` only one with the sm90 tier
dtype         float16, bfloat16 and float32
matrix_dtype  those of them that the device's tier takes for GEMM and attention
make          seeded inputs on `device`

The folders of tests have no __init__.py, so each file needs a name of its own.
"""

import functools
import importlib.util
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from ex_kernels._checks import Call
from support import FLOATS, Maker, matrix_dtypes, poison_free_memory, tier

MARKERS = {
    "slow": "runs torch.compile, a subprocess or a long loop",
    "huge": "needs gigabytes of GPU memory",
    "emulated": "uses `cuda`, but is small enough for the emulator and needs no real GPU",
    "sanitize": "the short subset that reaches every kernel, for compute-sanitizer",
}
GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))

# An installed library outranks a folder without __init__.py. Without it, ours must not pass for an empty one.
if (spec := importlib.util.find_spec("transformers")) and spec.origin is None:
    sys.modules["transformers"] = None

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.addinivalue_line("filterwarnings", "ignore:.* is copied on every call")  # odd layouts are on purpose
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # the tensors are small, and test processes run side by side


@functools.cache
def _start_blas(device):
    """cuBLAS cannot start under capture, and its workspace would count as an op's scratch."""
    torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)


def _prepared(name):
    if name == "cpu":
        return torch.device("cpu")
    gpu = torch.device("cuda", torch.cuda.current_device())
    if tier(gpu) == "portable":
        _start_blas(gpu)
    poison_free_memory()
    return gpu


@pytest.fixture(params=["cpu", GPU])
def device(request):
    return _prepared(request.param)


@pytest.fixture(params=["cpu" if tier("cpu") == "portable" else GPU])
def cuda(request, monkeypatch):
    if request.param == "cpu":  # the emulator, whose kernels must then meet bad values as a GPU's do
        if not request.node.get_closest_marker("emulated"):
            pytest.skip("needs a real GPU")
        monkeypatch.setattr(Call, "checks_values", lambda call, tensor: os.environ.get("EX_KERNELS_CHECK") == "1")
    return _prepared(request.param)


@pytest.fixture
def hopper(cuda):
    if tier(cuda) != "sm90":
        pytest.skip("only Hopper's kernels have this")
    return cuda


@pytest.fixture(params=FLOATS, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


@pytest.fixture
def matrix_dtype(device, dtype):
    if dtype not in matrix_dtypes(device):
        pytest.skip("this tier refuses the dtype")
    return dtype


@pytest.fixture
def make(device):
    return Maker(device)


@pytest.fixture
def checked_values(monkeypatch):
    """Makes bad values on the GPU raise, as they always do on the CPU."""
    monkeypatch.setenv("EX_KERNELS_CHECK", "1")


@pytest.fixture
def fresh_compiler():
    from torch._inductor import config

    torch.compiler.reset()
    # The cache on disk goes by the traced graph alone, and would hide a change in how its writes are compiled.
    with config.patch(fx_graph_cache=False):
        yield
