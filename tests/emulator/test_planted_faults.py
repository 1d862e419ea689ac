"""The emulator catches faults that are planted in copies of the real sources."""

import platform
import shutil
import subprocess
import sys

import pytest
from emulated_build import CSRC, build_emulator, emulator_environment

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("g++"), reason="needs g++ on x86-64"),
]

# One library holds all the faults, each in a kernel or a path of its own: the file, the sound text, the faulty one.
FAULTS = [
    # No barrier between the warps' sums of a row and their use.
    ("norm/rms_norm.cu", "= sum;\n    __syncthreads();", "= sum;"),
    # A shuffle from lane 0 of the hardware's warp, as if that had 32 lanes.
    ("core/lanes.cuh", "shuffle(threadIdx.x / kWarpSize, 0)", "__shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0)"),
    # Within one warp, lanes read what others wrote, as if they ran in step.
    ("moe/routing/grouped_topk.cu", "sync_every_warp();\n  if (p.kept_groups", "if (p.kept_groups"),
    # A row too many.
    ("attention/combine.cu", "if (row >= p.rows) return;", "if (row > p.rows) return;"),
]
SOURCES = (
    *("norm/rms_norm.cu", "moe/routing/topk.cu", "moe/routing/grouped_topk.cu", "moe/routing/sort.cu"),
    *("attention/combine.cu", "portable/describe.cpp"),
    *(f"portable/entries/{name}.cpp" for name in ("norm", "routing", "merge")),
)
CALLS = """
import torch
import ex_kernels

def report(name, result, answer):
    print(name, "right" if torch.allclose(result.double(), answer.double(), atol=1e-4) else "wrong", flush=True)

torch.manual_seed(0)
for name, width in (("norm in one warp", 64), ("norm in four warps", 1024)):
    x, out = torch.randn(2, width), torch.empty(2, width)
    ex_kernels.rms_norm(out, x, torch.ones(width), 0.0)
    report(name, out, x / x.square().mean(1, keepdim=True).sqrt())
logits = torch.randn(4, 64)
report("top-k", ex_kernels.topk_softmax(logits, 2)[1], logits.topk(2).indices)
best = logits.sigmoid().view(4, 8, 8).topk(2).values.sum(2).argmax(1)
expected = 8 * best + logits.view(4, 8, 8)[range(4), best].argmax(1)
report("grouped top-k", ex_kernels.grouped_topk(logits, 1, 8, 1)[1][:, 0], expected)
values, sums = torch.randn(3, 1, 16), torch.zeros(3, 1)
ex_kernels.merge_attention(torch.empty_like(values), values, sums, values, sums)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The process that made CALLS, for each width."""
    folder = tmp_path_factory.mktemp("planted")
    planted = shutil.copytree(CSRC, folder / "csrc")
    for name, sound, faulty in FAULTS:
        text = (planted / name).read_text()
        assert text.count(sound) == 1, name
        (planted / name).write_text(text.replace(sound, faulty))
    library = build_emulator(folder, planted, SOURCES)
    return {
        lanes: subprocess.run(
            [sys.executable, "-c", CALLS], env=emulator_environment(library, lanes), capture_output=True, text=True
        )
        for lanes in (32, 64)
    }


def test_a_missing_barrier_gives_a_wrong_result(runs):
    for run in runs.values():
        assert "norm in one warp right\nnorm in four warps wrong\n" in run.stdout, run.stderr


def test_an_assumption_of_32_lanes_fails_only_with_64(runs):
    assert "\ntop-k right\n" in runs[32].stdout
    assert "\ntop-k wrong\n" in runs[64].stdout


def test_lanes_do_not_run_in_step(runs):
    for run in runs.values():
        assert "grouped top-k wrong\n" in run.stdout, run.stderr


def test_an_access_past_a_tensor_ends_the_process(runs):
    for run in runs.values():
        assert run.returncode != 0
        assert "AddressSanitizer: heap-buffer-overflow" in run.stderr and "combine_kernel" in run.stderr
