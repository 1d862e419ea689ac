"""rotary_and_cache: the heads against complex numbers in float64, and the caches against reshape_and_cache."""

import pytest
import torch

import ex_kernels
from support import FLOATS, Guarded, Maker, assert_rows_close, assert_same_bits

ROWS, BLOCK_SIZE = 40, 6


def layer(make, tokens, size, width, heads=(5, 2), value_size=None, cache_dtype=None, operand_dtype=torch.float32):
    """The arguments of a call with everything. Some tokens have no slot."""
    blocks, value_size = tokens // BLOCK_SIZE + 2, value_size or size
    angles = make.normal(ROWS, width // 2, scale=3.0, dtype=torch.float32)
    slots = make.permutation(blocks * BLOCK_SIZE)[:tokens]
    slots[1::7] = -1
    return {
        "query": make.normal(tokens, heads[0], size, scale=2.0),
        "key": make.normal(tokens, heads[1], size, scale=0.5),
        "value": make.normal(tokens, heads[1], value_size),
        "positions": make.integers(0, ROWS, tokens),
        "cos_sin_cache": torch.cat([angles.cos(), angles.sin()], dim=1).to(operand_dtype),
        "is_neox": True,
        "query_weight": make.normal(size, dtype=operand_dtype),
        "key_weight": make.normal(size, dtype=operand_dtype),
        "eps": 0.01,
        "weight_offset": 1.0,
        "key_cache": make.normal(blocks, heads[1], BLOCK_SIZE, size).to(cache_dtype or make.dtype),
        "value_cache": make.normal(blocks, heads[1], BLOCK_SIZE, value_size).to(cache_dtype or make.dtype),
        "slot_mapping": slots,
        "k_scale": 1.0,
        "v_scale": 1.0,
    }


def answer_for(name, call):
    heads, weight, table = call[name].double(), call[f"{name}_weight"], call["cos_sin_cache"]
    if weight is not None:
        heads = heads * (heads.square().mean(-1, keepdim=True) + call["eps"]).rsqrt()
        heads = heads * (weight.double() + call["weight_offset"])
    if table is not None:
        half = table.shape[1] // 2
        pairs = torch.arange(half, device=table.device)
        real, imaginary = (pairs, pairs + half) if call["is_neox"] else (2 * pairs, 2 * pairs + 1)
        turn = torch.complex(table[:, :half].double(), table[:, half:].double())[call["positions"].long(), None]
        turned = torch.complex(heads[..., real], heads[..., imaginary]) * turn
        heads[..., real], heads[..., imaginary] = turned.real, turned.imag
    return heads


def check(call):
    answers, value = {name: answer_for(name, call) for name in ("query", "key")}, call["value"].clone()
    caches = [call[name].clone() for name in ("key_cache", "value_cache") if call[name] is not None]
    ex_kernels.rotary_and_cache(**call)
    for name, answer in answers.items():
        assert_rows_close(call[name], answer, floor=1.0 if value.dtype == torch.float32 else 0.1)
    assert_same_bits(call["value"], value)
    if caches:
        scales = call["k_scale"], call["v_scale"]
        ex_kernels.reshape_and_cache(call["key"], value, *caches, call["slot_mapping"], *scales)
        assert_same_bits([call["key_cache"], call["value_cache"]], caches)


@pytest.mark.parametrize("is_neox", [True, False])
def test_sizes(device, dtype, is_neox):
    make = Maker(device, dtype)
    whole_pieces = [(64, 64), (128, 128), (256, 64), (512, 512), (512, 128), (96, 96), (72, 32), (8, 0), (16, 16)]
    for size, width in [*whole_pieces, (96, 24), (512, 24), (72, 72), (7, 6), (20, 16)]:
        print(size, width)
        check(layer(make, 9, size, width) | {"is_neox": is_neox})


@pytest.mark.sanitize
@pytest.mark.parametrize("operand_dtype", FLOATS, ids=str)
def test_tables_and_weights_in_any_float(device, dtype, operand_dtype):
    for width in (16, 6):
        check(layer(Maker(device, dtype), 3, 40, width, operand_dtype=operand_dtype))


@pytest.mark.parametrize(
    "missing",
    [
        ["query_weight"],
        ["key_weight"],
        ["query_weight", "key_weight"],
        ["cos_sin_cache"],
        ["query_weight", "key_weight", "cos_sin_cache"],
        ["key_cache", "value_cache", "slot_mapping"],
    ],
    ids="-".join,
)
def test_each_part_may_be_missing(make, missing):
    for size, width in ((128, 64), (22, 6)):
        check(layer(make, 9, size, width) | dict.fromkeys(missing))


@pytest.mark.sanitize
@pytest.mark.parametrize("scales", [(1.0, 1.0), (0.007, 0.021)], ids=str)
def test_an_8_bit_cache_with_narrower_values(device, dtype, scales):
    for size, width, value_size in ((192, 64, 128), (96, 24, 33)):
        call = layer(Maker(device, dtype), 4, size, width, value_size=value_size, cache_dtype=torch.float8_e4m3fn)
        check(call | {"k_scale": scales[0], "v_scale": scales[1]})


def test_a_query_between_its_gates_and_slices_of_one_projection(make):
    projected = Guarded(make.normal(9, 5 * 512 + 4 * 256), "padded")
    gated, key, value = projected.view.split([5 * 512, 512, 512], dim=1)
    query, gate = gated.unflatten(1, (5, 512)).chunk(2, dim=-1)
    gates = gate.clone()
    heads = {"query": query, "key": key.unflatten(1, (2, 256)), "value": value.unflatten(1, (2, 256))}
    check(layer(make, 9, 256, 64) | heads)
    assert_same_bits(gate, gates)
    projected.assert_intact()


@pytest.mark.parametrize("heads", [(0, 2), (3, 0), (0, 0), (70, 9)], ids=str)
def test_head_counts(make, heads):
    for width in (128, 24):
        check(layer(make, 3, 128, width, heads))


def test_without_norms_it_has_the_bits_of_rotary_embedding(make):
    for width in (64, 24):
        call = layer(make, 9, 96, width) | {"query_weight": None, "key_weight": None}
        query, key = call["query"].clone(), call["key"].clone()
        ex_kernels.rotary_embedding(call["positions"], query, key, 96, call["cos_sin_cache"], True)
        ex_kernels.rotary_and_cache(**call)
        assert_same_bits([call["query"], call["key"]], [query, key])


@pytest.mark.sanitize
@pytest.mark.parametrize(("heads", "cache_dtype"), [((32, 4), None), ((27, 7), torch.float8_e4m3fn)], ids=str)
@pytest.mark.emulated
def test_a_long_prompt_has_the_bits_of_a_short_one(cuda, heads, cache_dtype):
    """In a large grid a lane takes several heads in turn."""
    call = layer(Maker(cuda), 1500, 128, 128, heads, cache_dtype=cache_dtype)
    short = call | {name: call[name][-3:].clone() for name in ("query", "key", "value", "positions", "slot_mapping")}
    check(call)
    check(short)
    assert_same_bits([call["query"][-3:], call["key"][-3:]], [short["query"], short["key"]])


@pytest.mark.emulated
def test_unchecked_bad_positions_turn_nothing_and_bad_slots_write_nothing(cuda):
    make = Maker(cuda)
    for width in (64, 24):
        call = layer(make, 3, 64, width)
        plain = call | {"query": call["query"].clone(), "key": call["key"].clone(), "cos_sin_cache": None}
        ex_kernels.rotary_and_cache(**plain | dict.fromkeys(["key_cache", "value_cache", "slot_mapping"]))
        call["positions"] = make.ints([-1, ROWS, 2**32], torch.int64)
        call["slot_mapping"] = make.ints([-(2**32), 2 * BLOCK_SIZE, 2**32], torch.int64)
        expected = [plain["query"], plain["key"], call["key_cache"].clone(), call["value_cache"].clone()]
        ex_kernels.rotary_and_cache(**call)
        assert_same_bits([call[name] for name in ("query", "key", "key_cache", "value_cache")], expected)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.skipif(not hasattr(torch.library, "register_torch_dispatch"), reason="needs torch 2.5")
def test_compiled_writes_to_views_of_one_tensor(device):
    def run(function, tokens):
        make = Maker(device)
        qkv, caches = make.normal(tokens, 9, 64), make.normal(2, tokens // BLOCK_SIZE + 2, 2, BLOCK_SIZE, 64)
        views = dict(zip(("query", "key", "value"), qkv.split([5, 2, 2], dim=1), strict=True))
        function(layer(make, tokens, 64, 32) | views | {"key_cache": caches[0], "value_cache": caches[1]})
        return qkv, caches

    def eager(call):
        ex_kernels.rotary_and_cache(**call)

    compiled = torch.compile(eager, fullgraph=True, dynamic=True)
    for tokens in (7, 11):
        assert_same_bits(run(compiled, tokens), run(eager, tokens))
