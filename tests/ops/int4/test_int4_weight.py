"""`quantize_int4`, and the weight that it returns: moving it, joining it, saving it."""

import copy
import io
import pickle
import re

import pytest
import safetensors.torch
import torch

from ex_kernels import Int4Weight, quantize_int4
from support import Maker, assert_same_bits
from support.int4 import random_weight
from support.memory import FloatTemporaries

BOTH_KINDS = pytest.mark.parametrize("symmetric", [True, False], ids=["symmetric", "zero_points"])


def assert_same_weight(weight, expected):
    assert (weight.zeros is None) == (expected.zeros is None)
    assert_same_bits(weight.state_dict().values(), expected.state_dict().values())


def assert_rounded_to_nearest(weight, quantized, symmetric):
    """Each value is within half a step, and the 16 steps are no wider than the group's range needs."""
    values, result = (t.double().unflatten(2, (-1, quantized.group_size)) for t in (weight, quantized.dequantize()))
    low, high = values.amin(3, True).clamp(max=0), values.amax(3, True).clamp(min=0)
    step = torch.maximum(high, -low) / 7.5 if symmetric else (high - low) / 15
    info = torch.finfo(weight.dtype)
    rounding = 16 * info.eps * (step + info.tiny)  # of the scale, which 15 steps multiply, and of the product
    assert ((result - values).abs() <= step / 2 + rounding).all()


@BOTH_KINDS
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_values_go_to_the_nearest_step(device, dtype, group_size, symmetric):
    make = Maker(device, dtype)
    weight = make.normal(3, 37, 256) * make.normal(3, 37, 1).exp() + make.normal(3, 37, 1)
    before = weight.clone()
    quantized = quantize_int4(weight, group_size, symmetric=symmetric)
    assert (quantized.shape, quantized.dtype, quantized.device) == (weight.shape, dtype, device)
    assert (quantized.group_size, quantized.zeros is None) == (group_size, symmetric)
    assert_rounded_to_nearest(weight, quantized, symmetric)
    assert_same_bits(weight, before)


@BOTH_KINDS
def test_constant_tiny_and_lopsided_groups(device, dtype, symmetric):
    make = Maker(device, dtype)
    noise = make.normal(64)
    rows = [noise * 0, noise * 0 + 3, noise * 0 - 3, noise.abs(), -noise.abs(), noise * 1e-6, noise * 1e-3, noise**5]
    weight = torch.stack(rows)[None]
    quantized = quantize_int4(weight, 32, symmetric=symmetric)
    assert_rounded_to_nearest(weight, quantized, symmetric)
    assert not quantized.dequantize()[0, 0].any()


@BOTH_KINDS
def test_the_largest_values_stay_finite(device, dtype, symmetric):
    top = torch.finfo(dtype).max
    weight = Maker(device, dtype).floats([[[top, -top] * 16, [top, 0] * 16, [-top, top / 3] * 16]])
    result = quantize_int4(weight, 32, symmetric=symmetric).dequantize()
    assert ((result.double() - weight.double()).abs() <= 0.14 * top).all()


def test_values_on_the_steps_are_kept_exactly(make):
    weight = (make.integers(0, 16, 2, 5, 128) - 8) / 64
    weight[..., 0], weight[..., 1] = -8 / 64, 7 / 64
    for symmetric in (True, False):
        assert torch.equal(quantize_int4(weight.half(), symmetric=symmetric).dequantize(), weight.half())


@BOTH_KINDS
def test_strides_and_other_experts_change_nothing(make, symmetric):
    weight = make.normal(3, 128, 10).mT
    one_by_one = [quantize_int4(expert.contiguous()[None], 64, symmetric=symmetric) for expert in weight]
    quantized = quantize_int4(torch.nn.Parameter(weight), 64, symmetric=symmetric)
    assert_same_weight(quantized, Int4Weight.cat(one_by_one))
    assert not quantized.scales.requires_grad


def test_no_float_temporary_is_larger_than_an_expert():
    weight = Maker("cpu").normal(16, 8, 256)
    with FloatTemporaries() as temporaries:
        quantize_int4(weight)
    assert temporaries.largest == weight[0].numel()


@pytest.mark.parametrize("shape", [(0, 4, 128), (2, 0, 128), (2, 4, 0)], ids=str)
def test_empty_weights(make, shape):
    quantized = quantize_int4(make.normal(*shape), symmetric=False)
    assert (quantized.dequantize().shape, quantized.nbytes) == (shape, 0)


@BOTH_KINDS
def test_size_at_group_128(symmetric):
    weight = Maker("cpu").normal(2, 96, 2048)
    quantized = quantize_int4(weight, symmetric=symmetric)
    held = [tensor for tensor in vars(quantized).values() if tensor is not None]
    assert quantized.nbytes == sum(tensor.untyped_storage().nbytes() for tensor in held)
    assert 0.25 < quantized.nbytes / weight.nbytes <= 0.27


@pytest.mark.parametrize(
    ("spoil", "group_size", "message"),
    [
        (torch.Tensor.int, 32, "weight has dtype int32, but needs float16, bfloat16 or float32"),
        (lambda t: t[0], 32, "weight has shape [4, 96], but needs shape [E, N, K]"),
        (lambda t: t, 48, "group_size has value 48, but needs 32, 64 or 128"),
        (lambda t: t, 32.0, "group_size has value 32.0, but needs 32, 64 or 128"),
        (lambda t: t, 64, "weight has shape [3, 4, 96], but needs a K that is a multiple of the group size, 64"),
    ],
)
def test_bad_arguments(spoil, group_size, message):
    with pytest.raises(RuntimeError, match=f"^quantize_int4: {re.escape(message)}$"):
        quantize_int4(spoil(Maker("cpu").normal(3, 4, 96)), group_size)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_is_refused(make, value):
    weight = make.normal(3, 4, 64)
    weight[1, 2, 40] = value
    with pytest.raises(RuntimeError, match="weight has NaN or infinity in expert 1"):
        quantize_int4(weight, 32)


@BOTH_KINDS
def test_moving_keeps_the_values(device, symmetric):
    weight = random_weight(Maker("cpu"), 2, 5, 128, 64, not symmetric)
    moved = weight.to(device)
    assert {tensor.device for tensor in vars(moved).values() if tensor is not None} == {device}
    assert_same_bits(moved.dequantize(), weight.dequantize())
    assert_same_weight(moved.to("cpu"), weight)
    assert weight.to("meta").codes.is_meta
    wide = weight.to(device, torch.float32)
    assert (wide.dtype, wide.codes.dtype, weight.dtype) == (torch.float32, torch.int32, torch.float16)
    assert_same_bits(wide.dequantize().half(), weight.dequantize())
    with pytest.raises(RuntimeError, match="scales has dtype int8"):
        weight.to(torch.int8)


@pytest.mark.parametrize("dim", [0, 1])
def test_joining_weights_with_and_without_zero_points(make, dim):
    weights = [random_weight(make, 2, 3, 64, 32, zeros) for zeros in (False, True, False)]
    assert_same_bits(Int4Weight.cat(weights, dim).dequantize(), torch.cat([w.dequantize() for w in weights], dim))
    with pytest.raises(RuntimeError, match=re.escape("weights[1] has group size 64, but needs 32, like the first")):
        Int4Weight.cat([weights[0], random_weight(make, 2, 3, 64, 64, False)], dim)


def through_torch_save(weight):
    file = io.BytesIO()
    torch.save(weight, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(weight):
    stored = safetensors.torch.save(weight.state_dict("w2.") | {"other": torch.ones(1)})
    return Int4Weight.from_state_dict(safetensors.torch.load(stored), "w2.")


@BOTH_KINDS
@pytest.mark.parametrize(
    "trip", [through_torch_save, through_safetensors, copy.deepcopy, lambda weight: pickle.loads(pickle.dumps(weight))]
)
def test_saving_and_loading(device, trip, symmetric):
    weight = random_weight(Maker(device, torch.bfloat16), 2, 5, 128, 32, not symmetric)
    assert_same_weight(trip(weight), weight)


# Version 1, byte for byte: one expert of 2 x 64 in groups of 32. Files that users have saved must keep this meaning.
VERSION_1 = {
    "version": (torch.int32, (), "01000000"),
    "symmetric": (torch.bool, (), "00"),
    "codes": (
        torch.int32,
        (1, 2, 8),
        "8091 91a2 a2b3 b3c4 c4d5 d5e6 e6f7 f708  a2b3 b3c4 c4d5 d5e6 e6f7 f708 0819 192a"
        "d5e6 e6f7 f708 0819 192a 2a3b 3b4c 4c5d  f708 0819 192a 2a3b 3b4c 4c5d 5d6e 6e7f",
    ),
    "scales": (torch.float16, (1, 2, 2), "003c 0038 00c0 0034"),
    "zeros": (torch.uint8, (1, 2, 2), "00 03 10 08"),
}


def version_1_state():
    return {
        name: torch.frombuffer(bytearray.fromhex(text), dtype=dtype).view(shape)
        for name, (dtype, shape, text) in VERSION_1.items()
    }


def test_version_1_keeps_its_meaning(device):
    codes = torch.tensor([[(k + k // 16 + 5 * n) % 16 for k in range(64)] for n in range(2)])
    scales, zeros = (
        torch.tensor(rows).repeat_interleave(32, 1) for rows in ([[1, -2], [0.5, 0.25]], [[0, 16], [3, 8]])
    )
    weight = Int4Weight.from_state_dict(version_1_state()).to(device)
    assert torch.equal(weight.dequantize()[0].cpu(), ((codes - zeros) * scales).half())
    assert list(weight.state_dict()) == list(VERSION_1)
    assert_same_bits(weight.state_dict().values(), version_1_state().values())
    symmetric = Int4Weight.from_state_dict(version_1_state() | {"symmetric": torch.tensor(True)})
    assert torch.equal(symmetric.dequantize()[0], ((codes - 8) * scales).half())


def test_codes_lie_where_the_docs_say():
    weight = random_weight(Maker("cpu"), 1, 3, 96, 32, False)
    weight.scales.fill_(1)
    words = weight.codes[0].tolist()
    codes = [
        [row[k // 32 * 4 + k // 2 % 4] >> 4 * (k % 32 // 8 + 4 * (k % 2)) & 15 for k in range(96)] for row in words
    ]
    assert (weight.dequantize()[0] + 8).tolist() == codes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": torch.tensor(2)}, "version has value 2, but needs 1; a later layout needs a later ex_kernels"),
        ({"version": None}, "state has no tensor 'version'"),
        ({"zeros": None}, "state has no tensor 'zeros'"),
        ({"zeros": torch.full((1, 2, 2), 17, dtype=torch.uint8)}, "zeros has value 17, but needs 0 to 16"),
        ({"codes": torch.zeros(1, 2, 8)}, "codes has dtype float32, but needs int32"),
        ({"scales": torch.ones(1, 4, 2)}, "scales has 4 groups for K = 64, but needs groups of 32, 64 or 128"),
        ({"scales": torch.ones(1, 2, 2, device="meta")}, "codes has device cpu, but needs meta"),
    ],
)
def test_a_damaged_state_is_refused(change, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        Int4Weight.from_state_dict(version_1_state() | change)
