"""`quantize` gives each value the nearest code, under scales that waste nothing and that the kernels take exactly."""

import re

import pytest
import torch

from ex_kernels import QuantizedWeight, quantize, quantize_int4
from ex_kernels.quant import float_codes, layout
from support import Maker, assert_same_bits
from support.memory import FloatTemporaries
from support.quant import E2M1, E4M3, assert_same_weight, each_scheme

# The largest error as a share of the group's largest value, and the error's norm on normal values as a share of theirs.
WORST = {"int4": 1 / 15, "int8": 1 / 255, "fp8": 1 / 28, "mxfp4": 1 / 4, "nvfp4": 0.18}
USUAL = {"int4": 0.115, "int8": 0.007, "fp8": 0.027, "mxfp4": 0.118, "nvfp4": 0.101}


def rounded(weight, scheme):
    return quantize(weight, scheme.format, scheme.group_size, symmetric=not scheme.zeros)


def assert_near(weight, quantized):
    info = torch.finfo(weight.dtype)
    values, result = (layout.in_groups(t.double(), quantized.group_size) for t in (weight, quantized.dequantize()))
    allowed = values.abs().amax(-1, True) * (WORST[quantized.format] + 2 * info.eps) + 8 * info.tiny * info.eps
    assert ((result - values).abs() <= allowed).all()


@each_scheme()
@pytest.mark.parametrize("shape", [(3, 37, 256), (50, 2880), (1, 200, 32)], ids=str)
def test_normal_values(device, dtype, scheme, shape):
    weight = Maker(device, dtype).normal(*shape, scale=0.02)
    before = weight.clone()
    quantized = rounded(weight, scheme)
    assert (quantized.format, quantized.shape, quantized.dtype) == (scheme.format, shape, dtype)
    assert (quantized.device, quantized.zeros is not None) == (device, scheme.zeros)
    assert_near(weight, quantized)
    assert (quantized.dequantize().float() - weight).norm() <= USUAL[scheme.format] * weight.float().norm()
    assert_same_bits(weight, before)


@each_scheme()
def test_constant_tiny_and_lopsided_experts(device, dtype, scheme):
    noise = Maker(device, dtype).normal(4, 128)
    sizes = [noise * size for size in (0, 1e-6, 1e-5, 1e-3, 1e3)]
    weight = torch.stack([*sizes, noise * 0 + 3, noise * 0 - 3, noise.abs(), -noise.abs(), noise**3])
    quantized = rounded(weight, scheme)
    quantized.check_values()
    assert_near(weight, quantized)
    assert not quantized.dequantize()[0].any()


@each_scheme()
def test_the_largest_values_stay_finite(device, dtype, scheme):
    top = torch.finfo(dtype).max
    rows = Maker(device, dtype).floats([[top, -top] * 16, [top, 0] * 16, [-top, top / 3] * 16])
    weight = (rows * torch.linspace(0.7, 1, 40, device=device)[:, None, None]).to(dtype)
    quantized = rounded(weight, scheme)
    quantized.check_values()
    assert ((quantized.dequantize().double() - weight.double()).abs() <= 0.25 * top).all()


@pytest.mark.parametrize(
    ("table", "encode", "decode"),
    [(E2M1[:8], float_codes.to_e2m1, float_codes.from_e2m1), (E4M3[:127], float_codes.to_e4m3, float_codes.from_e4m3)],
    ids=["e2m1", "e4m3"],
)
def test_float_codes_round_to_nearest_even(make, table, encode, decode):
    values, codes = make.floats(table, torch.float32), make.ints(range(len(table)), torch.uint8)
    ties = (values[1:] + values[:-1]) / 2
    assert_same_bits([encode(values), decode(codes), decode(encode(-values))], [codes, values, -values])
    assert_same_bits(encode(ties), codes[1:] & 254)
    assert_same_bits([encode(ties.nextafter(values[:-1])), encode(ties.nextafter(values[1:]))], [codes[:-1], codes[1:]])
    assert encode(values[-1:] * 1e6).tolist() == [len(table) - 1]


def test_mxfp4_takes_the_exponent_that_loses_least(make):
    groups = make.normal(500, 32).double()
    table = make.floats(E2M1, torch.float64)
    losses = [(groups[..., None] - table * 2.0**e).square().amin(2).sum(1) for e in range(-5, 3)]
    loss = (quantize(groups.half(), "mxfp4").dequantize() - groups).square().sum(1)
    torch.testing.assert_close(loss, torch.stack(losses).amin(0))


def test_scales_are_those_that_the_kernels_take_exactly(device, dtype):
    make = Maker(device, dtype)
    weight = make.normal(40, 3, 128) * (2 * make.normal(40, 1, 1)).exp()
    scales = quantize(weight, "fp8").scales * (256 if dtype == torch.float16 else 1)
    assert_same_bits(scales.to(dtype).float(), scales)
    assert (quantize(weight, "nvfp4").global_scales.frexp().mantissa == 0.5).all()


def test_int4_is_what_quantize_int4_gives(make):
    weight = make.normal(3, 5, 256)
    assert_same_weight(quantize(weight, "int4", symmetric=False), quantize_int4(weight, symmetric=False))


@pytest.mark.parametrize(
    ("format", "bits"), [("int4", 4.125), ("int8", 8.125), ("fp8", 8.25), ("mxfp4", 4.25), ("nvfp4", 4.5)]
)
def test_bits_a_weight(format, bits):
    weight = Maker("cpu").normal(64, 1024)
    assert 8 * quantize(weight, format).nbytes / weight.numel() == pytest.approx(bits, abs=1e-3)


@each_scheme()
def test_pieces_strides_and_other_experts_change_nothing(make, scheme, monkeypatch):
    weight = make.normal(5, 160, 10).mT * make.floats([1, 8, 0.1, 2, 1])[:, None, None]
    expected = QuantizedWeight.cat([rounded(expert.contiguous(), scheme) for expert in weight])
    values = expected.dequantize()
    for size in (500, 3300):
        monkeypatch.setattr(layout, "_CPU_PIECE", size)
        monkeypatch.setattr(layout, "_GPU_PIECE", size)
        assert_same_weight(rounded(torch.nn.Parameter(weight), scheme), expected)
        assert_same_bits(expected.dequantize(), values)


@each_scheme()
def test_temporaries_are_bounded(scheme, monkeypatch):
    monkeypatch.setattr(layout, "_CPU_PIECE", 4096)
    weight = Maker("cpu").normal(100, 256)
    with FloatTemporaries() as temporaries:
        rounded(weight, scheme)
    assert temporaries.largest == 4096


@each_scheme()
@pytest.mark.parametrize("shape", [(0, 4, 128), (2, 0, 128), (2, 4, 0), (0, 32)], ids=str)
def test_empty_weights(make, scheme, shape):
    quantized = rounded(make.normal(*shape), scheme)
    assert QuantizedWeight.from_state_dict(quantized.state_dict()).dequantize().shape == shape


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "fp4"}, 'format has value "fp4", but needs "fp8", "int4", "int8", "mxfp4" or "nvfp4"'),
        ({"weight": None}, "weight has value None, but needs a tensor"),
        ({"weight": torch.ones(4, 32).int()}, "weight has dtype int32, but needs float16, bfloat16 or float32"),
        ({"weight": torch.ones(32)}, "weight has shape [32], but needs shape [E, N, K] or [N, K]"),
        ({"weight": torch.ones(4, 48)}, "weight has shape [4, 48], but needs K to be a multiple of 32"),
        ({"weight": torch.ones(4, 32) / 0}, "weight has NaN or infinity, but needs finite values"),
        ({"group_size": 16}, "group_size has value 16, but needs 32, 64 or 128"),
        ({"format": "nvfp4", "group_size": 32}, "group_size has value 32, but needs 16 or None in format nvfp4"),
        ({"symmetric": False}, "symmetric has value False, but needs True in format fp8, which has no zero points"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(RuntimeError, match=f"^quantize: {re.escape(message)}$"):
        quantize(**{"weight": torch.ones(4, 32), "format": "fp8"} | change)
