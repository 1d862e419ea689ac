"""The converters, on tensors that each format's own library packed (see make_int4_formats.py)."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ex_kernels.int4 import from_awq, from_compressed_tensors, from_gptq
from support import assert_same_bits
from support.int4_formats import RECIPES, packed, random_layer

FIXTURE = load_file(Path(__file__).parent / "int4_formats.safetensors")
FORMATS = ["awq", "gptq", "gptq_v2", "compressed-tensors"]


def library_tensors(name):
    return {key.partition(".")[2]: tensor for key, tensor in FIXTURE.items() if key.startswith(f"{name}.")}


def convert(tensors, format, group_size, device="cpu"):
    tensors = {name: tensor.to(device) for name, tensor in tensors.items() if name != "weight_shape"}
    if format == "awq":
        return from_awq(**tensors, group_size=group_size)
    if format == "compressed-tensors":
        return from_compressed_tensors(**{"weight_zero_point": None} | tensors, group_size=group_size)
    return from_gptq(**tensors, group_size=group_size, checkpoint_format=format)


def seeded_layer(*sizes):
    return random_layer(torch.Generator().manual_seed(0), *sizes)


@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if not recipe.reordered])
def test_gives_what_the_library_reads(device, name):
    recipe, tensors = RECIPES[name], library_tensors(name)
    weight = convert(tensors, recipe.format, recipe.group_size, device)
    assert_same_bits(weight.dequantize(), recipe.layer().weight()[None])
    assert (weight.device, weight.zeros is None) == (device, recipe.symmetric)
    assert weight.group_size == (128 if recipe.group_size == -1 else recipe.group_size)


@pytest.mark.parametrize("name", RECIPES)
def test_the_tests_own_writers_give_the_librarys_bytes(name):
    ours, theirs = packed(RECIPES[name].layer(), RECIPES[name].format), library_tensors(name)
    assert ours.keys() == theirs.keys()
    assert_same_bits(ours.values(), [theirs[part] for part in ours])


def test_gptq_conventions_differ_by_one_step():
    layer, tensors = RECIPES["auto_gptq"].layer(), library_tensors("auto_gptq")
    misread = convert(tensors, "gptq_v2", 32).to(torch.float32).dequantize()[0]
    assert torch.equal(misread.double() - layer.values(), layer.scales.double()[:, layer.group_of])
    assert (RECIPES["gptqmodel_v1"].layer().zeros == 0).any(), "the fixture must hold the zero point that borrows"


def test_reordered_groups_are_refused_by_name():
    with pytest.raises(RuntimeError, match=r"^from_gptq: g_idx has reordered groups \(desc_act"):
        convert(library_tensors("gptqmodel_reordered"), "gptq", 32)
    order = {"weight_g_idx": RECIPES["gptqmodel_reordered"].layer().group_of}
    with pytest.raises(RuntimeError, match=r"^from_compressed_tensors: weight_g_idx has reordered groups"):
        convert(library_tensors("compressed_zero_points") | order, "compressed-tensors", 32)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("k", "group_size", "ours"), [(512, 256, 128), (192, 128, 64), (96, -1, 32), (192, 96, 32), (32, 32, 32)]
)
def test_other_group_sizes_repeat_their_scales(device, format, k, group_size, ours):
    layer = seeded_layer(24, k, group_size)
    weight = convert(packed(layer, format), format, group_size, device)
    assert weight.group_size == ours
    assert_same_bits(weight.dequantize()[0], layer.weight())


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("rows", [1, 13])
def test_rows_that_do_not_fill_a_word(format, rows):
    layer = seeded_layer(rows, 64, 32)
    assert_same_bits(convert(packed(layer, format), format, 32).dequantize()[0], layer.weight())


@pytest.mark.parametrize("format", FORMATS)
def test_inputs_may_have_any_strides_and_stay_as_they_were(format):
    layer = seeded_layer(16, 64, 32)
    tensors = {name: tensor.t().contiguous().t() for name, tensor in packed(layer, format).items()}
    weight = convert(tensors, format, 32)
    assert_same_bits(weight.dequantize()[0], layer.weight())
    assert all(part.is_contiguous() for part in (weight.codes, weight.scales, weight.zeros)), "the ops would copy it"
    weight.scales.zero_()
    assert all(torch.equal(tensors[name], tensor) for name, tensor in packed(layer, format).items())


def test_unpacked_zero_points_of_older_compressed_tensors():
    layer = RECIPES["compressed_zero_points"].layer()
    tensors = library_tensors("compressed_zero_points") | {"weight_zero_point": (layer.zeros - 8).to(torch.int8)}
    assert_same_bits(convert(tensors, "compressed-tensors", 32).dequantize()[0], layer.weight())


@pytest.mark.parametrize(
    ("name", "part", "spoil", "message"),
    [
        ("awq", "qweight", torch.Tensor.short, "from_awq: qweight has dtype int16, but needs int32"),
        ("awq", "qweight", lambda t: t[:120], "from_awq: qweight has K = 120, but needs a multiple of 32"),
        ("awq", "qweight", lambda t: t[:0], "from_awq: qweight has shape [0, 4], but needs some values"),
        ("awq", "scales", torch.Tensor.t, "from_awq: scales has shape [32, 4], but needs shape [4, 32]"),
        ("awq", "qzeros", lambda t: t[:2], "from_awq: qzeros has shape [2, 4], but needs shape [4, 4]"),
        ("auto_gptq", "scales", torch.Tensor.int, "from_gptq: scales has dtype int32, but needs float16"),
        ("auto_gptq", "g_idx", lambda t: t + 1, "from_gptq: g_idx has value 4, but needs 0 to 3"),
        ("auto_gptq", "g_idx", lambda t: t[:64], "from_gptq: g_idx has shape [64], but needs shape [128]"),
        ("compressed", "weight_scale", lambda t: t.repeat(1, 2), "weight_scale has shape [32, 2], but needs shape"),
        ("compressed_channels", "weight_zero_point", torch.Tensor.half, "weight_zero_point has dtype float16"),
        (
            "compressed_channels",
            "weight_zero_point",
            lambda t: torch.full((32, 1), 8, dtype=torch.int8),
            "weight_zero_point has value 8, but needs -8 to 7",
        ),
    ],
)
def test_bad_tensors(name, part, spoil, message):
    tensors = library_tensors(name)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        convert(tensors | {part: spoil(tensors[part])}, RECIPES[name].format, RECIPES[name].group_size)


def test_bad_settings():
    with pytest.raises(RuntimeError, match="group_size has value 16, but needs a multiple of 32, or -1"):
        convert(library_tensors("awq"), "awq", 16)
    with pytest.raises(RuntimeError, match='checkpoint_format has value "marlin", but needs "gptq" or "gptq_v2"'):
        convert(library_tensors("auto_gptq"), "marlin", 32)
