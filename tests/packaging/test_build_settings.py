"""What setup.py makes of the toolkit and the user's settings, tried on a stand-in nvcc that compiles nothing."""

import os
import re
from pathlib import Path

import pytest

from ex_build import BuildError, jobs, plan, portable, toolkit, units
from ex_build.targets import gencode_flags

ARCHITECTURES = {"11.8": (60, 70, 75, 80, 90), "12.9": (60, 70, 75, 80, 86, 90, 120), "13.0": (75, 80, 86, 90, 120)}


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Plans a build, with a wrapper of that release's nvcc on PATH, outside its toolkit."""
    monkeypatch.setattr(toolkit, "USUAL_BIN", str(tmp_path / "nowhere"))
    monkeypatch.setattr(portable, "USUAL_COREX", str(tmp_path / "corex"))
    monkeypatch.setattr(plan.sys, "platform", "linux")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def make_plan(release="12.9", **settings):
        if release:
            home = tmp_path / "the toolkit"
            write_program(
                tmp_path / "bin/nvcc",
                f"""case $1 in
                --version) echo 'Compilation tools, release {release}, V{release}.1';;
                --list-gpu-code) printf 'sm_%s\\n' {" ".join(map(str, ARCHITECTURES[release]))};;
                *) printf '#$ %s\\n' '_HERE_={home}/bin' 'INCLUDES="-I{home}/targets/include"' \\
                    'LIBRARIES= "-L{home}/lib/stubs" "-L{home}/lib"' >&2;;
                esac""",
            )
        return plan.plan_build({"PATH": os.environ["PATH"], "MAX_JOBS": "1", **settings})

    return make_plan


def gencodes(flags):
    prefix = "-gencode=arch=compute_"
    return [flag.removeprefix(prefix).replace(",code=", ">") for flag in flags if flag.startswith(prefix)]


def pairs(build):
    return gencodes(gencode_flags(build.tensor_cores.targets, build.tensor_cores.test_tier))


def test_default_targets(planned):
    build = planned()
    assert build.tensor_cores.built_targets == "7.0;7.5;8.0+PTX;9.0a"
    assert pairs(build) == ["70>sm_70", "75>sm_75", "80>sm_80", "90a>sm_90a", "80>compute_80"]


def test_a_wrapper_leads_to_its_toolkit(planned, tmp_path):
    found, home = planned().tensor_cores.toolkit, tmp_path / "the toolkit"
    assert (found.home, found.include_dirs, found.library_dirs) == (
        home,
        (f"{home}/targets/include",),
        (f"{home}/lib",),
    )


def test_nvcc_13_drops_volta_from_the_default_and_says_so(planned, capsys):
    assert planned("13.0").tensor_cores.built_targets == "7.5;8.0+PTX;9.0a"
    assert "no V100 kernels. They need CUDA 12" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("asked", "built", "code"),
    [
        ("9.0", "9.0a", ["90a>sm_90a"]),
        ("9.0+PTX", "9.0a+PTX", ["90a>sm_90a", "80>compute_80"]),
        ("8.6", "8.6", ["86>sm_86"]),
        ("12.0", "12.0", ["120>sm_120"]),
        ("9.0a 7.5+PTX,9.0;7.5;", "7.5+PTX;9.0a", ["75>sm_75", "90a>sm_90a", "75>compute_75"]),
        ("5.0 6.0 7.0", "7.0", ["70>sm_70"]),
    ],
)
def test_target_lists(planned, asked, built, code):
    build = planned(TORCH_CUDA_ARCH_LIST=asked)
    assert (build.tensor_cores.built_targets, pairs(build)) == (built, code)


@pytest.mark.parametrize(
    ("release", "asked", "code"),
    [
        ("12.9", "", ["60>sm_60", "60>sm_75", "60>compute_60"]),
        ("12.9", "5.0 6.0 9.0a+PTX", ["60>sm_60", "60>sm_90", "60>compute_60"]),
        ("13.0", "", ["75>sm_75", "75>compute_75"]),
        ("13.0", "6.0 8.0", ["75>sm_80", "75>compute_75"]),
    ],
)
def test_the_portable_tier_is_made_from_the_oldest_ptx(planned, capsys, release, asked, code):
    assert gencodes(planned(release, TORCH_CUDA_ARCH_LIST=asked).portable.device) == code
    assert ("Pascal's kernels need CUDA 12" in capsys.readouterr().err) == (release == "13.0")


def test_pascal_gets_the_portable_tier_alone(planned, capsys):
    build = planned(TORCH_CUDA_ARCH_LIST="6.0")
    assert (build.tensor_cores, gencodes(build.portable.device)) == (None, ["60>sm_60", "60>compute_60"])
    assert "building the portable tier alone" in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["corex", "elsewhere"])
def test_corex_builds_the_portable_tier_alone(planned, tmp_path, monkeypatch, folder):
    """It comes with torch 2.1 and an nvcc of its own."""
    home = tmp_path / folder
    write_program(home / "bin/clang++", "exit 1")
    monkeypatch.setattr(plan.metadata, "version", lambda name: "2.1.0+corex.3.2.3")
    build = planned("11.8", EX_KERNELS_CUDA="1", **({} if folder == "corex" else {"COREX_HOME": str(home)}))
    assert build.tensor_cores is None
    assert build.portable.device[0] == f"{home}/bin/clang++"
    assert {"--cuda-gpu-arch=ivcore10", f"--cuda-path={home}"} <= set(build.portable.device)
    assert planned("11.8", EX_KERNELS_CUDA="0", COREX_HOME=str(home)) is None


def test_an_older_tier_is_built_for_the_gpu_at_hand(planned, tmp_path):
    write_program(tmp_path / "bin/nvidia-smi", "echo 9.0; echo 9.0")
    assert pairs(planned(EX_KERNELS_TEST_TIER="sm70")) == ["70>sm_90"]
    assert pairs(planned(EX_KERNELS_TEST_TIER="sm75", TORCH_CUDA_ARCH_LIST="8.6")) == ["75>sm_86"]


def test_configurations_share_no_objects(planned):
    builds = [planned(), planned("13.0"), planned(TORCH_CUDA_ARCH_LIST="9.0")]
    builds += [planned(TORCH_CUDA_ARCH_LIST="9.0", EX_KERNELS_TEST_TIER=tier) for tier in ("sm70", "sm75")]
    assert len({build.tensor_cores.object_folder for build in builds}) == len(builds)


@pytest.mark.parametrize(
    ("release", "settings"), [(None, {}), (None, {"CUDA_HOME": "/no/such"}), ("11.8", {"EX_KERNELS_CUDA": "0"})]
)
def test_the_torch_tier_alone_is_built_and_announced(planned, capsys, release, settings):
    assert planned(release, **settings) is None
    assert "building the torch tier alone" in capsys.readouterr().err


def test_an_old_torch_gets_no_tensor_core_tier(planned, monkeypatch, capsys):
    monkeypatch.setattr(plan.metadata, "version", lambda name: "2.9.1+cu128")
    assert planned().tensor_cores is None
    assert "torch 2.9.1+cu128 is older than 2.10: building the portable tier alone" in capsys.readouterr().err
    assert planned("11.8") is None
    assert "torch 2.9.1+cu128 is older than 2.10: building the torch tier alone" in capsys.readouterr().err


REFUSALS = {
    "volta from 13": ("13.0", {"TORCH_CUDA_ARCH_LIST": "7.0;8.0"}, "cannot target 7.0.*CUDA 12"),
    "volta tier from 13": ("13.0", {"EX_KERNELS_TEST_TIER": "sm70"}, "cannot target 7.0.*CUDA 12"),
    "unknown target": ("12.9", {"TORCH_CUDA_ARCH_LIST": "7.7"}, "cannot target 7.7. It knows 6.0, 7.0, 7.5"),
    "not a target": ("12.9", {"TORCH_CUDA_ARCH_LIST": "8.0 $(id)"}, r"has '\$\(id\)', but needs capabilities"),
    "before pascal": ("12.9", {"TORCH_CUDA_ARCH_LIST": "5.2"}, "CUDA 12.9 needs 6.0 or later"),
    "pascal from 13": ("13.0", {"TORCH_CUDA_ARCH_LIST": "6.1"}, "CUDA 13.0 needs 7.5 or later"),
    "wrong corex": ("12.9", {"COREX_HOME": "/no/such"}, r"/no/such, which has no bin/clang\+\+"),
    "old toolkit": ("11.8", {}, "is CUDA 11.8, but the kernels need CUDA 12"),
    "kernels required": (None, {"EX_KERNELS_CUDA": "1"}, "needs the CUDA kernels, but no nvcc"),
    "bad switch": ("12.9", {"EX_KERNELS_CUDA": "yes"}, "has 'yes', but needs 1"),
    "wrong home": ("12.9", {"CUDA_HOME": "/no/such"}, "/no/such, which has no bin/nvcc"),
    "unknown tier": ("12.9", {"EX_KERNELS_TEST_TIER": "sm90"}, "needs one of sm70, sm75, sm80"),
    "tier without a gpu": ("12.9", {"EX_KERNELS_TEST_TIER": "sm75"}, "finds none.*TORCH_CUDA_ARCH_LIST"),
    "tier too new": ("12.9", {"EX_KERNELS_TEST_TIER": "sm80", "TORCH_CUDA_ARCH_LIST": "7.5"}, "on a GPU of 7.5"),
    "no jobs": ("12.9", {"MAX_JOBS": "0"}, "MAX_JOBS has '0'"),
}


@pytest.mark.parametrize(("release", "settings", "words"), REFUSALS.values(), ids=REFUSALS)
def test_refusals_name_the_cause(planned, release, settings, words):
    with pytest.raises(BuildError, match=words):
        planned(release, **settings)


def test_a_broken_compiler_is_quoted(planned, tmp_path):
    write_program(tmp_path / "bin/nvcc", "echo 'gcc: not found'; exit 1")
    with pytest.raises(BuildError, match="gcc: not found"):
        planned(None)


@pytest.mark.parametrize(
    ("cores", "container_limit", "asked", "expected"),
    [(96, 8 << 30, "", 2), (96, 1 << 30, "", 1), (96, "max", "", 16), (2, "max", "", 2), (96, 8 << 30, "5", 5)],
)
def test_jobs_fit_the_memory_unless_told(tmp_path, monkeypatch, cores, container_limit, asked, expected):
    limit = tmp_path / "memory.max"
    limit.write_text(f"{container_limit}\n")
    monkeypatch.setattr(jobs, "CGROUP_LIMITS", (limit, tmp_path / "absent"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 16 << 20, "SC_PAGE_SIZE": 4096}.get)  # 64 GiB
    assert jobs.job_count({"MAX_JOBS": asked}) == expected


def test_each_source_is_compiled_once_and_a_second_build_touches_no_unit(tmp_path):
    root = Path(__file__).parents[2] / "csrc"
    sources = [*root.rglob("*.cu"), *root.rglob("*.cpp")]
    compiled = list(map(Path, units.join_units(root, sources, tmp_path)))
    joined = [path for path in compiled if path.parent == tmp_path]
    members = [root / name for unit in joined for name in re.findall(r'#include "(.+)"', unit.read_text())]
    assert sorted(members + [path for path in compiled if path not in joined]) == sorted(sources)
    assert all(any(root.glob(pattern)) for patterns in units.UNITS.values() for pattern in patterns)
    for unit in joined:
        os.utime(unit, (0, 0))
    units.join_units(root, sources, tmp_path)
    assert {unit.stat().st_mtime for unit in joined} == {0}
