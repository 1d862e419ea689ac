"""Compile and link the portable tier with a compiler other than nvcc. Needs ninja, and no GPU; nothing is run.

clang   clang++-16 as CUDA, for sm_60, by the commands that CoreX's clang 16 gets. Needs CUDA 12 in CUDA_HOME.
hipcc   For gfx906, whose warps have 64 lanes.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from ex_build import BuildError
from ex_build.jobs import job_count
from ex_build.portable import HOST_FLAGS, Compiler, build_library, clang_compiler
from ex_build.toolkit import find_nvcc, inspect_toolkit

ROOT = Path(__file__).resolve().parent.parent
NOT_IN_CUDA_10 = ("cuda_bf16.*", "cuda_fp[468].*", "cub", "cuda", "thrust")


def _program(name: str, package: str) -> str:
    if not (path := shutil.which(name)):
        raise BuildError(f"needs {name}: apt install {package}")
    return path


def _like_corex(folder: Path) -> Path:
    """Links to the toolkit in CoreX's layout, without the headers that are newer than its CUDA 10.2."""
    if not (nvcc := find_nvcc(os.environ)):
        raise BuildError("needs CUDA 12 in CUDA_HOME: bash scripts/get_cuda12.sh")
    toolkit = inspect_toolkit(nvcc)
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "include").mkdir(parents=True)
    for name, target in (("bin", toolkit.home / "bin"), ("nvvm", toolkit.home / "nvvm")):
        (folder / name).symlink_to(target)
    (folder / "lib64").symlink_to(toolkit.library_dirs[0])
    for header in Path(toolkit.include_dirs[0]).iterdir():
        if not any(header.match(pattern) for pattern in NOT_IN_CUDA_10):
            (folder / "include" / header.name).symlink_to(header)
    if not (unused := folder / "include/curand_mtgp32_kernel.h").exists():  # clang includes it in every file
        unused.touch()
        os.utime(unused, (0, 0))  # a new date would compile everything again
    return folder


def clang(builds: Path) -> Compiler:
    return clang_compiler(
        _program("clang++-16", "clang-16"), _like_corex(builds / "cuda-for-clang"), "sm_60", "clang 16"
    )


def hipcc(builds: Path) -> Compiler:
    program = ["env", "HIP_PLATFORM=amd", _program("hipcc", "hipcc"), "--offload-arch=gfx906"]
    command = [*program, *HOST_FLAGS, f"-I{ROOT / 'scripts/hip_headers'}", "-Wno-unused-result"]
    return Compiler("gfx906, with hipcc", device=command, host=command, link=program, libraries=[])


def main() -> str | None:
    compilers = {"clang": clang, "hipcc": hipcc}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("compiler", choices=compilers)
    parser.add_argument("--builds", type=Path, default=ROOT / "build", help="the folder for objects")
    options = parser.parse_args()
    builds = options.builds.resolve()
    try:
        library = build_library(compilers[options.compiler](builds), ROOT / "csrc", builds, job_count(os.environ))
    except BuildError as error:
        return f"check_compilers.py: {error}"
    print(f"built {library}")
    return None


if __name__ == "__main__":
    sys.exit(main())
