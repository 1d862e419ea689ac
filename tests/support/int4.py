"""Random 4-bit weights."""

import torch

from ex_kernels import Int4Weight


def random_weight(make, experts, rows, k, group_size, zeros):
    """Every code and zero point occurs, and scales have both signs and many sizes, so that no mix-up can hide."""
    codes = make.integers(-(2**31), 2**31, experts, rows, k // 8)
    groups = (experts, k // group_size, rows)
    scales = make.normal(*groups, scale=max(k, 1) ** -0.5 / 6)
    return Int4Weight(codes, scales, make.integers(0, 17, *groups, dtype=torch.uint8) if zeros else None)


def random_experts(make, experts, width, inner, group_sizes=(32, 32), zeros=(False, False)):
    """w13 and w2."""
    shapes = (experts, 2 * inner, width), (experts, width, inner)
    return [random_weight(make, *shape, *kind) for shape, *kind in zip(shapes, group_sizes, zeros, strict=True)]


def as_arguments(w13, w2):
    """The ops' six arguments, by name and in order."""
    weights = {"w13": w13, "w2": w2}
    return {f"{name}_{part}": getattr(w, part) for name, w in weights.items() for part in ("codes", "scales", "zeros")}
