"""libportable.so as nvcc builds it, read with cuobjdump and readelf. Needs no GPU."""

import re

import pytest

from ex_kernels import _extension
from support.binary import RELEASE, SYSTEM_LIBRARY, listed, read_binary

LIBRARY = _extension._LIBRARY
MOST_SHARED_BYTES = 32 << 10

pytestmark = pytest.mark.skipif(
    "with CUDA" not in _extension.portable_build() and not RELEASE, reason="needs the portable tier, built by nvcc"
)


@pytest.fixture(scope="module")
def codes():
    return ["sm_" + target.replace(".", "") for target in _extension.portable_build().split()[0].split(";")]


@pytest.mark.skipif(not RELEASE, reason="only for EX_KERNELS_RELEASE=1")
def test_a_release_serves_pascal_and_every_later_gpu(codes):
    assert {"sm_60", "sm_75"} <= set(codes)
    assert listed(LIBRARY, r"\.(sm_\w+)\.ptx", "cuobjdump", "--list-ptx") == {"sm_60"}


def test_it_has_machine_code_for_exactly_the_built_targets(codes):
    assert listed(LIBRARY, r"\.(sm_\w+)\.cubin", "cuobjdump", "--list-elf") == set(codes)


@pytest.mark.slow
def test_the_oldest_target_has_no_spill_and_no_matrix_instruction(codes):
    kernels, faults = [], set()
    for line in read_binary(LIBRARY, "cuobjdump", "--dump-sass", "-arch", codes[0]):
        if "Function : " in line:
            kernels.append(line.split()[-1])
        elif match := re.search(r"\b(HMMA|LDL|STL)\b", line):
            faults.add((kernels[-1], match[1]))
    assert kernels
    assert faults == set()


def test_no_kernel_declares_more_than_32_kb_of_shared_memory():
    """What a launch adds to that is bounded by `launch`, which the emulated tests run."""
    sizes = listed(LIBRARY, r"Function (\S+):\s+REG:.* SHARED:(\d+)", "cuobjdump", "--dump-resource-usage")
    assert any(int(size) for _, size in sizes)
    assert [name for name, size in sizes if int(size) > MOST_SHARED_BYTES] == []


def test_it_needs_only_the_system():
    needed = listed(LIBRARY, r"\(NEEDED\).*\[(.+)\]", "readelf", "--dynamic")
    assert needed
    assert {name for name in needed if not SYSTEM_LIBRARY.match(name)} == set()


def test_it_exports_only_its_entry_points():
    exported = listed(LIBRARY, r" (?:GLOBAL|WEAK|UNIQUE) +\w+ +\d+ (\S+)", "readelf", "--dyn-syms", "--wide")
    assert "ex_build_info" in exported
    assert [name for name in exported if not name.startswith("ex_")] == []
