"""What `python -m ex_kernels` reports of the installation and the device."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence

import torch

import ex_kernels
from ex_kernels import portable
from ex_kernels._extension import built_by_corex, device_tier, load, portable_build


def torch_has_code(capability: tuple[int, int], targets: Sequence[str]) -> bool:
    """Whether a build for `targets`, as `torch.cuda.get_arch_list()` names them, runs on a GPU of `capability`."""
    for target in targets:
        match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", target)
        if match is None:
            return True  # not an NVIDIA target, so nothing is known against it
        kind, built, suffix = match[1], (int(match[2]), int(match[3])), match[4]
        same_family = built[0] == capability[0]
        if built == capability or (built < capability and suffix != "a" and (same_family or kind == "compute")):
            return True
    return not targets


def torch_problem(device: torch.device) -> str:
    """Why the installed torch itself cannot run on the device, with the remedy; empty if it can."""
    if device.type != "cuda" or built_by_corex():  # whose cards' capabilities are not NVIDIA's
        return ""
    capability, targets = torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()
    if torch_has_code(capability, targets):
        return ""
    if capability[0] == 7:
        remedy = "torch 2.10.0 from PyPI has: pip install torch==2.10.0"
    elif capability[0] < 7:
        remedy = (
            "PyTorch's CUDA 12.6 builds, which end at torch 2.14, serve the oldest GPUs: "
            "see https://pytorch.org/get-started/previous-versions"
        )
    else:
        remedy = "a newer torch, built for CUDA 13, serves the newest GPUs: pip install --upgrade torch"
    return (
        f"torch {torch.__version__} itself has no code for compute capability {capability[0]}.{capability[1]}, "
        f"only for {' '.join(targets)}; {remedy}"
    )


def _kernels() -> str:
    module, problem = load()
    if module is None:
        return f"none, because {problem}"
    build = module.build_info()
    test_build = f", a test build of the {build['test_tier']} tier" if build["test_tier"] else ""
    return f"{build['targets']}, built with CUDA {build['cuda']}{test_build}"


def _device(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{device}, {gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    if torch.cuda.is_available():
        return str(device)
    return f"{device} ({'torch finds no GPU' if torch.version.cuda else 'this torch is built without CUDA'})"


def _families(tier: str) -> str:
    """What serves each family of ops. Every other tier serves them all."""
    if tier != "portable":
        return ""
    served = portable.describe()
    width = max(map(len, served))
    return "\n".join(f"{family:{width}}  {server}" for family, server in served.items())


def describe(device: torch.device) -> str:
    """Versions, built targets, the device, its tier with the reason, and what the portable tier leaves to torch."""
    tier = device_tier(device)
    lines = {
        "ex_kernels": ex_kernels.__version__,
        "Python": platform.python_version(),
        "torch": torch.__version__ + (f", built with CUDA {torch.version.cuda}" if torch.version.cuda else ""),
        "kernels": _kernels(),
        "portable": portable_build(),
        "device": _device(device),
        "tier": f"{tier.name}: {tier.reason}",
        "serves": _families(tier.name),
        "problem": torch_problem(device),
    }
    return "\n".join(f"{label:11} {line}" for label, text in lines.items() for line in text.splitlines())
