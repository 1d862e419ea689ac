"""Random weights in the layouts of vLLM's Marlin and Machete kernels, and those kernels' dense products."""

from typing import NamedTuple

import torch
from torch import Tensor

from ex_kernels.bench.case import Unsuitable


def _type_id(exponent: int, mantissa: int, bias: int = 0, nan_rule: int = 1) -> int:
    """vLLM's `ScalarType.id`, of an unsigned integer or of a signed float that has no infinity."""
    is_float = exponent > 0
    return exponent | mantissa << 8 | is_float << 16 | bias << 17 | is_float << 49 | nan_rule << 50


class MarlinFormat(NamedTuple):
    type_id: int
    bits: int
    group_size: int
    scale_dtype: torch.dtype | None = None  # None means the activations'


MARLIN_FORMATS = {
    "int4": MarlinFormat(_type_id(0, 4, bias=8), 4, 128),
    "int8": MarlinFormat(_type_id(0, 8, bias=128), 8, 128),
    "fp8": MarlinFormat(_type_id(4, 3, nan_rule=2), 8, 128),
    "mxfp4": MarlinFormat(_type_id(2, 1, nan_rule=0), 4, 32, torch.float8_e8m0fnu),
    "nvfp4": MarlinFormat(_type_id(2, 1, nan_rule=0), 4, 16, torch.float8_e4m3fn),
}


class MarlinWeight(NamedTuple):
    codes: Tensor
    scales: Tensor
    global_scale: Tensor | None
    type_id: int

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes


def marlin_weight(like: Tensor, format: str) -> MarlinWeight:
    """For a weight with the dtype and the shape of `like`, `[E, N, K]` or `[N, K]`."""
    if format == "mxfp4" and like.dtype != torch.bfloat16:
        raise Unsuitable("Marlin takes MXFP4 in bfloat16 only")
    *experts, n, k = like.shape
    type_id, bits, group_size, scale_dtype = MARLIN_FORMATS[format]
    codes = like.new_empty((*experts, k // 16, 2 * n * bits), dtype=torch.uint8).random_().view(torch.int32)
    scales = like.new_empty(*experts, k // group_size, n).uniform_(0, k**-0.5 * 4 / 2**bits)
    if scale_dtype is not None:
        scales = torch.empty_like(scales, dtype=torch.uint8).random_(116, 122).view(scale_dtype)
    global_scale = like.new_ones(experts or [1], dtype=torch.float32) if format == "nvfp4" else None
    return MarlinWeight(codes, scales, global_scale, type_id)


def marlin_locks(like: Tensor) -> Tensor:
    return like.new_zeros(4 * torch.cuda.get_device_properties(like.device).multi_processor_count, dtype=torch.int32)


# Whole rows of K, no atomic adds, float32 sums, and no float zero points.
MARLIN_SETTINGS = (True, False, True, False)


def marlin_linear(x: Tensor, weight: MarlinWeight, locks: Tensor) -> Tensor:
    (m, k), n = x.shape, weight.scales.shape[1]
    operands = (x, None, weight.codes, None, weight.scales, None, weight.global_scale, None, None, None, locks)
    return torch.ops._C.marlin_gemm(*operands, weight.type_id, m, n, k, *MARLIN_SETTINGS)


def machete_codes(weight: MarlinWeight) -> Tensor:
    """Machete packs `[K/8, N]` words that run along K. Any random words will do."""
    dtype, n = weight.scales.dtype, weight.scales.shape[1]
    return torch.ops._C.machete_prepack_B(weight.codes.view(n, -1).T, dtype, weight.type_id, dtype)


def machete_linear(x: Tensor, codes: Tensor, weight: MarlinWeight) -> Tensor:
    groups = (weight.scales, None, x.shape[1] // len(weight.scales))
    return torch.ops._C.machete_mm(x, codes, weight.type_id, None, *groups, None, None, None)
