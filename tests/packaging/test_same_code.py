"""scripts/same_code.py, on small kernels that the tests compile."""

import os
import shutil
import subprocess
import sys

import pytest

import same_code

PATH = os.pathsep.join([os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"), *os.get_exec_path()])
TOOLS = ("nvcc", "cuobjdump", "nvdisasm", "c++filt")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(shutil.which(tool, path=PATH) for tool in TOOLS), reason=f"needs {', '.join(TOOLS)}"),
]


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PATH": PATH}, check=False)


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    for build, factors in {
        "before": {"first": 3, "second": 5, "third": 7},
        "renamed": {"second": 3, "first": 5, "other": 7},
        "edited": {"first": 3, "second": 6, "fourth": 9},
    }.items():
        source = folder / f"{build}.cu"
        source.write_text(
            "".join(f"__global__ void {name}(float* x) {{ *x *= {by}; }}" for name, by in factors.items())
        )
        assert run("nvcc", "-c", "-arch=sm_80", source, "-o", folder / build).returncode == 0
    return folder


def test_names_do_not_matter(builds):
    done = run(sys.executable, same_code.__file__, builds / "before", builds / "renamed")
    assert (done.returncode, done.stdout) == (0, "3 of 3 kernels have the same machine code\n")


def test_it_names_each_kernel_that_differs(builds):
    done = run(sys.executable, same_code.__file__, builds / "before", builds / "edited")
    assert done.returncode == 1
    verdicts = [line.split()[1:] for line in done.stdout.splitlines()[:-1]]
    assert verdicts == [["changed", "second"], ["gone", "third"], ["new", "fourth"]]


def test_nothing_to_compare_is_no_pass(builds):
    done = run(sys.executable, same_code.__file__, builds / "before", builds / "before", "--target", "sm_75")
    assert done.returncode == 2
    assert "has no kernel to compare" in done.stderr
