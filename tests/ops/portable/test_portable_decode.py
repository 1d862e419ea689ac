"""The edges of the portable tier's decode kernel, small enough for the emulator."""

import pytest
import torch

import ex_kernels
from support import Maker, assert_rows_close, tier
from support.attention import Instance, Problem, solve_and_check
from support.latent import latent_answer, latent_arguments
from support.memory import WILD_INTEGER

pytestmark = [pytest.mark.emulated, pytest.mark.sanitize]
PROBLEMS = {
    "tile_edges": Problem((0, 1, 127, 128, 129), kv_heads=1, lse=True),
    "splits": Problem((700,), heads=6, kv_heads=1, head_size=128, lse=True, sinks=True),
    "several_tiles_a_split": Problem((400, *[1] * 8), heads=4, kv_heads=4, head_size=8),
    "long_among_short": Problem((2100, *[0] * 32), heads=1, kv_heads=1, head_size=8, bound=10**5, page=500),
    "widest": Problem((150,), heads=2, kv_heads=1, head_size=512),
    "narrow_values": Problem((140, 9), heads=3, kv_heads=1, head_size=200, value_size=24, page=7, token_major=True),
    "scoring": Problem((300, 0), softcap=1.5, alibi=True, sinks=True, lse=True, index=torch.int64),
    "masks": Problem((300, 200, 5), window_left=150, kv_starts=(3, 190, 9), alibi=True, lse=True),
    "fp8": Problem((260, 3), head_size=72, cache_scales=(0.02, 0.03), softcap=2.0, lse=True),
}


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def make(request, cuda):
    if tier(cuda) != "portable":
        pytest.skip("these sizes are the portable tier's")
    return Maker(cuda, request.param)


@pytest.mark.parametrize("name", PROBLEMS)
def test_paged(make, name):
    solve_and_check(make, PROBLEMS[name])


@pytest.mark.parametrize(("rank", "rotary"), [(512, 64), (96, 16), (32, 0)])
def test_latent(make, rank, rotary):
    arguments = latent_arguments(make, [0, 140, 5], heads=5, rank=rank, rotary=rotary)
    ex_kernels.latent_attention(**arguments)
    assert_rows_close(arguments["out"], latent_answer(arguments))


@pytest.mark.parametrize("name", ["seq_lens", "block_tables", "kv_starts"])
def test_bad_values_stay_in_bounds(make, name):
    instance = Instance(make, Problem((20, 40), heads=2, kv_heads=1, kv_starts=(0, 0), index=torch.int64))
    arguments = instance.arguments()
    for cache in ("key_cache", "value_cache"):
        arguments[cache].nan_to_num_()
    good = instance.run(arguments)[0].clone()
    for bad in (-1, WILD_INTEGER, 2**32 + 1):
        arguments[name][1] = bad
        out = instance.run(arguments)
        assert out.isfinite().all() and good.any() and torch.equal(out[0], good)
