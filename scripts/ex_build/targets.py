"""From a TORCH_CUDA_ARCH_LIST to nvcc's -gencode flags."""

import re
from dataclasses import dataclass, replace

from . import BuildError, say
from .toolkit import Toolkit

DEFAULT_TARGETS = "7.0;7.5;8.0+PTX;9.0a"
# Machine code for the cards that get the portable tier by themselves. Every later GPU can have it from the PTX.
DEFAULT_PORTABLE_TARGETS = "6.0;7.5"
PASCAL, VOLTA, TURING, AMPERE, HOPPER = 60, 70, 75, 80, 90


@dataclass(frozen=True, order=True)
class Target:
    architecture: int
    suffix: str = ""
    ptx: bool = False

    def __str__(self) -> str:
        return f"{self.architecture // 10}.{self.architecture % 10}{self.suffix}{'+PTX' if self.ptx else ''}"

    @property
    def code(self) -> str:
        return f"sm_{self.architecture}{self.suffix}"


def parse_targets(text: str) -> list[Target]:
    """Sorted, each once."""
    wants_ptx: dict[Target, bool] = {}
    for word in re.findall(r"[^;,\s]+", text):
        parts = re.fullmatch(r"(\d{1,2})\.(\d)([af]?)(\+PTX)?", word)
        if not parts:
            raise BuildError(f"TORCH_CUDA_ARCH_LIST has {word!r}, but needs capabilities, as in {DEFAULT_TARGETS!r}.")
        architecture = int(parts[1] + parts[2])
        # The sm90 tier needs wgmma, which plain 9.0 lacks. Both run on the same GPUs.
        target = Target(architecture, "a" if architecture == HOPPER else parts[3])
        wants_ptx[target] = wants_ptx.get(target, False) or bool(parts[4])
    return sorted(replace(target, ptx=ptx) for target, ptx in wants_ptx.items())


def choose_targets(asked: str, toolkit: Toolkit) -> list[Target]:
    """Of the tensor-core tiers: the targets asked for, or the defaults that this toolkit can build."""
    targets = parse_targets(asked or DEFAULT_TARGETS)
    if not asked and VOLTA not in toolkit.architectures:
        say(f"CUDA {toolkit.release} cannot target 7.0, so this build has no V100 kernels. They need CUDA 12.")
        targets = [target for target in targets if target.architecture != VOLTA]
    targets = [target for target in targets if target.architecture >= VOLTA]
    for target in targets:
        require_architecture(target.architecture, toolkit)
    return targets


def choose_portable_targets(asked: str, toolkit: Toolkit) -> list[Target]:
    """The same for the portable tier, which also serves Pascal."""
    architectures = []
    for architecture in sorted({target.architecture for target in parse_targets(asked or DEFAULT_PORTABLE_TARGETS)}):
        if architecture < PASCAL:
            say(f"skipping target {Target(architecture)}: it is older than Pascal, so the torch tier serves it.")
        elif architecture < VOLTA and architecture not in toolkit.architectures:
            say(f"CUDA {toolkit.release} cannot target {Target(architecture)}. Pascal's kernels need CUDA 12.")
        else:
            require_architecture(architecture, toolkit)
            architectures.append(architecture)
    if not architectures:
        oldest = Target(portable_source_architecture(toolkit))
        raise BuildError(f"TORCH_CUDA_ARCH_LIST has {asked!r}, but CUDA {toolkit.release} needs {oldest} or later.")
    return [Target(architecture) for architecture in architectures]


def portable_source_architecture(toolkit: Toolkit) -> int:
    """The PTX that all the portable tier's machine code is made from, so that any GPU tests what Pascal runs."""
    return min(architecture for architecture in toolkit.architectures if architecture >= PASCAL)


def require_architecture(architecture: int, toolkit: Toolkit) -> None:
    if architecture in toolkit.architectures:
        return
    known = ", ".join(str(Target(known)) for known in sorted(toolkit.architectures) if known >= PASCAL)
    remedy = "Point CUDA_HOME at CUDA 12, the last with Volta." if architecture == VOLTA else f"It knows {known}."
    raise BuildError(f"CUDA {toolkit.release} ({toolkit.home}) cannot target {Target(architecture)}. {remedy}")


def gencode_flags(targets: list[Target], test_tier: int | None = None) -> list[str]:
    """With a test tier, that tier's source is compiled to each target's machine code."""
    if test_tier:
        return [_gencode(f"compute_{test_tier}", f"sm_{target.architecture}") for target in targets]
    flags = [_gencode(target.code.replace("sm", "compute"), target.code) for target in targets]
    for target in targets:
        if target.ptx:
            # PTX of 9.0a runs on no later GPU, and that of plain 9.0 would claim the sm90 tier without holding it.
            virtual = f"compute_{AMPERE if target.architecture == HOPPER else target.architecture}"
            flags.append(_gencode(virtual, virtual))
    return list(dict.fromkeys(flags))


def portable_gencode_flags(targets: list[Target], toolkit: Toolkit) -> list[str]:
    source = f"compute_{portable_source_architecture(toolkit)}"
    return [_gencode(source, code) for code in (*(target.code for target in targets), source)]


def _gencode(source: str, code: str) -> str:
    return f"-gencode=arch={source},code={code}"
