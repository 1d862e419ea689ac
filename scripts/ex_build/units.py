"""Joins small .cu files into fewer compiler runs, since nvcc spends seconds on CUDA's headers for each file and target.

The files of a unit share their anonymous namespaces, so a name that two of them define does not compile.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

UNITS = {
    "attention": ("attention/*.cu", "attention/common/*.cu", "attention/latent/m*.cu", "attention/prefill/plan.cu",
                  "attention/prefill/mma/*.cu"),
    "elementwise": ("norm/*.cu", "rotary/*.cu", "kv_cache/*.cu", "fused/inputs.cu", "fused/rotary_cache.cu",
                    "sampling/*.cu"),
    "gemv": ("gemm/gemv/*.cu", "fused/linear.cu", "moe/decode/*.cu"),
    "gemm_sm90": ("gemm/sm90/plain.cu", "gemm/sm90/flipped.cu", "gemm/sm90/short_packed.cu"),
    "linear_attention": ("linear_attention/**/*.cu",),
    "moe": ("moe/*.cu", "moe/routing/*.cu", "gemm/*.cu", "runtime/*.cu"),
}  # fmt: skip


def join_units(root: Path, sources: list[Path], folder: Path, groups: Mapping[str, Sequence[str]] = UNITS) -> list[str]:
    """Writes the units into `folder`, and returns them with the sources that are in none. `root` is an include path."""
    folder.mkdir(parents=True, exist_ok=True)
    units, alone = [], set(sources)
    for name, patterns in groups.items():
        members = sorted(alone.intersection(path for pattern in patterns for path in root.glob(pattern)))
        alone.difference_update(members)
        unit, text = folder / f"{name}.cu", "".join(f'#include "{path.relative_to(root)}"\n' for path in members)
        if not unit.exists() or unit.read_text() != text:  # a new date would compile it again
            unit.write_text(text)
        units.append(unit)
    return [str(path) for path in (*units, *sorted(alone))]
