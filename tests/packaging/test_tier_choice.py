"""Whatever targets were built, this GPU gets a tier that the module holds, or a slower one and one warning."""

import os
import re

import pytest
import torch

import ex_kernels
from support.process import run_python

VERIFY = """
import warnings
warnings.simplefilter("always")
warnings.showwarning = lambda message, *where: print("warning:", message)
from ex_kernels.__main__ import main
print("status", main(["verify"]))
"""

pytestmark = pytest.mark.skipif(not hasattr(ex_kernels, "_C"), reason="built without kernels")


def expected_tier(build, gpu):
    """By CUDA's rules: machine code serves later minor versions and comes first; PTX serves every later GPU."""
    machine_code, ptx = [], []
    for major, minor, suffix, with_ptx in re.findall(r"(\d+)\.(\d)([af]?)(\+PTX)?", build["targets"]):
        target = (int(major), int(minor))
        if target == gpu or (suffix != "a" and target[0] == gpu[0] and target < gpu):
            machine_code.append(target)
        if with_ptx:
            ptx.append((8, 0) if target == (9, 0) else target)
    chosen = max(machine_code or [target for target in ptx if target <= gpu], default=None)
    if chosen is None:
        return "portable" if gpu >= (6, 0) else "torch"
    if build["test_tier"]:
        return build["test_tier"]
    if chosen[0] == 7:
        return "sm75" if chosen == (7, 5) else "sm70"
    return "sm90" if chosen == (9, 0) else "sm80"


@pytest.mark.slow
def test_the_gpu_gets_the_best_tier_that_was_built(cuda):
    build = ex_kernels._C.build_info()
    asked, (tier, reason) = os.environ.get("EX_KERNELS_TIER"), ex_kernels.device_tier(cuda)
    by_choice = asked or "has no tensor cores" in reason  # test_tier_of_cards.py checks which cards those are
    assert tier == (asked or "portable" if by_choice else expected_tier(build, torch.cuda.get_device_capability(cuda)))

    output = run_python("-c", VERIFY)
    assert output.endswith("status 0\n"), output
    warnings = re.findall(r"warning: .*runs its slower.*", output)
    assert len(warnings) == (tier == "torch" or (tier == "portable" and not by_choice)), output
    for warning in [] if by_choice else warnings:
        for words in (torch.cuda.get_device_name(cuda), build["targets"], "TORCH_CUDA_ARCH_LIST"):
            assert words in warning


@pytest.mark.slow
@pytest.mark.parametrize("asked", ["portable", "torch"])
def test_every_op_is_right_on_the_tier_that_is_asked_for(cuda, monkeypatch, asked):
    monkeypatch.setenv("EX_KERNELS_TIER", asked)
    output = run_python("-c", VERIFY)
    assert f"tier        {asked}: EX_KERNELS_TIER asks for it" in output
    assert output.endswith("status 0\n"), output


@pytest.mark.parametrize(
    ("name", "count"), [("sm70", 1), ("sm75", 1), ("sm80", 2), ("sm90", 2), ("portable", 3), ("torch", 3)]
)
def test_the_dtypes_that_each_tier_multiplies(name, count):
    dtypes = [torch.float16, torch.bfloat16, torch.float32]
    assert [dtype for dtype in dtypes if ex_kernels.Tier(name, "").multiplies(dtype)] == dtypes[:count]
