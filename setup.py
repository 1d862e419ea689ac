"""Builds the tensor-core tiers into ex_kernels._C, and the portable tier into libportable.so. See docs/install.md.

The module uses the stable ABIs alone, so it loads beside any torch from 2.10 and any Python from 3.10. The library
uses neither torch nor Python.
"""

import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SCRIPTS = Path(__file__).resolve().parent / "scripts"
sys.path.insert(0, str(SCRIPTS))

from ex_build import BuildError, say  # noqa: E402
from ex_build.library_command import LIBRARY, with_library  # noqa: E402
from ex_build.plan import OLDEST_TORCH, Plan, TensorCorePlan, plan_build  # noqa: E402
from ex_build.targets import gencode_flags  # noqa: E402
from ex_build.units import join_units  # noqa: E402

CSRC = Path("csrc")
COMMON_FLAGS = ["-std=c++17", "-O3"]
HIDDEN = ["-fvisibility=hidden", "-fvisibility-inlines-hidden"]


def tensor_core_module(plan: TensorCorePlan, jobs: int) -> tuple[Extension, type[build_ext]]:
    say(f"building for {plan.built_targets} with CUDA {plan.toolkit.release} ({plan.toolkit.home}), {jobs} jobs")
    os.environ["CUDA_HOME"] = str(plan.toolkit.home)  # Or torch announces a guess of its own as it is imported.
    from torch.utils.cpp_extension import CUDAExtension, include_paths, library_paths  # Only kernels need torch.

    from ex_build.torch_helpers import build_command, use_toolkit

    use_toolkit(plan, jobs)
    major, minor = OLDEST_TORCH
    sources = [path for path in (*CSRC.rglob("*.cu"), *CSRC.rglob("*.cpp")) if CSRC / "portable" not in path.parents]
    extension = CUDAExtension(
        "ex_kernels._C",
        sources=join_units(CSRC, sources, Path(plan.object_folder, "units")),
        py_limited_api=True,
        extra_compile_args={
            "cxx": [
                *COMMON_FLAGS,
                *HIDDEN,
                "-g0",
                *(f"-I{folder}" for folder in (*include_paths(), *plan.toolkit.include_dirs)),
                f"-DTORCH_TARGET_VERSION=0x{major:02x}{minor:02x}000000000000",
                f'-DEX_BUILT_TARGETS="{plan.built_targets}"',
                *([f"-DEX_TEST_TIER={plan.test_tier}"] if plan.test_tier else []),
            ],
            "nvcc": [
                *COMMON_FLAGS,
                f"-Xcompiler={','.join(HIDDEN)}",
                "--expt-relaxed-constexpr",
                "-Wno-deprecated-gpu-targets",
                "-Xfatbin=-compress-all",  # Not --compress-mode=size, which drivers before CUDA 12.4 cannot read.
                *gencode_flags(plan.targets, plan.test_tier),
            ],
        },
        # Only the entry point is exported, so our static CUDA runtime and torch's own never stand in for each other.
        extra_link_args=["-s", f"-Wl,--version-script={SCRIPTS / 'ex_build/exports.map'}"],
    )
    # In place of CUDAExtension's lists, which name libraries that a CPU torch lacks and show nvcc torch's headers.
    extension.include_dirs = [str(CSRC.resolve())]
    extension.library_dirs = [*library_paths(), *plan.toolkit.library_dirs]
    extension.libraries = ["torch_cpu", "cudart_static", "dl", "rt", "pthread"]
    return extension, build_command(plan)


def kernel_arguments(plan: Plan) -> dict[str, Any]:
    # ninja lies beside the interpreter of an environment that was not activated.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    say(f"building the portable tier for {plan.portable.description}")
    extensions, command = [Extension(LIBRARY, sources=[])], build_ext
    if plan.tensor_cores:
        module, command = tensor_core_module(plan.tensor_cores, plan.jobs)
        extensions.append(module)
    return {
        "ext_modules": extensions,
        "cmdclass": {"build_ext": with_library(command, plan, CSRC)},
        "options": {"bdist_wheel": {"py_limited_api": "cp310"}},
    }


try:
    plan = plan_build(os.environ)
except BuildError as error:
    sys.exit(f"ex_kernels: error: {error}")

setup(**(kernel_arguments(plan) if plan else {}))
