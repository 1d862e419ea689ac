"""Builds libportable.so, the portable tier, with any of the compilers that can. It needs neither torch nor Python."""

import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import BuildError
from .targets import Target, portable_gencode_flags
from .toolkit import Toolkit
from .units import join_units

# Globs under csrc, by the unit that their .cu files are joined into. All but portable/ is in _C too.
SOURCES = {
    "shared": ("portable/*.cpp", "portable/*.cu", "runtime/device.cpp", "runtime/probe.cu",
               "norm/*.cu", "rotary/*.cu", "kv_cache/*.cu", "fused/inputs.cu", "fused/rotary_cache.cu",
               "sampling/*.cu", "attention/combine.cu"),
    "routing": ("moe/routing/*topk.cu", "moe/routing/sort.cu", "moe/rows.cu", "moe/fetch.cu",
                "linear_attention/conv.cu", "linear_attention/recurrent.cu"),
    "rest": ("portable/**/*.cpp", "portable/**/*.cu"),
}  # fmt: skip
USUAL_COREX = "/usr/local/corex"
COMMON_FLAGS = ("-std=c++17", "-O3", "-DEX_PORTABLE")
HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden")
EXPORTS = f"--version-script={Path(__file__).resolve().with_name('portable.map')}"


@dataclass(frozen=True)
class Compiler:
    """Each command lacks only its files."""

    description: str  # the targets and the compiler, as `info` prints them
    device: Sequence[str]  # for .cu
    host: Sequence[str]  # for .cpp
    link: Sequence[str]
    libraries: Sequence[str]


def portable_sources(csrc: Path) -> list[Path]:
    return sorted({path for patterns in SOURCES.values() for pattern in patterns for path in csrc.glob(pattern)})


def nvcc_compiler(toolkit: Toolkit, targets: list[Target], environ: Mapping[str, str]) -> Compiler:
    cxx = shlex.split(environ.get("CXX", "c++"))
    nvcc = [str(toolkit.home / "bin/nvcc"), *(["-ccbin", environ["CC"]] if environ.get("CC") else [])]
    nvcc += ["--expt-relaxed-constexpr", "-Wno-deprecated-gpu-targets", "-Xfatbin=-compress-all"]
    return Compiler(
        description=f"{';'.join(map(str, targets))} and PTX, with CUDA {toolkit.release}",
        device=[*nvcc, f"-Xcompiler={','.join(HOST_FLAGS)}", *portable_gencode_flags(targets, toolkit)],
        host=[*cxx, *HOST_FLAGS, *(f"-I{folder}" for folder in toolkit.include_dirs)],
        link=cxx,
        libraries=[*(f"-L{path}" for path in toolkit.library_dirs), "-lcudart_static", "-ldl", "-lrt", "-lpthread"],
    )


def find_corex(environ: Mapping[str, str]) -> Path | None:
    """Iluvatar's toolkit: that of COREX_HOME, else of the usual folder."""
    home = Path(environ.get("COREX_HOME") or USUAL_COREX)
    if shutil.which(str(home / "bin/clang++")):
        return home.absolute()
    if environ.get("COREX_HOME"):
        raise BuildError(f"COREX_HOME is {home}, which has no bin/clang++. Correct it, or unset it.")
    return None


def clang_compiler(clang: str, cuda: Path, architecture: str, name: str) -> Compiler:
    """A clang that compiles CUDA against the toolkit in `cuda`, and links its shared runtime."""
    host = [clang, *HOST_FLAGS, f"-I{cuda}/include"]
    return Compiler(
        description=f"{architecture}, with {name}",
        device=[
            *host,
            "-x",
            "cuda",
            f"--cuda-gpu-arch={architecture}",
            f"--cuda-path={cuda}",
            "--no-cuda-version-check",
        ],
        host=host,
        link=[clang],
        libraries=[f"-L{cuda}/lib64", f"-Wl,-rpath,{cuda}/lib64", "-lcudart", "-lpthread"],
    )


def corex_compiler(home: Path) -> Compiler:
    return clang_compiler(str(home / "bin/clang++"), home, "ivcore10", "CoreX")


def build_library(compiler: Compiler, csrc: Path, builds: Path, jobs: int) -> Path:
    """Compiles what has changed, in a folder under `builds` that is the compiler's own, and returns the library."""
    csrc = csrc.resolve()
    folder = builds.resolve() / re.sub(r"[^\w.]+", "-", f"portable {compiler.description}")
    sources = list(map(Path, join_units(csrc, portable_sources(csrc), folder / "units", _unit_patterns())))
    flags = [*COMMON_FLAGS, f"-I{csrc}"]
    host = [*compiler.host, f'-DEX_PORTABLE_BUILD="{compiler.description}"']
    lines = []
    for suffix, command in (("cu", compiler.device), ("cpp", host)):
        lines += [f"rule {suffix}", f"  command = {_words(*command, *flags)} -MD -MF $out.d -c $in -o $out"]
        lines += ["  depfile = $out.d", "  deps = gcc", "  description = portable tier: $out"]
    link = f"{_words(*compiler.link)} -shared -s $in -o $out {_words(f'-Wl,{EXPORTS},-z,defs', *compiler.libraries)}"
    lines += ["rule link", f"  command = {link}", "  description = portable tier: $out"]
    objects = {f"{source.parent.name}_{source.name}.o": source for source in sources}
    lines += [f"build {name}: {source.suffix[1:]} {_path(source)}" for name, source in objects.items()]
    lines += [f"build libportable.so: link {' '.join(objects)}", ""]
    (folder / "build.ninja").write_text("\n".join(lines))
    if not shutil.which("ninja"):
        raise BuildError("the portable tier needs ninja: pip install ninja")
    if subprocess.run(["ninja", "-j", str(jobs), "-k", "0"], cwd=folder, check=False).returncode:
        raise BuildError(
            f"the portable tier does not compile for {compiler.description}; the compiler's words are above. "
            "EX_KERNELS_CUDA=0 installs the torch tier alone."
        )
    return folder / "libportable.so"


def _unit_patterns() -> dict[str, list[str]]:
    return {name: [pattern for pattern in patterns if pattern.endswith(".cu")] for name, patterns in SOURCES.items()}


def _words(*words: str) -> str:
    return shlex.join(words).replace("$", "$$")


def _path(path: Path) -> str:
    return re.sub(r"[$ :]", r"$\g<0>", str(path))
