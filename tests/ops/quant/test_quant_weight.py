"""A weight of each format: its layout, and moving, slicing, joining and saving it."""

import copy
import io
import pickle
import re

import pytest
import safetensors.torch
import torch
from torch._subclasses import FakeTensorMode

from ex_kernels import Int4Weight, QuantizedWeight, quantize
from support import Maker, assert_same_bits
from support.quant import E2M1, E4M3, SCHEMES, Scheme, assert_same_weight, each_scheme, random_weight

BOTH_SHAPES = pytest.mark.parametrize("matrix", [False, True], ids=["experts", "matrix"])


def small_weight(scheme, matrix=False, device="cpu"):
    weight = random_weight(Maker(device, torch.bfloat16), scheme, 1 if matrix else 2, 6, 160, 2)
    return weight.as_matrix() if matrix else weight


def documented_value(weight, expert, n, k):
    """docs/formats.md, one number at a time."""
    bits, run = weight.bits, 128 // weight.bits
    word = weight.codes[expert, n, k // run * 4 + k // 2 % 4].item()
    code = word >> bits * (k % run // 8 + 16 // bits * (k % 2)) & (2**bits - 1)
    if weight.format == "nvfp4":
        scale = E4M3[weight.scales[expert, k // 32, n, k // 16 % 2]]
        entry = n // (weight.shape[1] // weight.global_scales.shape[1])
        return E2M1[code] * scale * weight.global_scales[expert, entry].item()
    group = (expert, k // weight.group_size, n)
    scale = weight.scales[group].item()
    if weight.format == "mxfp4":
        return E2M1[code] * 2.0 ** (scale - 127)
    if weight.format == "fp8":
        return E4M3[code] * scale
    return (code - (2 ** (bits - 1) if weight.zeros is None else weight.zeros[group].item())) * scale


@each_scheme()
def test_values_lie_where_the_docs_say(device, scheme):
    weight = small_weight(scheme)
    values = [[[documented_value(weight, e, n, k) for k in range(160)] for n in range(6)] for e in range(2)]
    assert torch.equal(weight.to(device).dequantize().cpu(), torch.tensor(values).bfloat16())


@each_scheme()
@BOTH_SHAPES
def test_moving_keeps_the_values(device, scheme, matrix):
    weight = small_weight(scheme, matrix)
    moved = weight.to(device)
    assert {tensor.device for tensor in moved.operands[1:] if tensor is not None} == {device}
    assert_same_weight(moved.to("cpu"), weight)
    wide = weight.to(device, torch.float32)
    assert (wide.dtype, wide.shape, weight.dtype) == (torch.float32, weight.shape, torch.bfloat16)
    assert_same_bits(wide.dequantize().bfloat16(), weight.dequantize())
    with pytest.raises(RuntimeError, match="int8, but needs float16, bfloat16 or float32"):
        weight.to(torch.int8)


@pytest.mark.parametrize(
    ("format", "message"),
    [("fp8", "but needs less than 255 in float16"), ("mxfp4", "but needs at most 142 in float16")],
)
def test_float16_refuses_the_scales_that_it_cannot_take(format, message):
    weight = quantize(torch.full((4, 32), 1e6, dtype=torch.bfloat16), format)
    with pytest.raises(RuntimeError, match=f"Weight.to: scales has value .*, {message}"):
        weight.to(torch.float16)


@each_scheme()
@pytest.mark.parametrize(
    ("dim", "indices"),
    [
        (0, slice(1, None)),
        (0, [1, 1, 0]),
        (1, slice(3, 6)),
        (1, slice(1, 5)),
        (1, slice(0, None, 2)),
        (1, slice(2, 2)),
        (1, [5, 0, 1, 4]),
        (2, slice(0, 96)),
        (2, slice(32, 160)),
        (2, slice(64, None)),
        (2, slice(128, 160)),
    ],
    ids=str,
)
def test_selecting(device, scheme, dim, indices):
    weight = small_weight(scheme, device=device)
    indices = torch.tensor(indices, device=device) if isinstance(indices, list) else indices
    part = weight.select(dim, indices)
    assert_same_bits(part.dequantize(), weight.dequantize()[(slice(None),) * dim + (indices,)])
    assert part.nbytes == sum(t.untyped_storage().nbytes() for t in part.operands[1:] if t is not None)


def test_selecting_keeps_groups_and_global_scales_as_few_as_it_can():
    weight = small_weight(Scheme("int8", 128), matrix=True)
    assert [weight.select(2, slice(start, None)).group_size for start in (0, 32, 64)] == [128, 32, 64]
    assert weight.select(1, slice(2)).shape == (2, 160)
    weight = small_weight(Scheme("nvfp4"))
    assert [weight.select(1, rows).global_scales.shape[1] for rows in (slice(3), slice(1, 5), slice(4))] == [1, 2, 4]


@pytest.mark.parametrize(
    ("dim", "indices", "message"),
    [
        (3, slice(1), "dim has value 3, but needs 0 to 2"),
        (2, slice(16, 48), "indices has value slice(16, 48, None), but needs a slice of K whose ends are multiples"),
        (2, torch.arange(32), "indices has type Tensor, but needs a slice of K"),
        (1, torch.tensor([6]), "indices has value 6, but needs 0 to 5"),
    ],
)
def test_bad_selections(dim, indices, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        small_weight(SCHEMES[0]).select(dim, indices)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("schemes", "joined"),
    [
        ([Scheme("int4", 128), Scheme("int4", 32, True), Scheme("int4", 64)], ("int4", 32)),
        ([Scheme("int4", 128), Scheme("int8", 64), Scheme("int4", 64, True)], ("int8", 64)),
        ([Scheme("int4", 128), Scheme("int8", 128)], ("int8", 128)),
        ([Scheme("fp8", 128), Scheme("fp8", 64)], ("fp8", 64)),
        ([Scheme("mxfp4")] * 2, ("mxfp4", 32)),
        ([Scheme("nvfp4")] * 3, ("nvfp4", 16)),
    ],
    ids=lambda value: "-".join(map(str, value)),
)
def test_joining_changes_no_value(make, schemes, joined, dim):
    weights = [random_weight(make, s, 2, 12 + 6 * i * dim, 160, 1 + i) for i, s in enumerate(schemes)]
    weight = QuantizedWeight.cat(weights, dim)
    assert (weight.format, weight.group_size) == joined
    assert_same_bits(weight.dequantize(), torch.cat([w.dequantize() for w in weights], dim))


def test_matrices_join_into_a_matrix_or_into_experts():
    weights = [small_weight(Scheme("nvfp4"), matrix=True)] * 2
    assert [QuantizedWeight.cat(weights, dim).shape for dim in (0, 1)] == [(2, 6, 160), (12, 160)]
    with pytest.raises(RuntimeError, match=re.escape("weights[1] has format fp8, but needs nvfp4, like the first")):
        QuantizedWeight.cat([weights[0], small_weight(Scheme("fp8", 32), matrix=True)])


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **options)


def through_safetensors(weight):
    stored = safetensors.torch.save(weight.state_dict("w2.") | {"other": torch.ones(1)})
    return QuantizedWeight.from_state_dict(safetensors.torch.load(stored), "w2.")


def through_pickle(weight):
    return pickle.loads(pickle.dumps(weight))


@each_scheme()
@BOTH_SHAPES
def test_saving_and_loading(device, scheme, matrix):
    weight = small_weight(scheme, matrix, device)
    for trip in (through_torch_save, through_safetensors, through_pickle, copy.deepcopy):
        assert_same_weight(trip(weight), weight)


def test_pickles_name_the_released_class():
    assert b"ex_kernels.int4.weight\nInt4Weight" in pickle.dumps(small_weight(SCHEMES[0]), protocol=2)


@each_scheme()
@BOTH_SHAPES
def test_meta_weights_keep_all_but_their_values(scheme, matrix):
    weight = small_weight(scheme, matrix)
    meta = weight.to("meta")
    for result in (
        copy.deepcopy(meta),
        copy.copy(meta),
        through_pickle(meta),
        through_torch_save(weight, map_location="meta"),
        QuantizedWeight.from_state_dict(through_torch_save(weight.state_dict(), map_location="meta")),
        QuantizedWeight.cat([meta.select(1, slice(3)), meta.select(1, slice(3, 6))], 1),
        meta.to(torch.float16).to(torch.bfloat16).select(2, slice(None)),
    ):
        assert repr(result) == repr(meta)
        assert (result.nbytes, result.dequantize().shape) == (weight.nbytes, weight.shape)
    rounded = quantize(meta.dequantize(), *scheme[:2], symmetric=not scheme.zeros)
    assert repr(rounded) == repr(meta)


@each_scheme()
def test_fake_weights_load(scheme):
    weight = small_weight(scheme)
    state = weight.state_dict()
    with FakeTensorMode() as mode:
        fake = QuantizedWeight.from_state_dict({name: mode.from_tensor(tensor) for name, tensor in state.items()})
    assert repr(fake) == repr(weight)


def filled(value):
    return lambda tensor: torch.full_like(tensor, value)


@pytest.mark.parametrize(
    ("format", "name", "spoil", "message"),
    [
        ("int8", "version", filled(3), "version has value 3, but needs 2; a later layout needs a later ex_kernels"),
        ("int8", "format_int8", None, "version has value 2, but needs 1; a later layout needs a later ex_kernels"),
        ("int8", "scales", filled(torch.inf), "scales has NaN or infinity, but needs finite values"),
        ("fp8", "scales", filled(torch.nan), "scales has NaN or infinity, but needs finite values"),
        ("fp8", "scales", torch.Tensor.half, "scales has dtype float16, but needs float32"),
        ("fp8", "codes", filled(0xFF00), "codes has a NaN, but needs finite E4M3 values"),
        ("fp8", "codes", lambda t: t[..., :4], "codes has shape [2, 6, 4], but needs K to be a multiple of 32"),
        ("mxfp4", "scales", filled(255), "scales has value 255, but needs at most 254 in bfloat16"),
        ("mxfp4", "scales", lambda t: t[:, :3], "scales has shape [2, 3, 6], but needs shape [2, 5, 6]"),
        ("nvfp4", "scales", filled(0x81), "scales has a NaN or a negative value"),
        ("nvfp4", "global_scales", None, "state has no tensor 'global_scales'"),
        ("nvfp4", "global_scales", filled(torch.inf), "global_scales has NaN or infinity"),
        ("nvfp4", "global_scales", lambda t: t.repeat(1, 2), "shape [2, 4], but needs an M that divides N = 6"),
    ],
)
def test_a_damaged_state_is_refused(format, name, spoil, message):
    state = small_weight(Scheme(format)).state_dict()
    original = state.pop(name)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        QuantizedWeight.from_state_dict(state | ({name: spoil(original)} if spoil else {}))


def test_a_class_refuses_the_state_of_another_format():
    with pytest.raises(RuntimeError, match="state has format int8, but needs int4 alone"):
        Int4Weight.from_state_dict(small_weight(Scheme("int8")).state_dict())


def test_a_missing_tensor_is_named():
    with pytest.raises(RuntimeError, match=r"^Int4Weight: scales has value None, but needs a tensor$"):
        Int4Weight(torch.zeros(1, 2, 4, dtype=torch.int32), None)
