"""Reads the build's settings from the environment, and refuses bad ones before anything is compiled."""

import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata

from . import BuildError, say
from .jobs import job_count
from .portable import Compiler, corex_compiler, find_corex, nvcc_compiler
from .targets import AMPERE, TURING, VOLTA, Target, choose_portable_targets, choose_targets, require_architecture
from .toolkit import Toolkit, find_nvcc, inspect_toolkit

OLDEST_TORCH = (2, 10)
OLDEST_CUDA = 12
TEST_TIERS = {"sm70": VOLTA, "sm75": TURING, "sm80": AMPERE}


@dataclass(frozen=True)
class TensorCorePlan:
    """The module ex_kernels._C."""

    toolkit: Toolkit
    targets: list[Target]
    test_tier: int | None

    @property
    def built_targets(self) -> str:
        return ";".join(map(str, self.targets))

    @property
    def object_folder(self) -> str:
        """One for each configuration, so that going back to an earlier one compiles nothing."""
        tier = f"-as-sm{self.test_tier}" if self.test_tier else ""
        return f"build/cuda{self.toolkit.release}-{self.built_targets.replace(';', '-')}{tier}"


@dataclass(frozen=True)
class Plan:
    portable: Compiler
    tensor_cores: TensorCorePlan | None
    jobs: int


def plan_build(environ: Mapping[str, str]) -> Plan | None:
    """None for a build of the torch tier alone."""
    cuda = environ.get("EX_KERNELS_CUDA", "")
    if cuda not in ("", "0", "1"):
        raise BuildError(f"EX_KERNELS_CUDA has {cuda!r}, but needs 1 (kernels or fail) or 0 (the torch tier alone).")
    tier_name = environ.get("EX_KERNELS_TEST_TIER", "")
    if tier_name and tier_name not in TEST_TIERS:
        raise BuildError(f"EX_KERNELS_TEST_TIER has {tier_name!r}, but needs one of {', '.join(TEST_TIERS)}.")

    obstacle = "EX_KERNELS_CUDA is 0" if cuda == "0" else _platform_obstacle()
    if not obstacle and not tier_name and (corex := find_corex(environ)):  # before nvcc, which CoreX imitates
        say(f"found CoreX in {corex}: building the portable tier alone.")
        return Plan(corex_compiler(corex), None, job_count(environ))

    nvcc = None if obstacle else find_nvcc(environ)
    if not nvcc:
        _go_without_kernels(obstacle or "no nvcc was found in CUDA_HOME or on PATH", cuda, tier_name)
        return None

    toolkit, torch_obstacle = inspect_toolkit(nvcc), _torch_obstacle()
    if torch_obstacle and (tier_name or toolkit.major < OLDEST_CUDA):
        _go_without_kernels(torch_obstacle, cuda, tier_name)
        return None
    if toolkit.major < OLDEST_CUDA:
        raise BuildError(
            f"{nvcc} is CUDA {toolkit.release}, but the kernels need CUDA {OLDEST_CUDA} or later. "
            "Point CUDA_HOME at one, or set EX_KERNELS_CUDA=0 for the torch tier alone."
        )
    asked = environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    test_tier = TEST_TIERS.get(tier_name)
    targets = _test_targets(test_tier, asked, toolkit) if test_tier else choose_targets(asked, toolkit)
    portable_targets = choose_portable_targets(";".join(map(str, targets)) if test_tier else asked, toolkit)
    portable = nvcc_compiler(toolkit, portable_targets, environ)
    if torch_obstacle or not targets:
        say(f"{torch_obstacle or 'no target has tensor cores'}: building the portable tier alone.")
        return Plan(portable, None, job_count(environ))
    return Plan(portable, TensorCorePlan(toolkit, targets, test_tier), job_count(environ))


def _go_without_kernels(obstacle: str, cuda: str, tier_name: str) -> None:
    if cuda == "1" or tier_name:
        setting = "EX_KERNELS_TEST_TIER" if tier_name else "EX_KERNELS_CUDA=1"
        raise BuildError(f"{setting} needs the CUDA kernels, but {obstacle}.")
    say(f"{obstacle}: building the torch tier alone, without CUDA kernels.")


def _platform_obstacle() -> str:
    return "" if sys.platform == "linux" else "the kernels build on Linux only"


def _torch_obstacle() -> str:
    """Why _C cannot be built. The portable tier needs no torch."""
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        return "torch is not installed"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        return f"torch {version} is older than {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]}"
    return ""


def _test_targets(tier: int, asked: str, toolkit: Toolkit) -> list[Target]:
    """The GPUs that a test build is to run on: those named, else those at hand."""
    require_architecture(tier, toolkit)
    gpus = choose_portable_targets(asked or _local_capabilities(), toolkit)
    architectures = {target.architecture for target in gpus}
    if min(architectures) < tier:
        raise BuildError(f"EX_KERNELS_TEST_TIER=sm{tier} cannot run on a GPU of {Target(min(architectures))}.")
    return [Target(architecture) for architecture in sorted(architectures)]


def _local_capabilities() -> str:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise BuildError(
            "EX_KERNELS_TEST_TIER builds for the GPU at hand, but nvidia-smi finds none. "
            "Name the GPU that will run it, as in TORCH_CUDA_ARCH_LIST=9.0."
        ) from None
