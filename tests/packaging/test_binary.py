"""The built module, read with cuobjdump and readelf. Needs no GPU.

With EX_KERNELS_RELEASE=1 the module must hold all default targets, and a missing module or tool fails the tests
that it would otherwise skip.
"""

import functools
import re
from collections import defaultdict

import pytest

import ex_kernels
from support import binary
from support.binary import RELEASE, SYSTEM_LIBRARY

MODULE = getattr(ex_kernels, "_C", None)
BUILD = MODULE.build_info() if MODULE else {"targets": "", "test_tier": ""}
TARGETS = [target for target in BUILD["targets"].split(";") if target]
CODES = ["sm_" + target.removesuffix("+PTX").replace(".", "") for target in TARGETS]

INSTRUCTIONS = {"sm_70": "HMMA.884", "sm_72": "HMMA.884", "sm_75": "HMMA.1688", "sm_90a": "HGMMA"}
OTHER_INSTRUCTION = "HMMA.16816"

pytestmark = pytest.mark.skipif(not MODULE and not RELEASE, reason="built without kernels")
real_build = pytest.mark.skipif(bool(BUILD["test_tier"]), reason="a test tier's machine code is not its own card's")


def read_module(tool, *options):
    return binary.read_binary(MODULE.__file__, tool, *options)


def listed(pattern, tool, *options):
    return binary.listed(MODULE.__file__, pattern, tool, *options)


@functools.cache
def kernels_by_code():
    """For each target and kernel, its matrix instructions, accesses to local memory and 4-byte global stores."""
    telling = re.compile(r"\b(HMMA\.\d+|HGMMA|LDL|STL|STG\.E(?=(?:\.SYS)? ))\b")
    found = defaultdict(dict)
    for line in read_module("cuobjdump", "--dump-sass"):
        if "code for " in line:
            kernels = found[line.split()[-1]]
        elif "Function : " in line:
            instructions = kernels.setdefault(line.split()[-1], set())
        elif match := telling.search(line):
            instructions.add(match[1])
    return found


def matrix_kernels(code):
    kernels = {name: used for name, used in kernels_by_code()[code].items() if used - {"LDL", "STL", "STG.E"}}
    assert kernels, f"no kernel of {code} uses tensor cores"
    return kernels


@pytest.mark.skipif(not RELEASE, reason="only for EX_KERNELS_RELEASE=1")
def test_a_release_has_all_default_targets():
    assert (BUILD["targets"], BUILD["test_tier"]) == ("7.0;7.5;8.0+PTX;9.0a", "")


def test_every_source_has_machine_code_for_exactly_the_built_targets():
    files = re.findall(r"\.(sm_\w+)\.cubin", "".join(read_module("cuobjdump", "--list-elf")))
    assert set(files) == set(CODES)
    assert len({files.count(code) for code in CODES}) == 1


def test_ptx_is_there_as_asked():
    asked = {code for code, target in zip(CODES, TARGETS, strict=True) if target.endswith("+PTX")}
    expected = {"sm_80" if code == "sm_90a" else code.rstrip("af") for code in asked}
    assert listed(r"\.(sm_\w+)\.ptx", "cuobjdump", "--list-ptx") == expected


@real_build
@pytest.mark.slow
@pytest.mark.parametrize("code", CODES)
def test_each_target_uses_its_own_matrix_instruction(code):
    assert INSTRUCTIONS.get(code, OTHER_INSTRUCTION) in set().union(*matrix_kernels(code).values())


@real_build
@pytest.mark.slow
@pytest.mark.parametrize("code", CODES)
def test_no_kernel_spills(code):
    assert [name for name, used in kernels_by_code()[code].items() if used & {"LDL", "STL"}] == []


@real_build
@pytest.mark.slow
@pytest.mark.parametrize("code", CODES)
def test_no_gemm_splits_its_stores(code):
    """The compiler may turn a 16-byte store into four, which only shows as lost speed.

    A lane of the direct kernel has no more than four bytes of a gated row.
    """
    gemms = {name: used for name, used in matrix_kernels(code).items() if "gemm_" in name and "direct" not in name}
    assert gemms
    assert [name for name, used in gemms.items() if "STG.E" in used] == []


def test_it_needs_only_libtorch_cpu_and_the_system():
    needed = listed(r"\(NEEDED\).*\[(.+)\]", "readelf", "--dynamic")
    assert {name for name in needed if not SYSTEM_LIBRARY.match(name)} == {"libtorch_cpu.so"}


def test_it_exports_only_its_entry_point():
    assert listed(r" (?:GLOBAL|WEAK|UNIQUE) +\w+ +\d+ (\S+)", "readelf", "--dyn-syms", "--wide") == {"PyInit__C"}


def test_it_takes_nothing_from_torch_but_the_stable_abi():
    """torch's C++ symbols change with each release; the C ones do not."""
    imported = listed(r" UND (\S+)", "readelf", "--dyn-syms", "--wide")
    assert any(name.startswith("aoti_torch_") for name in imported)
    assert [name for name in imported if re.match(r"_Z.*(3c10|2at|5torch|6caffe2)", name)] == []
