"""Loads the compiled kernels, and says which tier serves a device and why."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import os
import threading
import warnings
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

OLDEST_TORCH = (2, 10)  # the first with the stable ABI that _C is built on
_MODULE = "ex_kernels._C"
_LIBRARY = Path(__file__).with_name("libportable.so")
_EMULATOR = os.environ.get("EX_KERNELS_EMULATOR", "")  # the library as the tests build it, which runs on the CPU
_first_warning = threading.Lock()  # taken once, never released


class Extension(NamedTuple):
    """The compiled module, or None and the reason with its remedy."""

    module: ModuleType | None
    problem: str = ""


class Tier(NamedTuple):
    """The code that serves a device: "sm70", "sm75", "sm80", "sm90", "portable" or "torch", and why."""

    name: str
    reason: str

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether GEMM, experts and attention take this float dtype."""
        if self.name in ("torch", "portable") or dtype == torch.float16:
            return True
        return dtype == torch.bfloat16 and self.name not in ("sm70", "sm75")


def _warn_once(slower: str, reason: str) -> None:
    if _first_warning.acquire(blocking=False):
        warnings.warn(f"ex_kernels runs its slower {slower}, because {reason}.", RuntimeWarning, stacklevel=3)


def warn_of_torch_tier(reason: str) -> None:
    """Warn, once in a process, that ops run as plain PyTorch."""
    _warn_once("plain PyTorch ops", reason)


def _torch_problem() -> str:
    if torch.version.hip:
        return f"torch {torch.__version__} is a ROCm build and the compiled kernels need CUDA"
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        return (
            f"torch is {torch.__version__} and the compiled kernels need {oldest} or later; upgrade torch to use them"
        )
    return ""


@functools.cache
def load() -> Extension:
    """Import the compiled module, which attaches its kernels to the schemas. Starts no CUDA context."""
    problem = _torch_problem()
    if not problem:
        if importlib.util.find_spec(_MODULE) is None:
            # A deliberate choice on a machine without a GPU, so the warning waits for a GPU tensor.
            missing = "the tensor-core tiers" if _LIBRARY.exists() else "compiled kernels"
            return Extension(None, f"it was installed without {missing}; install a wheel, or rebuild with nvcc")
        try:
            return Extension(importlib.import_module(_MODULE))
        except ImportError as error:
            problem = (
                f"the compiled kernels do not load beside torch {torch.__version__} ({error}); reinstall ex_kernels"
            )
    if not (_EMULATOR or _LIBRARY.exists()):  # with the portable tier, only a GPU can tell what is lost
        warn_of_torch_tier(problem)
    return Extension(None, problem)


@functools.cache
def _open_portable() -> tuple[ctypes.CDLL | None, str]:
    if not (_EMULATOR or _LIBRARY.exists()):
        return None, "it was installed without the portable tier; install a wheel, or rebuild with nvcc or CoreX"
    try:
        library = ctypes.CDLL(_EMULATOR or str(_LIBRARY))
    except OSError as error:
        if _EMULATOR:
            raise RuntimeError(f"EX_KERNELS_EMULATOR names a library that does not load: {error}") from None
        return None, f"the portable tier does not load ({error}); reinstall ex_kernels"
    library.ex_build_info.restype = library.ex_device_problem.restype = ctypes.c_char_p
    return library, ""


def portable_library() -> ctypes.CDLL | None:
    """The portable tier's C entry points, if they are installed and load."""
    return _open_portable()[0]


def portable_build() -> str:
    """The portable tier's targets and compiler, or why there is none."""
    library, problem = _open_portable()
    return library.ex_build_info().decode() if library else f"none, because {problem}"


def built_by_corex() -> bool:
    return portable_build().endswith("with CoreX")


def asked_tier() -> str:
    """The tier that EX_KERNELS_TIER names, or "". Each GPU keeps the tier that it had at its first use."""
    asked = os.environ.get("EX_KERNELS_TIER", "")
    if asked not in ("", "portable", "torch"):
        raise RuntimeError(f"EX_KERNELS_TIER has value {asked!r}, but needs portable or torch, or to be unset")
    return asked


def _portable_problem(index: int, gpu: str) -> str:
    library, problem = _open_portable()
    if library is None:
        return problem
    if _EMULATOR:
        return "EX_KERNELS_EMULATOR replaces the portable tier by one that cannot read a GPU's memory"
    may_pass = ctypes.c_bool(False)
    with torch.cuda.device(index):
        error = library.ex_device_problem(index, ctypes.byref(may_pass)).decode()
    if may_pass.value:
        raise RuntimeError(error)
    return error and f'the portable tier, built for {portable_build()}, cannot run on {gpu}: CUDA says "{error}"'


@functools.cache
def _gpu_tier(index: int) -> Tier:
    asked = asked_tier()
    capability = torch.cuda.get_device_capability(index)
    target = ".".join(map(str, capability))
    gpu = f"{torch.cuda.get_device_name(index)} (compute capability {target})"
    rebuild = f"rebuild with TORCH_CUDA_ARCH_LIST={target} and a CUDA toolkit that the driver supports"
    module, problem = load()
    if module:
        build, found = module.build_info(), module.device_info(index)
        if found["tier"] != "torch":
            if build["test_tier"]:
                return Tier(found["tier"], f"this is a test build of that tier for {gpu}")
            return Tier(found["tier"], f"the best code for {gpu} among the built targets")
        if error := found["error"]:  # without one, the module has left this GPU to us on purpose
            problem = f'the kernels built for {build["targets"]} cannot run on {gpu}: CUDA says "{error}"; {rebuild}'
    if asked == "torch":
        return Tier("torch", "EX_KERNELS_TIER asks for it")
    if portable_problem := _portable_problem(index, gpu):
        if portable_library() and not _EMULATOR:
            portable_problem += f"; {rebuild}"
        return Tier("torch", problem if problem and not asked else portable_problem)
    if asked:
        return Tier("portable", "EX_KERNELS_TIER asks for it")
    if built_by_corex():
        return Tier("portable", f"it is the tier that CoreX builds for {gpu}")
    if capability < (7, 0) or not problem:
        return Tier("portable", f"{gpu} has no tensor cores")
    _warn_once("portable kernels", problem)
    return Tier("portable", problem)


def device_tier(device: torch.device | str | int = "cuda") -> Tier:
    """The tier that runs ops on `device`, with its reason. Asking about a GPU starts its CUDA context."""
    device = torch.device(device)
    if device.type == "cuda":
        return _gpu_tier(torch.cuda.current_device() if device.index is None else device.index)
    if _EMULATOR and device.type == "cpu":
        return Tier("portable", "EX_KERNELS_EMULATOR runs its source on the CPU")
    return Tier("torch", f"the compiled kernels serve GPUs, and the device is {device.type}")
