"""The rows of the race, by group."""

from collections.abc import Sequence
from functools import partial

import torch
from torch.nn.attention import SDPBackend
from vllm_kernels import Vllm

from ex_kernels.bench import attention, dense, latent, linear_attention, moe, torch_moe
from ex_kernels.bench.attention import Attention, Heads
from ex_kernels.bench.case import Peers, Plan, over
from ex_kernels.bench.command import OTHER_FORMATS
from ex_kernels.bench.moe import Layer

LAYERS = {
    "e64": Layer(64, 8, 1536, 2304),
    "qwen3-30b": Layer(128, 8, 2048, 768),
    "e256": Layer(256, 8, 2048, 512),
    "mixtral": Layer(8, 2, 4096, 14336),
    "wide": Layer(64, 8, 4096, 11008),
    "qwen3-30b/4": Layer(128, 8, 2048, 192),  # one shard of four
    "e256/4": Layer(256, 8, 2048, 128),
}
TOKENS = (1, 8, 64, 512, 4096, 16384)
LINEAR_WIDTHS = ((2048, 5120), (4096, 2048), (5120, 17408), (2048, 151936))  # K, N; the last is a vocabulary
LINEAR_ROWS = (1, 8, 48, 256, 2048)
SKEW = 0.3  # the busiest of 128 experts gets about three times the mean, as in trained models
LayerTokens = dict[str, Sequence[int]]


def _moe_groups(vllm: Vllm, dtype: torch.dtype) -> dict[str, list[Plan]]:
    def peers(batches: Sequence[torch_moe.Batch]) -> Peers:
        return {**vllm.layer(batches), **torch_moe.grouped_peer(batches)}

    def rows(build: partial, layers: LayerTokens, label: str = "") -> list[Plan]:
        return [
            Plan(f"{label}{name} T={tokens}", partial(build, layer=LAYERS[name], tokens=tokens))
            for name, counts in layers.items()
            for tokens in counts
        ]

    def packed(format: str, dtype: torch.dtype) -> partial:
        marlin = partial(vllm.marlin, format=format)
        return partial(moe.packed_case, dtype=dtype, format=format, peers=marlin, check_peers=False)

    plain = partial(moe.layer_case, dtype=dtype, peers=peers)
    packed_layers: LayerTokens = dict.fromkeys(("qwen3-30b", "e256"), TOKENS[:4])
    return {
        "moe": rows(plain, {**dict.fromkeys(("e64", "qwen3-30b", "e256", "mixtral"), TOKENS), "wide": [1]}),
        "moe-fp16": rows(partial(plain, dtype=torch.float16), {"qwen3-30b": [1, 64, 4096], "mixtral": [8, 512]}),
        "moe-skewed": rows(partial(plain, skew=SKEW), dict.fromkeys(("e64", "qwen3-30b"), (64, 512, 4096))),
        "moe-odd": rows(plain, {"qwen3-30b": [3, 23, 200, 1100, 3000], "mixtral": [5, 100, 700]}),
        "moe-narrow": rows(plain, dict.fromkeys(("qwen3-30b/4", "e256/4"), (1, 64, 512, 4096))),
        "int4": rows(packed("int4", torch.float16), dict.fromkeys(("qwen3-30b", "e256", "mixtral"), TOKENS[:-1])),
        "formats": [plan for name in OTHER_FORMATS for plan in rows(packed(name, dtype), packed_layers, f"{name} ")],
    }


def _attention_groups(vllm: Vllm) -> dict[str, list[Plan]]:
    def prefill_peers(sets: Sequence[Attention]) -> Peers:
        backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
        sdpa = {name: partial(attention.on_backend, kind, attention.sdpa_prefill) for name, kind in backends.items()}
        return {**vllm.attention(sets), **{name: over(sets, call) for name, call in sdpa.items()}}

    attend = partial(attention.attention_case, dtype=torch.float16, heads=Heads(32, 8, 128))
    paged = partial(attend, peers=vllm.attention, paged=True, queries=1)
    packed = partial(attend, peers=prefill_peers, paged=False)
    decodes = ((1, 1024, 8), (1, 32768, 8), (16, 4096, 8), (64, 1024, 4), (256, 2048, 8))
    prefills = ((32, 512, 128), (8, 2048, 128), (2, 8192, 128), (1, 16384, 128), (4, 4096, 64), (4, 4096, 256))

    def decode_rows(build: partial) -> list[Plan]:
        return [
            Plan(f"B={batch} L={length} kv={kv}", partial(build, heads=Heads(32, kv, 128), lengths=[length] * batch))
            for batch, length, kv in decodes
        ]

    short = partial(packed, lengths=[256] * 16, queries=256)
    return {
        "decode": decode_rows(paged),
        "cache8": decode_rows(partial(paged, cache_dtype=torch.float8_e4m3fn)),
        "decode-odd": [
            Plan("one L=32768 among 63 of 500", partial(paged, lengths=[500] * 31 + [32768] + [500] * 32)),
            Plan("B=1 L=1000 bound=30000", partial(paged, lengths=[1000], max_length=30000)),
            Plan("B=16 L=1000 bound=30000", partial(paged, lengths=[1000] * 16, max_length=30000)),
            Plan("B=1 L=8192 kv=2 D=256", partial(paged, heads=Heads(16, 2, 256), lengths=[8192])),
            Plan("B=16 L=4096 kv=2 D=256", partial(paged, heads=Heads(16, 2, 256), lengths=[4096] * 16)),
        ],
        "prefill": [
            Plan(
                f"B={batch} L={length} D={size}",
                partial(packed, heads=Heads(32, 8, size), lengths=[length] * batch, queries=length),
            )
            for batch, length, size in prefills
        ],
        "prefill-paged": [
            Plan(f"B={batch} Q={q} prefix=16384", partial(paged, lengths=[16384 + q] * batch, queries=q))
            for batch, q in ((1, 4), (8, 4), (1, 512))
        ],
        "attention-uneven": [
            Plan("Q=2048 and one row on L=65536", partial(paged, lengths=[2048, 65536], queries=[2048, 1])),
            Plan("Q=2048 alone", partial(paged, lengths=[2048], queries=2048)),
            Plan("one row on L=65536 alone", partial(paged, lengths=[65536])),
            Plan("one L=1000 among 15 of 64", partial(paged, lengths=[1000] + [64] * 15)),
            Plan("B=16 L=123", partial(paged, lengths=[123] * 16)),
            Plan("B=8 L=256 bound=4096", partial(paged, lengths=[256] * 8, max_length=4096)),
            Plan("B=8 L=256", partial(paged, lengths=[256] * 8)),
            *(Plan(f"prompts B=16 L=256 D={size}", partial(short, heads=Heads(32, 8, size))) for size in (64, 128)),
        ],
    }


def _latent_groups(vllm: Vllm) -> dict[str, list[Plan]]:
    attend = partial(latent.latent_case, dtype=torch.float16, peers=vllm.latent_attention)
    shapes = ((1, 4096, 16), (1, 32768, 20), (32, 4096, 16), (16, 4096, 128))
    return {
        "latent": [Plan(f"B={b} L={n} H={h}", partial(attend, heads=h, lengths=[n] * b)) for b, n, h in shapes],
        "latent-odd": [
            Plan("one L=32768 among 63 of 500, H=16", partial(attend, heads=16, lengths=[32768] + [500] * 63)),
            Plan("B=8 L=256 H=16 bound=30000", partial(attend, heads=16, lengths=[256] * 8, max_length=30000)),
        ],
    }


def _delta_rows(vllm: Vllm) -> list[Plan]:
    delta = partial(linear_attention.delta_case, heads=Heads(32, 16, 128), dtype=torch.float16, peers=vllm.delta_rule)
    shapes = ((1, 1), (8, 1), (64, 1), (1, 512), (1, 8192), (8, 1024))
    return [Plan(f"B={batch} L={length}", partial(delta, batch=batch, length=length)) for batch, length in shapes]


def _small_groups(vllm: Vllm) -> dict[str, list[Plan]]:
    def norm_peers(sets: Sequence[dense.Norm]) -> Peers:
        return {**dense.norm_peers(sets), **vllm.norm(sets)}

    def gemms(batches: Sequence[int], as_linear: bool) -> list[Plan]:
        shapes = [*((m, 4096, 11008) for m in batches), (4096, 4096, 4096), (8192, 8192, 8192)]
        gemm = partial(dense.gemm_case, dtype=torch.float16, as_linear=as_linear)
        return [Plan(f"{m}x{k}x{n}", partial(gemm, m=m, k=k, n=n)) for m, k, n in shapes]

    def linears(widths: Sequence[tuple[int, int]], **options: object) -> list[Plan]:
        linear = partial(dense.linear_case, dtype=torch.float16, **options)
        return [Plan(f"{m}x{k}x{n}", partial(linear, m=m, k=k, n=n)) for k, n in widths for m in LINEAR_ROWS]

    route = partial(moe.route_case, topk=8, peers=vllm.route)
    norm = partial(dense.norm_case, dtype=torch.float16, peers=norm_peers)
    return {
        "hgemm": gemms((1, 16, 256), as_linear=False),
        "hgemm-linear": gemms((1, 16, 64, 256), as_linear=True),
        "linear": linears(LINEAR_WIDTHS),
        "linear4": linears(LINEAR_WIDTHS[:-1], format="int4", peers=vllm.linear_int4, check_peers=False),
        "route": [
            Plan(f"T={t} E={e}", partial(route, tokens=t, experts=e)) for t, e in ((1, 64), (64, 128), (16384, 256))
        ],
        "norm": [
            Plan(f"{rows}x{width}", partial(norm, rows=rows, width=width))
            for rows, width in ((4, 1536), (256, 4096), (16384, 4096), (524288, 128))
        ],
    }


def plans(vllm: Vllm, moe_dtype: torch.dtype) -> dict[str, list[Plan]]:
    return {
        **_moe_groups(vllm, moe_dtype),
        **_attention_groups(vllm),
        **_latent_groups(vllm),
        "delta": _delta_rows(vllm),
        **_small_groups(vllm),
    }
