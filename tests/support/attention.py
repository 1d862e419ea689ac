"""Attention problems: their arguments, with poison in all that must not be read, and their float64 answers."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from support.judge import assert_rows_close
from support.memory import WILD_INTEGER

E4M3 = torch.float8_e4m3fn
# With 64 queries a sequence, this asks for Turing's tall tile, which has a main loop of its own. The bound counts only
# as far as the keys' memory reaches, so packed keys get spare rows. A left window voids it: then it takes about a
# thousand queries, or more heads.
TALL = {"heads": 32, "kv_heads": 2, "head_size": 128, "bound": 60000, "spare_keys": 60000}


@dataclass(frozen=True)
class Problem:
    """`keys` and `queries` count each sequence's tokens. Without `queries`, it is a decode step."""

    keys: tuple
    queries: tuple | None = None
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    value_size: int = 0  # if not head_size
    cache_scales: tuple | None = None  # k_scale and v_scale of an 8-bit cache
    lse: bool = False
    page: int | None = 16  # None: packed keys
    causal: bool = True
    window_left: int = -1
    window_right: int = -1
    kv_starts: tuple | None = None
    scale: float | None = None
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    bound: int = 0  # a loose max_seq_len, max_seqlen_q and max_seqlen_k
    margin: int = 0  # rows of no sequence, before and after those of a prefill
    spare_keys: int = 0  # more such rows after packed keys
    token_major: bool = False  # the cache is a view of [blocks, block_size, Hkv, D]
    index: torch.dtype = torch.int32

    @property
    def query_counts(self):
        return (1,) * len(self.keys) if self.queries is None else self.queries

    def first_seen(self, b):
        """No query of sequence b sees a key before this one."""
        keys, queries = self.keys[b], self.query_counts[b]
        window = keys - queries - self.window_left if self.window_left >= 0 else 0
        return min(keys, max(0, window, self.kv_starts[b] if self.kv_starts else 0)) if queries else keys


class Instance:
    """A problem with values. In a ramp, the query is zero and value row j is full of j + 1."""

    def __init__(self, make, problem, ramp=False):
        self.make, self.problem = make, problem
        p, margin = problem, problem.margin
        self.cu_q = list(accumulate(p.query_counts, initial=margin))
        self.cu_k = list(accumulate(p.keys, initial=margin))
        self.scale = p.head_size**-0.5 if p.scale is None else p.scale
        self.query = make.normal(self.cu_q[-1] + margin, p.heads, p.head_size)
        sizes, self.scales = (p.head_size, p.value_size or p.head_size), p.cache_scales or (1.0, 1.0)
        self.key, self.value = (make.normal(self.cu_k[-1] + margin, p.kv_heads, size) for size in sizes)
        if p.cache_scales:  # they hold the codes' values
            self.key, self.value = (
                (rows / scale).clamp(-448, 448).to(E4M3).to(rows.dtype)
                for rows, scale in zip((self.key, self.value), self.scales, strict=True)
            )
        self.lse = None  # of the last run
        self.slopes = make.normal(p.heads, scale=0.1, dtype=torch.float32).abs() if p.alibi else None
        self.sinks = make.normal(p.heads, scale=2.0, dtype=torch.float32) if p.sinks else None
        if ramp:
            self.query.zero_()
            for start, count in zip(self.cu_k, p.keys, strict=False):
                self.value[start : start + count] = torch.arange(1, count + 1, device=make.device)[:, None, None]

    def _stored(self):
        """Keys, values and block tables as the op gets them."""
        p, device = self.problem, self.make.device
        seen = [torch.arange(p.first_seen(b), count) for b, count in enumerate(p.keys)]
        none = torch.arange(0)
        rows = torch.cat([none, *(start + j for start, j in zip(self.cu_k, seen, strict=False))]).to(device)
        if p.page is None:
            key, value = (self.make.output(len(t) + p.spare_keys, *t.shape[1:]) for t in (self.key, self.value))
            key[rows], value[rows] = self.key[rows], self.value[rows]
            return key, value, None

        # The shapes depend on the totals and the bound alone, so that a graph can be replayed on another problem.
        blocks, pages = sum(p.keys) // p.page + len(p.keys) + 1, -(-max(1, p.bound, *p.keys) // p.page)
        free = torch.randperm(blocks, generator=torch.Generator().manual_seed(self.make.generator.initial_seed()))
        tables = torch.tensor([-1, WILD_INTEGER])[torch.arange(pages) % 2].repeat(len(p.keys), 1)
        for table, j in zip(tables, seen, strict=True):
            used = (j // p.page).unique_consecutive()
            table[used], free = free[: len(used)], free[len(used) :]
        slots = torch.cat([none, *(t[j // p.page] * p.page + j % p.page for t, j in zip(tables, seen, strict=True))])
        slots, caches = slots.to(device), []
        for source in (self.key, self.value):
            cache = self.make.output(blocks * p.page, *source.shape[1:]).index_copy_(0, slots, source[rows])
            cache = cache.unflatten(0, (blocks, p.page)).transpose(1, 2)
            caches.append(cache if p.token_major else cache.contiguous())
        return *caches, tables.to(device, p.index)

    def arguments(self):
        p, ints = self.problem, self.make.ints
        key, value, tables = self._stored()
        shared = {
            "out": self.make.output(*self.query.shape[:2], self.value.shape[2]),
            "query": self.query,
            "block_tables": tables,
            "scale": self.scale,
            "window_left": p.window_left,
            "softcap": p.softcap,
            "alibi_slopes": self.slopes,
            "sinks": self.sinks,
            "kv_starts": None if p.kv_starts is None else ints(p.kv_starts, p.index),
        }
        if p.cache_scales:
            key, value = key.to(E4M3), value.to(E4M3)
            shared["k_scale"], shared["v_scale"] = p.cache_scales
        if p.lse:
            shared["lse"] = self.make.output(*self.query.shape[:2], dtype=torch.float32)
        if p.queries is None:
            return shared | {
                "key_cache": key,
                "value_cache": value,
                "num_kv_heads": p.kv_heads,
                "seq_lens": ints(p.keys, p.index),
                "block_size": p.page,
                "max_seq_len": max((p.bound, *p.keys)),
            }
        return shared | {
            "key": key,
            "value": value,
            "cu_seqlens_q": ints(self.cu_q, p.index),
            "cu_seqlens_k": ints(self.cu_k, p.index),
            "max_seqlen_q": max((p.bound, *p.queries)),
            "max_seqlen_k": max((p.bound, *p.keys)),
            "causal": p.causal,
            "window_right": p.window_right,
        }

    def run(self, arguments=None):
        arguments = arguments or self.arguments()
        (torch.ops.ex.paged_attention if self.problem.queries is None else torch.ops.ex.flash_attn_prefill)(**arguments)
        self.lse = arguments.get("lse")
        return arguments["out"]

    def _rows(self, b, low, high):
        """Queries low to high - 1 of sequence b: exactly, and as plain PyTorch would round them in the dtype.

        Then their exact log-sum-exp.
        """
        p, dtype, device = self.problem, self.query.dtype, self.query.device
        query = self.query[self.cu_q[b] + low : self.cu_q[b] + high].double().unflatten(1, (p.kv_heads, -1))
        key, value = (t[self.cu_k[b] : self.cu_k[b + 1]].double() for t in (self.key, self.value))
        key, value = key * self.scales[0], value * self.scales[1]
        scores = self.scale * torch.einsum("qhgd,khd->hgqk", query, key).flatten(0, 1)
        scores = torch.stack([scores, scores.to(dtype).double()])
        j = torch.arange(p.keys[b], device=device)
        ahead = j - torch.arange(low, high, device=device)[:, None] - (p.keys[b] - p.query_counts[b])
        if p.softcap:
            scores = p.softcap * torch.tanh(scores / p.softcap)
        if self.slopes is not None:
            scores -= self.slopes.double()[:, None, None] * ahead.abs()
        visible = j >= (p.kv_starts[b] if p.kv_starts else 0)
        if p.window_left >= 0:
            visible = visible & (ahead >= -p.window_left)
        if p.causal or p.window_right >= 0:
            visible = visible & (ahead <= (0 if p.causal else p.window_right))
        sinks = scores.new_full((p.heads,), -torch.inf) if self.sinks is None else self.sinks.double()
        logits = [scores.where(visible, -torch.inf), sinks[:, None, None].expand(2, -1, high - low, 1)]
        logits = torch.cat(logits, dim=-1)
        weights = logits.softmax(-1)[..., :-1].where(visible, 0.0)
        weights[1] = weights[1].to(dtype)
        rows = torch.einsum("nhgqk,khd->nqhgd", weights.unflatten(1, (p.kv_heads, -1)), value).flatten(2, 3)
        return rows, logits[0].logsumexp(-1).T

    def check(self, out):
        p = self.problem
        parts = []
        for b, count in enumerate(p.query_counts):
            step = max(1, 2**23 // max(1, p.heads * p.keys[b]))
            parts += [self._rows(b, low, min(count, low + step)) for low in range(0, count, step)]
        nothing = self.query.new_empty(2, 0, *out.shape[1:]).double()
        answer, plain = torch.cat([nothing, *(rows for rows, _ in parts)], dim=1)
        floor = 8 if out.dtype == torch.float32 else 1  # `plain` has exact sums, whose errors matter in float32 alone
        try:
            assert_rows_close(out[self.cu_q[0] : self.cu_q[-1]], answer, plain.to(out.dtype), floor)
        except AssertionError as error:
            raise AssertionError(f"{out.dtype} {p}\n(row = token * {p.heads} + head) {error}") from None
        if p.lse:
            log_sums = torch.full_like(self.lse, torch.nan, dtype=torch.float64)
            log_sums[self.cu_q[0] : self.cu_q[-1]] = torch.cat([sums for _, sums in parts])
            atol = 1e-3 * max(p.softcap, 0.1)  # the GPU's tanh has 11 bits
            torch.testing.assert_close(self.lse.double(), log_sums, rtol=1e-5, atol=atol, equal_nan=True)
        if p.margin:
            assert out[: p.margin].isnan().all() and out[-p.margin :].isnan().all(), "wrote a row of no sequence"


def solve_and_check(make, problem):
    instance = Instance(make, problem)
    instance.check(instance.run())
