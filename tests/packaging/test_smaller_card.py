"""A V100's code also loads on a T4, which has less shared memory. The sm70 test build can plan for one."""

import pytest

import ex_kernels
from support.process import run_python

PREFILL = """
import torch, ex_kernels
offsets = torch.tensor([0, 100], dtype=torch.int32, device="cuda")
for size in (64, 256):
    x = torch.ones(100, 1, size, dtype=torch.float16, device="cuda")
    out = torch.zeros_like(x)
    try:
        ex_kernels.flash_attn_prefill(x, x, x, out, None, offsets, offsets, 100, 100, 1.0, True)
    except RuntimeError as error:
        print(str(error).splitlines()[0])
    print(out.unique().tolist())
"""


@pytest.mark.slow
def test_a_kernel_that_does_not_fit_says_which_build_to_make(cuda, monkeypatch):
    if not hasattr(ex_kernels, "_C") or ex_kernels._C.build_info()["test_tier"] != "sm70":
        pytest.skip("needs the sm70 test build")
    monkeypatch.setenv("EX_KERNELS_TEST_CARD", "T4")
    fitting, refusal, untouched = run_python("-c", PREFILL).splitlines()
    assert (fitting, untouched) == ("[1.0]", "[0.0]")
    assert "but this GPU has 64 KB; rebuild ex_kernels for it, with TORCH_CUDA_ARCH_LIST=" in refusal
