"""Cases for dense products and RMS norm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import ex_kernels
from ex_kernels.bench.case import Case, Peers, over
from ex_kernels.bench.inputs import Source, cold_sets
from ex_kernels.bench.packing import packed_bytes, packer


class Norm(NamedTuple):
    """The arguments of `rms_norm`."""

    out: Tensor
    x: Tensor
    weight: Tensor
    eps: float


class Linear(NamedTuple):
    """The arguments of `F.linear`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None


def gemm_case(source: Source, m: int, k: int, n: int, dtype: torch.dtype, as_linear: bool) -> Case:
    """`b` is row-major, or with `as_linear` the transposed weight of an `nn.Linear`."""

    def b() -> Tensor:
        return source.weight(dtype, n, k).T if as_linear else source.normal(dtype, k, n, scale=k**-0.5)

    size = 2 * (m * k + k * n + m * n)
    weights = source.kept((k, n, dtype, as_linear), lambda: [b() for _ in range(cold_sets(2 * k * n))])
    sets = [(source.normal(dtype, m, k), weight) for weight in weights[: cold_sets(size)]]
    ours = over(sets, lambda pair: ex_kernels.hgemm(*pair))
    return Case(size, 2 * m * k * n, ours, {"cuBLAS": over(sets, lambda pair: torch.mm(*pair))})


def linear_peers(sets: Sequence[Linear]) -> Peers:
    return {"cuBLAS": over(sets, lambda operands: functional.linear(*operands))}


def linear_case(
    source: Source,
    m: int,
    k: int,
    n: int,
    dtype: torch.dtype,
    format: str | None = None,
    bias: bool = False,
    peers: Callable[[Sequence[Linear]], Peers] = linear_peers,
    check_peers: bool = True,
) -> Case:
    """With a format, the peers' sets hold the dequantized weights."""
    pack = packer(format, k) if format else None
    weight_size = packed_bytes(pack, n, k) if pack else 2 * n * k

    def make_weight() -> tuple[Tensor | ex_kernels.QuantizedWeight, Tensor]:
        weight = source.weight(dtype, n, k)
        return (weight, weight) if pack is None else (packed := pack(weight), packed.dequantize())

    size = weight_size + 2 * (m * k + m * n + bias * n)
    weights = source.kept((k, n, dtype, format), lambda: [make_weight() for _ in range(cold_sets(weight_size))])
    ours, sets = [], []
    for weight, values in weights[: cold_sets(size)]:
        sets.append(Linear(source.normal(dtype, m, k), values, source.normal(dtype, n) if bias else None))
        ours.append(partial(ex_kernels.linear, sets[-1].x, weight, sets[-1].bias))
    return Case(size, 2 * m * k * n, ours, peers(sets), partial(functional.linear, *sets[-1]), check_peers)


def norm_peers(sets: Sequence[Norm]) -> Peers:
    return {"torch": over(sets, lambda norm: functional.rms_norm(norm.x, norm.weight.shape, norm.weight, norm.eps))}


def norm_case(
    source: Source, rows: int, width: int, dtype: torch.dtype, peers: Callable[[Sequence[Norm]], Peers]
) -> Case:
    def ours(norm: Norm) -> Tensor:
        ex_kernels.rms_norm(*norm)
        return norm.out

    size, weight = 4 * rows * width, source.normal(dtype, width)
    inputs = (source.normal(dtype, rows, width) for _ in range(cold_sets(size)))
    sets = [Norm(torch.empty_like(x), x, weight, 1e-6) for x in inputs]
    return Case(size, 0, over(sets, ours), peers(sets))
