"""Builds every kernel into the one module ex_kernels._C. docs/install.md lists the settings.

The module uses the stable ABIs alone, so it loads beside any torch from 2.10 and any Python from 3.10.
"""

import os
import sys
from pathlib import Path
from typing import Any

from setuptools import setup

SCRIPTS = Path(__file__).resolve().parent / "scripts"
sys.path.insert(0, str(SCRIPTS))

from ex_build import BuildError, say  # noqa: E402
from ex_build.plan import OLDEST_TORCH, Plan, plan_build  # noqa: E402
from ex_build.targets import gencode_flags  # noqa: E402
from ex_build.units import join_units  # noqa: E402

CSRC = Path("csrc")
COMMON_FLAGS = ["-std=c++17", "-O3"]
HIDDEN = ["-fvisibility=hidden", "-fvisibility-inlines-hidden"]


def cuda_arguments(plan: Plan) -> dict[str, Any]:
    os.environ["CUDA_HOME"] = str(plan.toolkit.home)  # Or torch announces a guess of its own as it is imported.
    from torch.utils.cpp_extension import CUDAExtension, include_paths, library_paths  # Only kernels need torch.

    from ex_build.torch_helpers import build_command, use_toolkit

    use_toolkit(plan)
    major, minor = OLDEST_TORCH
    extension = CUDAExtension(
        "ex_kernels._C",
        sources=join_units(CSRC, [*CSRC.rglob("*.cu"), *CSRC.rglob("*.cpp")], Path(plan.object_folder, "units")),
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
    return {
        "ext_modules": [extension],
        "cmdclass": {"build_ext": build_command(plan)},
        "options": {"bdist_wheel": {"py_limited_api": "cp310"}},
    }


try:
    plan = plan_build(os.environ)
except BuildError as error:
    sys.exit(f"ex_kernels: error: {error}")

if plan:
    say(f"building for {plan.built_targets} with CUDA {plan.toolkit.release} ({plan.toolkit.home}), {plan.jobs} jobs")
setup(**(cuda_arguments(plan) if plan else {}))
