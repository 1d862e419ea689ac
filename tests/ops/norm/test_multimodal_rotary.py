"""multimodal_rotary_embedding against complex numbers in float64, and against transformers' own code."""

import pytest
import torch

import ex_kernels
from support import FLOATS, Maker, assert_rows_close, assert_same_bits


def table_of(angles, dtype=torch.float32):
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype)


def axis_of_each_pair(sections, interleaved):
    if not interleaved:
        return [axis for axis, pairs in enumerate(sections) for _ in range(pairs)]
    return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(sum(sections))]


def check(make, head_size, sections, interleaved, is_neox=True, table_dtype=torch.float32):
    pairs = torch.arange(sum(sections), device=make.device)
    angles, positions = make.normal(40, len(pairs), scale=3.0, dtype=torch.float32), make.integers(0, 40, 3, 9)
    table, heads = table_of(angles, table_dtype), make.normal(9, 5, head_size)
    answer = heads.to(torch.float64, copy=True)
    real, imaginary = (pairs, pairs + len(pairs)) if is_neox else (2 * pairs, 2 * pairs + 1)
    turn = torch.complex(*table.double().chunk(2, 1))[positions[axis_of_each_pair(sections, interleaved)].T, pairs]
    turned = torch.complex(answer[..., real], answer[..., imaginary]) * turn[:, None]
    answer[..., real], answer[..., imaginary] = turned.real, turned.imag
    ex_kernels.multimodal_rotary_embedding(
        positions, heads[:, :3], heads[:, 3:], head_size, table, is_neox, *sections, interleaved=interleaved
    )
    assert_rows_close(heads, answer, floor=1.0 if make.dtype == torch.float32 else 0.1)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(
    ("head_size", "sections"),
    [
        (128, (16, 24, 24)),
        (128, (24, 20, 20)),
        (256, (11, 11, 10)),
        (13, (1, 3, 2)),
        (32, (0, 0, 16)),
        (32, (13, 3, 0)),
    ],
)
def test_sections(make, head_size, sections, is_neox, interleaved):
    check(make, head_size, sections, interleaved, is_neox)


@pytest.mark.sanitize
@pytest.mark.parametrize("table_dtype", FLOATS, ids=str)
def test_table_in_any_float(device, dtype, table_dtype):
    for sections in ((3, 3, 2), (1, 1, 1)):
        check(Maker(device, dtype), 16, sections, True, table_dtype=table_dtype)


@pytest.mark.parametrize("interleaved", [False, True])
def test_text_turns_as_without_sections(make, interleaved):
    positions, table, heads = make.integers(0, 40, 7), table_of(make.normal(40, 32).float()), make.normal(7, 3, 64)
    expected = heads.clone()
    ex_kernels.rotary_embedding(positions, expected, None, 64, table, True)
    ex_kernels.multimodal_rotary_embedding(
        positions.expand(3, -1), heads, None, 64, table, True, 11, 11, 10, interleaved=interleaved
    )
    assert_same_bits(heads, expected)


@pytest.mark.emulated
def test_a_bad_position_on_any_axis_leaves_its_token_alone(cuda):
    make = Maker(cuda)
    heads, positions = make.normal(4, 64), make.ints([[-1, 1, 1, 1], [2, 40, 2, 2], [3, 3, 2**32, 3]], torch.int64)
    before, table = heads.clone(), table_of(make.normal(40, 32).float())
    ex_kernels.multimodal_rotary_embedding(positions, heads, None, 64, table, True, 8, 12, 12)
    assert (heads == before).all(dim=1).tolist() == [True, True, True, False]


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_on_slices_of_one_projection(make):
    def turn(query, key):
        ex_kernels.multimodal_rotary_embedding(positions, query, key, 16, table, True, 3, 3, 2, interleaved=True)

    positions, table, heads = make.integers(0, 40, 3, 5), table_of(make.normal(40, 8).float()), make.normal(5, 64)
    expected = heads.clone()
    turn(*expected.split([48, 16], 1))
    torch.compile(turn, fullgraph=True)(*heads.split([48, 16], 1))
    assert_same_bits(heads, expected)


@pytest.mark.parametrize(
    ("family", "prefix", "head_size", "sections", "interleaved", "is_neox"),
    [
        ("qwen2_vl", "Qwen2VL", 128, [16, 24, 24], False, True),
        ("glm4v_moe", "Glm4vMoeText", 128, [8, 12, 12], False, True),
        ("glm4v", "Glm4vText", 128, [8, 12, 12], False, False),
        ("qwen3_vl", "Qwen3VLText", 128, [24, 20, 20], True, True),
        ("qwen3_5", "Qwen3_5Text", 256, [11, 11, 10], True, True),
    ],
)
def test_against_transformers(make, family, prefix, head_size, sections, interleaved, is_neox):
    model = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    share = 2 * sum(sections) / head_size
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, "partial_rotary_factor": share}
    config = getattr(model, f"{prefix.removesuffix('Text')}TextConfig")(
        hidden_size=4 * head_size, num_attention_heads=4, head_dim=head_size, rope_parameters=rope
    )
    rotary = getattr(model, f"{prefix}RotaryEmbedding")(config).to(make.device)
    positions = make.integers(0, 50, 3, 2, 11, dtype=torch.int64)
    query, key = make.normal(2, 4, 11, head_size), make.normal(2, 2, 11, head_size)
    answers = model.apply_rotary_pos_emb(query.double(), key.double(), *rotary(query.double(), positions))
    table = table_of(torch.arange(50, device=make.device)[:, None] * rotary.inv_freq)
    ex_kernels.multimodal_rotary_embedding(
        positions, query.transpose(1, 2), key.transpose(1, 2), head_size, table, is_neox, *sections,
        interleaved=interleaved,
    )  # fmt: skip
    for result, answer in zip((query, key), answers, strict=True):
        assert_rows_close(result, answer, floor=0.1)
