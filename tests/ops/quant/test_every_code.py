"""Rows of the identity bring out each code of each format exactly, at each place in a run and under many scales."""

import math

import pytest
import torch

import ex_kernels
from ex_kernels import QuantizedWeight
from ex_kernels.quant import FORMATS, layout
from support import Maker, matrix_dtypes
from support.quant import E2M1, E4M3, assert_at_each, each_scheme

K = 256
SIZES = pytest.mark.parametrize("subnormal", [False, True], ids=["normal", "subnormal"])


def spread_scales(make, subnormal, largest_code):
    """32 numbers of the dtype, of both signs, from its least to the greatest that leaves every value finite."""
    info = torch.finfo(make.dtype)
    low, high = (
        (info.tiny * info.eps, 8 * info.tiny) if subnormal else (2**9 * info.tiny, info.max / largest_code * 0.99)
    )
    sizes = [2 ** (math.log2(low) + math.log2(high / low) * i / 31) * (-1) ** (i // 3) for i in range(32)]
    return make.floats(sizes)


def scale_choices(make, scheme, subnormal):
    """The scales as they are stored, and as float32 numbers."""
    if scheme.format == "nvfp4":
        stored = make.ints([*range(127), 0], torch.uint8)
        return stored, make.floats(E4M3, torch.float32)[stored.long()]
    if scheme.format == "mxfp4":
        least, greatest = (114, 140) if make.dtype == torch.float16 else (2, 252)
        wanted = range(least) if subnormal else range(least, greatest + 1)
        stored = [*wanted, *[127] * (len(wanted) % 2)]
        return make.ints(stored, torch.uint8), make.floats([2.0 ** (byte - 127) for byte in stored]).float()
    if scheme.format == "fp8":  # the kernels are exact where the dtype holds the scale, in float16 times 256
        factor = 256 if make.dtype == torch.float16 else 1
        scales = spread_scales(make, subnormal, 448 / factor).float() / factor
        return scales, scales
    scales = spread_scales(make, subnormal, 2 ** FORMATS[scheme.format].bits)
    return scales, scales.float()


def every_code(make, scheme, subnormal):
    """A weight `[1, N, K]` in which each column has each code under each scale, and its values by the formula."""
    kind, (stored, scales) = FORMATS[scheme.format], scale_choices(make, scheme, subnormal)
    count, group_size = 2**kind.bits, scheme.group_size or kind.group_sizes[0]
    n, k = torch.arange(count * len(scales), device=make.device)[:, None], torch.arange(K, device=make.device)
    codes, choice = (n + 7 * k + k // 16) % count, (n // count + k // group_size) % len(scales)
    zeros = global_scales = None
    if kind.takes_zeros:
        zeros = (choice * (kind.max_zero + 2) // 31).clamp(max=kind.max_zero) if scheme.zeros else None
        values = (codes - (kind.middle_code if zeros is None else zeros)) * scales[choice]
    else:
        codes = codes.masked_fill(codes % 128 == 127, 0)  # E4M3's NaN
        values = make.floats(E4M3 if kind.bits == 8 else E2M1, torch.float32)[codes] * scales[choice]

    def by_group(tensor):
        return tensor[:, ::group_size].T[None].contiguous()

    stored = by_group(stored[choice])
    if scheme.format == "nvfp4":
        stored = stored.unflatten(1, (-1, 2)).transpose(2, 3).contiguous()
        global_scales = make.floats([[1 / 3, 16]], torch.float32) * (torch.finfo(make.dtype).tiny if subnormal else 1)
        values *= global_scales[0, n // (len(n) // 2)]
    zeros = None if zeros is None else by_group(zeros).to(torch.uint8)
    operands = layout.pack(codes, kind.bits)[None], stored, zeros, global_scales
    return QuantizedWeight.from_operands(scheme.format, *operands, make.dtype), values.to(make.dtype)


def assert_identity_gives(values, multiply, row_counts):
    """`multiply` takes that many rows of the identity at a time."""
    identity = torch.eye(K, dtype=values.dtype, device=values.device)

    def check(rows):
        columns = torch.arange(-(-K // rows) * rows, device=values.device) % K
        result, expected = torch.cat([multiply(x) for x in identity[columns].split(rows)]), values.T[columns]
        wrong = result != expected
        assert not wrong.any(), (
            f"{int(wrong.sum())} values; k and n: {wrong.nonzero()[:6].tolist()}, "
            f"got {result[wrong][:6].tolist()}, want {expected[wrong][:6].tolist()}"
        )

    assert_at_each(row_counts, check)


@each_scheme()
@SIZES
def test_dequantize(device, dtype, scheme, subnormal):
    weight, values = every_code(Maker(device, dtype), scheme, subnormal)
    weight.check_values()
    assert values.isfinite().all() and values.any()
    assert torch.equal(weight.dequantize()[0], values)


@each_scheme()
@SIZES
def test_linear(device, matrix_dtype, scheme, subnormal):
    if device.type == "cpu" and (subnormal or matrix_dtype != torch.float16):
        pytest.skip("the torch tier multiplies by what test_dequantize checks")
    weight, values = every_code(Maker(device, matrix_dtype), scheme, subnormal)
    row_counts = (1, 8, 16, 32, 64, 128, 768) if device.type == "cuda" else (K,)
    assert_identity_gives(values, lambda x: ex_kernels.linear(x, weight), row_counts)


@each_scheme()
@SIZES
def test_grouped(cuda, scheme, subnormal):
    for dtype in matrix_dtypes(cuda)[:2]:
        make = Maker(cuda, dtype)
        weight, values = every_code(make, scheme, subnormal)

        def multiply(x, weight=weight):
            return ex_kernels.group_gemm_quantized(x, *weight.operands, x.new_full([1], len(x), dtype=torch.int32))

        assert_identity_gives(values, multiply, (8, 32, 64, 768))


@each_scheme()
def test_down_projection(cuda, scheme):
    """A token picks one column of w2, through an activation that is silu(32) / 32 = 1 there and 0 elsewhere."""
    for dtype in matrix_dtypes(cuda)[:2]:
        make = Maker(cuda, dtype)
        w2, values = every_code(make, scheme, subnormal=False)
        width = len(values)
        picks = torch.eye(K, width, dtype=dtype, device=cuda)
        w13 = ex_kernels.quantize(torch.cat([picks * 32, picks / 32])[None], "int4")

        def multiply(x, operands=(*w13.operands, *w2.operands), picks=picks):
            ids = x.new_zeros(len(x), 1, dtype=torch.int32)
            return ex_kernels.fused_experts_quantized(x @ picks, (ids + 1).float(), ids, *operands)

        assert_identity_gives(values, multiply, (4, 32, 768))
