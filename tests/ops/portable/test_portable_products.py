"""The edges of the portable tier's GEMV, of its tiles and of its way through BLAS, small enough for the emulator."""

import pytest
import torch

import ex_kernels
from ex_kernels.portable import blas
from support import Guarded, Maker, assert_rows_close, assert_same_bits, tier
from support.memory import WILD_INTEGER, FloatTemporaries
from support.moe_reference import expert_layer, route
from support.quant import SCHEMES, Scheme, assert_at_each, each_scheme, random_experts, random_weight

pytestmark = [pytest.mark.emulated, pytest.mark.sanitize]
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
GPT_OSS = {"alpha": 1.702, "limit": 1.0, "up_offset": 1.0}


@pytest.fixture
def make(cuda):
    if tier(cuda) != "portable":
        pytest.skip("these sizes are the portable tier's")
    return Maker(cuda)


def any_weight(make, scheme, experts, rows, k):
    """The weight, and its values."""
    if scheme is None:
        values = make.normal(experts, rows, k, scale=k**-0.5)
        return values, values
    weight = random_weight(make, scheme, experts, rows, k)
    return weight, weight.dequantize()


def assert_linear(make, scheme, rows, n, k):
    (weight, values), x, bias = any_weight(make, scheme, 1, n, k), make.normal(rows, k), make.normal(n)
    out = ex_kernels.linear(x, weight[0] if scheme is None else weight.as_matrix(), bias)
    assert_rows_close(out, x.double() @ values[0].double().T + bias.double())


@each_scheme([None, *SCHEMES])
@each_dtype
def test_every_tile_height_across_several_stages(make, dtype, scheme):
    make.dtype = dtype
    assert_at_each((1, 2, 7), lambda rows: assert_linear(make, scheme, rows, 21, 4096 + 160))


@each_scheme([None, *SCHEMES])
@each_dtype
def test_blas_takes_pieces_of_both_operands(make, dtype, scheme, monkeypatch):
    monkeypatch.setattr(blas, "PIECE_ROWS", 40)
    monkeypatch.setattr(blas, "PIECE_COLUMNS", 16)
    make.dtype = dtype
    assert_linear(make, scheme, blas.FEW_ROWS + 1, 37, 160)


def test_blas_never_holds_a_whole_weight_in_fp32(make):
    n, k = 3 * blas.PIECE_COLUMNS, 128
    x, weight, out = make.normal(100, k), make.normal(1, n, k), make.output(100, n)
    with FloatTemporaries() as temporaries:
        blas.multiply(None, out, x, blas.Weight(x.dtype, None, weight), 0, None)
    assert temporaries.largest <= n * k // 3
    assert_rows_close(out, x.double() @ weight[0].double().T)


def assert_groups(make, scheme, counts, rows):
    (weight, values), x = any_weight(make, scheme, len(counts), 19, 64), make.normal(rows, 64)
    targets = make.permutation(rows)
    targets[0] = -1
    if scheme is None:
        out = ex_kernels.group_gemm(x, weight, make.ints(counts), 19, targets)
    else:
        out = ex_kernels.group_gemm_quantized(x, *weight.operands, make.ints(counts), targets)
    products = torch.cat(
        [part.double() @ w.double().T for part, w in zip(x[: sum(counts)].split(counts), values, strict=True)]
    )
    answer = torch.zeros_like(out, dtype=torch.float64)
    answer[targets[1 : sum(counts)].long()] = products[1:]
    assert_rows_close(out, answer)


@each_scheme([None, Scheme("int4", 32, True)])
@pytest.mark.parametrize(
    ("counts", "rows"), [([5, 0, 1, 4, 9], 22), ([1, 5, 9], 15), ([0, 150], 160)], ids=["spare", "most_tiles", "blas"]
)
def test_groups(make, scheme, counts, rows):
    assert_groups(make, scheme, counts, rows)


@pytest.mark.parametrize("rows", [9, 200], ids=["gemv", "blas"])
@pytest.mark.parametrize("bad", [-7, WILD_INTEGER, 2**32 + 1])
def test_bad_counts_and_targets_stay_in_bounds(make, rows, bad):
    x, weights = Guarded(make.full(1, rows, 8)), Guarded(make.full(1, 3, 8, 8))
    counts, targets = make.ints([2, bad, 3], torch.int64), torch.arange(rows, device=make.device)
    targets[1] = bad
    out = ex_kernels.group_gemm(x.view, weights.view, counts, 8, targets)
    assert out[:2, 0].tolist() == [8, 0]
    assert ((out == 0) | (out == 8)).all()


@pytest.mark.parametrize("tokens", [1, 3, 140], ids=["lone", "gemv", "blas"])
@pytest.mark.parametrize(
    "gating",
    [{}, {"activation": "gelu"}, {"activation": "gelu_tanh"}, {"activation": "relu2"}, GPT_OSS],
    ids=["silu", "gelu", "gelu_tanh", "relu2", "gpt_oss"],
)
def test_gatings_biases_and_skipped_slots(make, gating, tokens):
    experts, width, inner = 3, 36, 21
    rows = inner if gating.get("activation") == "relu2" else 2 * inner
    w13, w2 = make.normal(experts, rows, width, scale=0.2), make.normal(experts, width, inner, scale=0.2)
    biases = {"w13_bias": make.normal(experts, rows), "w2_bias": make.normal(experts, width)}
    ids = make.integers(0, experts, tokens, 3, dtype=torch.int64)
    weights = make.normal(tokens, 3, dtype=torch.float64).abs()
    ids[0, 1], ids[-1, 0], weights[0, 1] = -1, 2**32, torch.nan
    routed = make.normal(tokens, width), weights, ids
    answers = expert_layer(*routed, w13, w2, **biases, **gating)
    if gating is GPT_OSS:
        w13, biases["w13_bias"] = (torch.stack(t.chunk(2, 1), 2).flatten(1, 2) for t in (w13, biases["w13_bias"]))
    out = ex_kernels.fused_experts(*routed, w13, w2, **biases, **gating, interleaved=gating is GPT_OSS)
    assert_rows_close(out, *answers)


@pytest.mark.parametrize("first", range(len(SCHEMES)), ids=[str(scheme) for scheme in SCHEMES])
@pytest.mark.parametrize("tokens", [1, 5, 100], ids=["lone", "gemv", "blas"])
def test_packed_experts(make, first, tokens):
    make.dtype = (torch.float16, torch.bfloat16)[first % 2]
    w13, w2 = random_experts(make, (SCHEMES[first], SCHEMES[first - 1]), 3, 96, 32)
    hidden, logits = make.normal(tokens, 96), make.normal(tokens, 3)
    out = ex_kernels.moe_forward(hidden, logits, w13, w2, topk=2)
    assert_rows_close(out, *expert_layer(hidden, *route(logits, 2), w13.dequantize(), w2.dequantize()))


@pytest.mark.parametrize(
    ("tokens", "experts", "topk"),
    [(1, 5, 1), (1, 256, 40), (1, 257, 3), (8, 5, 2), (9, 5, 2), (2, 256, 40), (2, 257, 3), (70, 6, 4)],
    ids=str,
)
def test_routing_within_the_product_within_the_tiling_and_before_both(make, tokens, experts, topk):
    hidden, logits = make.normal(tokens, 16), make.normal(tokens, experts, dtype=torch.float32)
    w13, w2 = make.normal(experts, 16, 16, scale=0.25), make.normal(experts, 16, 8, scale=0.3)
    out = ex_kernels.fused_moe_forward(hidden, logits, w13, w2, topk, experts, False)
    assert_rows_close(out, *expert_layer(hidden, *route(logits, topk, False), w13, w2))


def test_a_row_has_the_same_bits_in_any_tile(make):
    """Atomics deal the slots to the tiles, so this is what makes a call repeat."""
    x, weight = make.normal(7, 2304), make.normal(16, 2304)
    alone = torch.cat([ex_kernels.linear(row[None], weight) for row in x])
    assert alone.any()
    assert_same_bits(ex_kernels.linear(x, weight), alone)
