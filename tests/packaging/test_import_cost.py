"""`import ex_kernels` is cheap, and leaves the GPU alone."""

import json

import pytest

from support.process import run_python

BUDGET_SECONDS = 0.150

# The thread's CPU time, which a busy machine does not stretch as it does the clock's.
PROBE = """
import ctypes, json, sys, time
import torch

before, start = set(sys.modules), time.thread_time()
import ex_kernels
found = {"seconds": time.thread_time() - start, "modules": sorted(set(sys.modules) - before)}
found["torch_started_gpu"] = torch.cuda.is_initialized()
if torch.cuda.is_available():
    driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()
    assert driver.cuInit(0) == 0
    assert driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active)) == 0
    found["has_context"] = bool(active.value)
print(json.dumps(found))
"""

pytestmark = pytest.mark.slow


def fresh_import():
    return json.loads(run_python("-c", PROBE))


@pytest.fixture(scope="module")
def imported():
    return fresh_import()


def test_import_time(imported):
    seconds = imported["seconds"]
    if seconds > BUDGET_SECONDS:  # the first import may have compiled the bytecode
        seconds = fresh_import()["seconds"]
    assert seconds <= BUDGET_SECONDS


def test_import_pulls_in_no_compiler_or_optional_package(imported):
    heavy = ("torch._dynamo", "torch._inductor", "sympy", "triton", "transformers")
    assert "ex_kernels" in imported["modules"]
    assert [name for name in imported["modules"] if name.startswith(heavy)] == []


def test_import_starts_no_context(imported, device):
    assert imported["torch_started_gpu"] is False
    assert device.type == "cpu" or imported["has_context"] is False
