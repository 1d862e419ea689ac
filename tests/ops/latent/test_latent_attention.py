"""latent_attention against float64. Up to 16 heads, up to 32, and more each take a kernel of their own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ex_kernels
from support import Maker, assert_rows_close, assert_same_bits
from support.graphs import capture
from support.latent import latent_answer, latent_arguments, places_of
from support.memory import FloatTemporaries

each_kernel = pytest.mark.parametrize("heads", [5, 20, 70])


def check(arguments):
    ex_kernels.latent_attention(**arguments)
    assert_rows_close(arguments["out"], latent_answer(arguments))


@pytest.mark.sanitize
@each_kernel
def test_each_kernel(device, matrix_dtype, heads):
    check(latent_arguments(Maker(device, matrix_dtype), [200, 0, 1, 33], heads, page=64))


@pytest.mark.sanitize
@pytest.mark.parametrize("page", [64, 16])
def test_parts_of_more_tiles_than_stages(make, page):
    """With so many groups of heads there are few parts, so the rings wrap within a sequence and between two."""
    check(latent_arguments(make, [330, 70], heads=4096, rank=64, page=page))


@pytest.mark.parametrize("heads", [1, 15, 16, 17, 32, 33, 64, 65, 128])
def test_head_counts(make, heads):
    check(latent_arguments(make, [130, 64, 7], heads))


@each_kernel
@pytest.mark.parametrize(("rank", "rotary"), [(32, 16), (96, 48), (256, 64), (480, 64), (512, 0), (512, 16), (512, 48)])
def test_widths(make, heads, rank, rotary):
    check(latent_arguments(make, [150, 31], heads, rank, rotary, page=64))


@each_kernel
@pytest.mark.parametrize("page", [1, 7, 32, 128, 300])
def test_block_sizes(make, heads, page):
    check(latent_arguments(make, [257, 128, 63], heads, page=page))


@each_kernel
@pytest.mark.parametrize(
    "lengths",
    [[5000], [3] * 20 + [2500] + [0, 40] * 8, [0, 1, 65, 100] * 40, [0] * 3],
    ids=["one", "uneven", "many", "none"],
)
def test_ways_to_share_the_keys(make, heads, lengths):
    check(latent_arguments(make, lengths, heads, rank=64, page=64))


@given(
    lengths=st.lists(st.integers(0, 300), min_size=1, max_size=6),
    heads=st.integers(1, 80),
    rank=st.integers(1, 16),
    rotary=st.integers(0, 4),
    page=st.sampled_from([3, 16, 64]),
)
def test_any_shape(device, lengths, heads, rank, rotary, page):
    check(latent_arguments(Maker(device), lengths, heads, 32 * rank, 16 * rotary, page))


@each_kernel
def test_a_loose_bound_changes_no_bit(make, heads):
    tight, loose = (latent_arguments(Maker(make.device), [300, 17], heads, bound=bound) for bound in (300, 2**20))
    check(tight)
    ex_kernels.latent_attention(**loose)
    assert_same_bits(loose["out"], tight["out"])


@each_kernel
def test_a_bound_too_loose_to_count_in_tiles(cuda, heads):
    arguments = latent_arguments(Maker(cuda), [600, 0, 257] * 22, heads, rank=64, page=1024)
    check(arguments | {"block_tables": arguments["block_tables"].expand(-1, 2**21), "max_seq_len": 2**40})


@each_kernel
@pytest.mark.parametrize("order", ["rising", "falling"])
def test_scores_that_keep_moving(device, matrix_dtype, heads, order):
    """Each tile outweighs all before it, or all after it."""
    arguments = latent_arguments(Maker(device, matrix_dtype), [700], heads)
    ramp = torch.linspace(-30, 30, 700, device=device) * (1 if order == "rising" else -1)
    arguments["query"][..., -1] = 32
    arguments["cache"][(*places_of(arguments, 0), -1)] = ramp.to(matrix_dtype)
    ex_kernels.latent_attention(**arguments)
    assert_rows_close(arguments["out"], latent_answer(arguments), floor=4 if matrix_dtype == torch.float32 else 1)


@each_kernel
@pytest.mark.parametrize("scale", [0.0, -0.05, 1e6, -1e20])
def test_any_scale(make, heads, scale):
    check(latent_arguments(make, [100, 9], heads) | {"scale": scale})


@each_kernel
def test_values_near_the_largest_float16(make, heads):
    arguments = latent_arguments(make, [600], heads)
    arguments["cache"][..., :8] = 60000
    arguments["query"][..., :8] = 0
    check(arguments)


@each_kernel
def test_nan_stays_in_its_sequence(make, heads):
    arguments = latent_arguments(make, [40, 70, 20] * 50, heads, rank=32, rotary=16)
    answer = latent_answer(arguments)
    arguments["cache"][places_of(arguments, 4)] = torch.nan
    ex_kernels.latent_attention(**arguments)
    others = torch.arange(150) != 4
    assert arguments["out"][4].isnan().all()
    assert_rows_close(arguments["out"][others], answer[others])


def test_an_empty_cache(make):
    arguments = latent_arguments(make, [0, 0], bound=40)
    check(arguments | {"cache": arguments["cache"][:0]})


@each_kernel
def test_head_major_operands_and_one_layer_of_a_cache(make, heads):
    arguments = latent_arguments(make, [150, 64], heads, page=64)
    arguments |= {name: arguments[name].transpose(0, 1).contiguous().transpose(0, 1) for name in ("query", "out")}
    check(arguments | {"cache": torch.stack([arguments["cache"]] * 2, dim=1)[:, 1]})


@each_kernel
def test_a_graph_follows_growing_lengths(cuda, heads):
    arguments = latent_arguments(Maker(cuda), [3000] * 4, heads, page=64, bound=4096)
    graph, _ = capture(lambda: ex_kernels.latent_attention(**arguments))
    for lengths in ([1, 0, 2, 3], [3000, 5, 64, 65], [2999] * 4):
        arguments["seq_lens"].copy_(torch.tensor(lengths))
        graph.replay()
        assert_rows_close(arguments["out"], latent_answer(arguments))


@pytest.mark.parametrize(
    ("batch", "length", "heads", "page"),
    [(1, 32768, 20, 64), (32, 4096, 16, 16), (16, 4096, 128, 64), (9, 3000, 128, 16)],
)
def test_full_size_repeats_its_bits(cuda, batch, length, heads, page):
    arguments = latent_arguments(Maker(cuda), [length - 5 * b for b in range(batch)], heads, page=page)
    check(arguments)
    for _ in range(10):
        again = torch.full_like(arguments["out"], torch.nan)
        ex_kernels.latent_attention(**arguments | {"out": again})
        assert_same_bits(again, arguments["out"])


@pytest.mark.huge
@each_kernel
def test_a_cache_past_four_gigabytes(cuda, heads):
    if torch.cuda.mem_get_info(cuda)[0] < 6e9:
        pytest.skip("needs 6 GB")
    arguments = latent_arguments(Maker(cuda), [200], heads, page=64)
    cache = arguments["cache"].new_empty(66000, 64, 576)
    cache[-len(arguments["cache"]) :] = arguments["cache"]
    check(arguments | {"cache": cache, "block_tables": arguments["block_tables"] + 66000 - len(arguments["cache"])})


def test_the_torch_tier_widens_only_a_tile():
    arguments = latent_arguments(Maker("cpu"), [5000], rank=32, rotary=16)
    with FloatTemporaries() as temporaries:
        torch.ops.ex_torch_tier.latent_attention(**arguments)
    assert temporaries.largest <= 1024 * 48
