"""rotary_embedding against complex numbers in float64, and the cache writes against a loop."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ex_kernels
from support import FLOATS, LAYOUTS, Guarded, Maker, assert_rows_close, assert_same_bits


def angle_table(make, width, dtype=None):
    angles = make.normal(40, width // 2, scale=3.0, dtype=torch.float32)
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype or make.dtype)


def check_rotary(positions, query, key, head_size, table, is_neox):
    tensors = [t for t in (query, key) if t is not None]
    before = [t.reshape(positions.numel(), -1, head_size).clone() for t in tensors]
    ex_kernels.rotary_embedding(positions, query, key, head_size, table, is_neox)
    half = table.shape[1] // 2
    pairs = torch.arange(half, device=table.device)
    real, imaginary = (pairs, pairs + half) if is_neox else (2 * pairs, 2 * pairs + 1)
    turn = torch.complex(table[:, :half].double(), table[:, half:].double())[positions.flatten(), None]
    for tensor, old in zip(tensors, before, strict=True):
        answer, new = old.double(), tensor.reshape(old.shape)
        turned = torch.complex(answer[..., real], answer[..., imaginary]) * turn
        answer[..., real], answer[..., imaginary] = turned.real, turned.imag
        assert_rows_close(new, answer, floor=1.0 if new.dtype == torch.float32 else 0.1)
        assert_same_bits(new[..., 2 * half :], old[..., 2 * half :])


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(("head_size", "width"), [(128, 128), (256, 64), (80, 20), (72, 72), (7, 6), (20, 16)])
def test_rotary_sizes(device, dtype, is_neox, head_size, width):
    make = Maker(device, dtype)
    query, key = make.normal(37, 19 * head_size), make.normal(37, 2, head_size)
    check_rotary(make.integers(0, 40, 37), query, key, head_size, angle_table(make, width), is_neox)


@pytest.mark.sanitize
@pytest.mark.parametrize("table_dtype", FLOATS, ids=str)
def test_rotary_table_in_any_float(device, dtype, table_dtype):
    make = Maker(device, dtype)
    for width in (16, 6):
        table = angle_table(make, width, table_dtype)
        check_rotary(make.integers(0, 40, 5), make.normal(5, 48), make.normal(5, 16), 16, table, True)


def test_a_quarter_turn(make):
    for is_neox, expected in ((True, [-3, 2, 1, 4, 5]), (False, [-2, 1, 3, 4, 5])):
        query = make.floats([[1, 2, 3, 4, 5]])
        ex_kernels.rotary_embedding(make.ints([0]), query, None, 5, make.floats([[0, 1, 1, 0]]), is_neox)
        assert query.tolist() == [expected]


def test_rotary_on_slices_of_one_projection(make):
    qkv = make.normal(5, 768)
    value = qkv[:, 640:].clone()
    check_rotary(make.integers(0, 40, 5), qkv[:, :512], qkv[:, 512:640], 128, angle_table(make, 128), True)
    assert_same_bits(qkv[:, 640:], value)


def test_rotary_on_head_major_batches_with_shared_positions(make):
    query, key = (make.normal(3, heads, 11, 64).transpose(1, 2) for heads in (4, 2))
    check_rotary(make.integers(0, 40, 11).expand(3, -1), query, key, 64, angle_table(make, 64), True)


@pytest.mark.emulated
def test_a_bad_position_leaves_its_token_alone(cuda):
    make = Maker(cuda)
    query, positions = make.normal(4, 128), make.ints([-1, 40, 2**32, 3], torch.int64)
    before = query.clone()
    ex_kernels.rotary_embedding(positions, query, None, 64, angle_table(make, 64), True)
    assert (query == before).all(dim=1).tolist() == [True, True, True, False]


@given(data=st.data())
def test_any_rotary(device, data):
    make = Maker(device, data.draw(st.sampled_from(FLOATS)))
    head_size = data.draw(st.sampled_from([32, 64, 96, 128]) | st.integers(2, 70))
    width = 2 * data.draw(st.just(head_size // 2) | st.integers(1, head_size // 2))
    tokens = data.draw(st.tuples(st.integers(1, 140)) | st.tuples(st.integers(1, 3), st.integers(1, 9)))
    layouts = st.just("dense") | st.sampled_from(LAYOUTS)
    shapes = st.integers(1, 40).flatmap(lambda heads: st.sampled_from([(heads, head_size), (heads * head_size,)]))
    query, key = (Guarded(make.normal(*tokens, *data.draw(shapes)), data.draw(layouts)) for _ in range(2))
    table = Guarded(angle_table(make, width), data.draw(layouts)).view
    check_rotary(make.integers(0, 40, *tokens), query.view, key.view, head_size, table, data.draw(st.booleans()))
    query.assert_intact()
    key.assert_intact()


def check_cache(key, value, key_cache, value_cache, slots):
    expected = torch.stack([key_cache, value_cache]).cpu()
    rows, block_size = torch.stack([key, value]).cpu(), key_cache.shape[2]
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            expected[:, slot // block_size, :, slot % block_size] = rows[:, token]
    ex_kernels.reshape_and_cache(key, value, key_cache, value_cache, slots)
    assert_same_bits(torch.stack([key_cache, value_cache]), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("head_size", [128, 3])
@pytest.mark.parametrize("slots", [[17, -1, 0, 47, -5], [-1] * 5], ids=["some-skipped", "all-skipped"])
def test_cache_from_one_projection_into_token_major_halves(device, dtype, head_size, slots):
    make = Maker(device, dtype)
    qkv, kv = make.normal(5, 8, head_size), make.normal(2, 3, 16, 2, head_size).transpose(2, 3)
    check_cache(qkv[:, 4:6], qkv[:, 6:], kv[0], kv[1], make.ints(slots))


@given(data=st.data())
def test_any_cache_write(device, data):
    make = Maker(device, data.draw(st.sampled_from(FLOATS)))
    blocks, heads, block_size = (data.draw(st.integers(1, most)) for most in (9, 20, 33))
    head_size = data.draw(st.sampled_from([8, 64, 128, 256]) | st.integers(1, 70))
    slots = make.permutation(blocks * block_size + 3)[: data.draw(st.integers(0, 200))] - 3
    shapes = [(len(slots), heads, head_size)] * 2 + [(blocks, heads, block_size, head_size)] * 2
    guards = [Guarded(make.normal(*shape), data.draw(st.just("dense") | st.sampled_from(LAYOUTS))) for shape in shapes]
    check_cache(*(guard.view for guard in guards), slots)
    for guard in guards:
        guard.assert_intact()


def test_more_tokens_than_a_grid_has_rows(cuda):
    make, tokens = Maker(cuda), 66000
    key, cache = make.normal(tokens, 9, 128), make.output(tokens // 16, 9, 16, 128)
    table, before = make.floats([[0] * 64 + [1] * 64]), key.clone()
    ex_kernels.rotary_embedding(make.full(0, tokens, dtype=torch.int32), key, None, 128, table, True)
    ex_kernels.write_cache(key, cache, torch.arange(tokens, device=cuda))
    assert torch.equal(cache.transpose(1, 2).flatten(0, 1), torch.cat([-before[..., 64:], before[..., :64]], dim=-1))


@pytest.mark.huge
def test_offsets_beyond_32_bits(cuda):
    make, block_size = Maker(cuda), 2**16
    cache = torch.empty(2**15 + 1, 1, block_size, 1, dtype=torch.float16, device=cuda)
    rows, slots = make.normal(2, 1, 1), make.ints([2**31 + 5, 7], torch.int64)
    ex_kernels.write_cache(rows, cache, slots)
    assert_same_bits(cache.view(-1)[slots], rows.view(-1))
    query = cache.as_strided((3, 128), (2**30, 1)).copy_(make.normal(3, 128))
    check_rotary(make.ints([1, 2, 3]), query, None, 64, angle_table(make, 64), True)
