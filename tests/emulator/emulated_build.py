"""Builds the portable tier's own sources for the CPU, and gives the environment in which Python can load them."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path.append(str(ROOT / "scripts"))

from ex_build.portable import portable_sources  # noqa: E402

CSRC = ROOT / "csrc"
REPLACED = ("runtime/device.cpp", "runtime/probe.cu")  # by device.cpp here
SANITIZERS = ("-fsanitize=address,alignment", "-fno-sanitize-recover=all")  # a GPU faults on a misaligned access
FLAGS = (
    *("-std=c++17", "-O1", "-g1", "-fPIC", "-fvisibility=hidden", "-mf16c", "-mfma", "-DEX_PORTABLE"),
    "-fno-strict-aliasing",  # device code reads any type as words
    *("-fno-weak", "-w"),  # else the sanitizer leaves an inline function's __shared__ variables unguarded
    "--param=asan-stack=0",  # it knows nothing of the fibers' stacks
    "-fcf-protection=none",  # nor does a shadow stack
)


def build_emulator(folder, csrc=CSRC, only=()):
    """Compiles what has changed, and returns the library. `only` names the sources of a partial build."""
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    sources = [csrc / name for name in only] or sorted(set(portable_sources(csrc)) - {csrc / name for name in REPLACED})
    flags = shlex.join([*FLAGS, *(f"-I{path}" for path in (HERE / "include", csrc))])
    sanitizers = shlex.join(SANITIZERS)
    lines = ["rule compile", f"  command = g++ {flags} $checks -MD -MF $out.d -x c++ -c $in -o $out"]
    lines += ["  depfile = $out.d", "  deps = gcc", "rule link"]
    lines += [f"  command = g++ -shared {sanitizers} -Wl,-z,defs $in -o $out"]
    objects = []
    for source in (*sources, *sorted(HERE.glob("*.cpp"))):
        objects.append(f"{source.parent.name}_{source.name}.o")
        lines += [f"build {objects[-1]}: compile {str(source).replace(' ', '$ ')}"]
        lines += [f"  checks = {'-O2' if source.parent == HERE else sanitizers}"]
    (folder / "build.ninja").write_text("\n".join([*lines, f"build libemulated.so: link {' '.join(objects)}", ""]))
    ninja = shutil.which("ninja") or Path(sysconfig.get_path("scripts"), "ninja")
    subprocess.run([ninja, "--quiet", "-j", os.environ.get("MAX_JOBS", "2")], cwd=folder, check=True)
    return folder / "libemulated.so"


def emulator_environment(library, lanes):
    """In a process with this environment, CPU tensors get the portable tier."""
    # The sanitizer must be the first library, and finds the C++ runtime only if that is there from the start.
    preloaded = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {
        "EX_KERNELS_EMULATOR": str(library),
        "EX_KERNELS_EMULATOR_LANES": str(lanes),
        "CUDA_VISIBLE_DEVICES": "",  # the library would take a GPU's tensors too
        "LD_PRELOAD": ":".join(preloaded),
        # New memory is NaN. Python leaks on purpose, and tracing each allocation would double its time.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:malloc_fill_byte=255:max_malloc_fill_size=1048576"
        ":allocator_may_return_null=1:quarantine_size_mb=32",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
