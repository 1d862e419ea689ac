"""vLLM's kernels as peers, taken from its unpacked wheel without importing vLLM or its dependencies.

Each layer launches the kernels that vLLM 0.26 launches, with the arguments that it passes them.
"""

import __future__

import ast
import importlib
import json
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm_delta import delta_peers
from vllm_packed import (
    MARLIN_SETTINGS,
    MarlinWeight,
    machete_codes,
    machete_linear,
    marlin_linear,
    marlin_locks,
    marlin_weight,
)

from ex_kernels.bench.attention import BLOCK_SIZE, Attention
from ex_kernels.bench.case import Peers, Unsuitable, over
from ex_kernels.bench.dense import Linear, Norm
from ex_kernels.bench.inputs import cold_copies
from ex_kernels.bench.latent import RANK, SCALE, Latent
from ex_kernels.bench.linear_attention import Tokens
from ex_kernels.bench.torch_moe import Batch

VERSION = "0.26.0"
LIBRARIES = (
    "vllm/_moe_C_stable_libtorch.abi3.so",
    "vllm/_C_stable_libtorch.abi3.so",
    "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so",
)
LATENT_LIBRARY = "vllm/_flashmla_C.abi3.so"  # loaded only for the rows that need it
MOE_SOURCE = "vllm/model_executor/layers/fused_moe/fused_moe.py"
MOE_FUNCTIONS = ("fused_moe_kernel", "write_zeros_to_output", "invoke_fused_moe_triton_kernel", "get_default_config")
TUNED_CARDS = {"H100": "NVIDIA_H100_80GB_HBM3", "H200": "NVIDIA_H200"}
Tiling = dict[str, int]


def _route(logits: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    shape = (len(logits), topk)
    weights, ids, unused = (logits.new_empty(shape, dtype=d) for d in (torch.float32, torch.int32, torch.int32))
    torch.ops._moe_C.topk_softmax(weights, ids, unused, logits, True, None)
    return weights, ids


def _align(ids: Tensor, experts: int, block: int) -> list[Tensor]:
    """Sorted slots, each block's expert, and the padded slot count."""
    slots = ids.numel()
    capacity = min(slots * block, slots + experts * (block - 1))
    buffers = [ids.new_empty(size) for size in (capacity, -(-capacity // block), 1)]
    torch.ops._moe_C.moe_align_block_size(ids, experts, block, *buffers, None)
    return buffers


def _gated(gate_and_up: Tensor) -> Tensor:
    rows = gate_and_up.flatten(0, -2)
    inner = rows.new_empty(len(rows), rows.shape[1] // 2)
    torch.ops._C.silu_and_mul(inner, rows)
    return inner


def _summed(by_slot: Tensor, batch: Batch) -> Tensor:
    out = torch.empty_like(batch.hidden)
    torch.ops._moe_C.moe_sum(by_slot.view(len(out), batch.topk, -1), out)
    return out


def _marlin_layer(batch: Batch, w13: MarlinWeight, w2: MarlinWeight, locks: Tensor) -> Tensor:
    experts, slots = len(batch.w2), len(batch.hidden) * batch.topk
    block = min((size for size in (8, 16, 32, 48) if slots / experts / size < 0.9), default=64)
    weights, ids = _route(batch.logits, batch.topk)
    blocks = _align(ids, experts, block)

    def product(rows: Tensor, weight: MarlinWeight, last: bool) -> Tensor:
        codes, scales, global_scale, type_id = weight
        (m, k), n = rows.shape, scales.shape[-1]
        operands = (rows, rows.new_empty(slots, n), codes, None, scales, None, global_scale, None, None, None, locks)
        routing, automatic_tiles = (*blocks, weights, block, 1 if last else batch.topk, last), (-1, -1, -1)
        return torch.ops._moe_C.moe_wna16_marlin_gemm(
            *operands, *routing, type_id, m, n, k, *MARLIN_SETTINGS, *automatic_tiles
        )

    return _summed(product(_gated(product(batch.hidden, w13, last=False)), w2, last=True), batch)


def _fa3_schedule(batch: Attention) -> Tensor:
    _, heads, size = batch.query.shape
    sizes = (len(batch.lengths), batch.queries, batch.max_length, heads, batch.key.shape[1], size, size)
    lengths = (batch.lengths, batch.query_starts, None, None, None, None, BLOCK_SIZE, 0)
    causal, automatic_splits = (True, -1, -1, False), (0, None, 0)
    return torch.ops._vllm_fa3_C.get_scheduler_metadata(*sizes, batch.query.dtype, *lengths, *causal, *automatic_splits)


def _fa3(batch: Attention, schedule: Tensor | None) -> Tensor:
    if batch.tables is None:
        keys, key_lengths = [batch.key, batch.value], [batch.key_starts, None, None, None]
    else:
        keys, key_lengths = [batch.key.transpose(1, 2), batch.value.transpose(1, 2)], [None, None, None, batch.lengths]
    operands = (batch.query, *keys, None, None, None, batch.out)
    lengths = (batch.query_starts, *key_lengths, batch.queries, batch.max_length, batch.tables)
    no_rotary_or_fp8, causal = [None] * 8, (batch.scale, True, -1, -1, 0.0, True)
    automatic_splits, no_sinks_on_one_gpu = (0, None, 0), (None, 1, 0, None)
    torch.ops._vllm_fa3_C.fwd(
        *operands, *lengths, *no_rotary_or_fp8, *causal, schedule, *automatic_splits, *no_sinks_on_one_gpu
    )
    return batch.out


def _flash_mla(batch: Latent, schedule: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """The result, its log-sum-exp, and the two tensors of the schedule, which it makes if they are None."""
    operands = (batch.query[:, None], batch.cache[:, :, None], RANK, batch.lengths, batch.tables)
    return torch.ops._flashmla_C.dense_decode_fwd(*operands, SCALE, False, *schedule, None)


def _rms_norm(norm: Norm) -> Tensor:
    torch.ops._C.rms_norm(*norm)
    return norm.out


class Vllm:
    """The wheel unpacked at `root`. Call `load` before any peer runs."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def missing_files(self) -> list[str]:
        return [name for name in (*LIBRARIES, MOE_SOURCE) if not (self._root / name).is_file()]

    def load(self) -> None:
        for name in LIBRARIES:
            torch.ops.load_library(str(self._root / name))

    def _load_or_skip(self, name: str) -> None:
        try:
            torch.ops.load_library(str(self._root / name))
        except OSError:
            raise Unsuitable(f"{name} is missing or does not load") from None

    @cached_property
    def _triton_moe(self) -> SimpleNamespace:
        """Just the functions of the Triton layer. They keep their file and lines, where Triton reads their source."""
        triton = importlib.import_module("triton")  # comes with a CUDA build of torch
        path = (self._root / MOE_SOURCE).resolve()
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if getattr(node, "name", "") in MOE_FUNCTIONS]
        scope: dict[str, Any] = {
            "__name__": "vllm_fused_moe",
            "torch": torch,
            "triton": triton,
            "tl": importlib.import_module("triton.language"),
            "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
            "current_platform": SimpleNamespace(is_rocm=lambda: False),
        }
        exec(compile(tree, path, "exec", flags=__future__.annotations.compiler_flag), scope)
        return SimpleNamespace(**scope)

    def tilings(self, batch: Batch) -> dict[str, Tiling]:
        """vLLM's default tiling, and those that it ships tuned for this layer on Hopper, without repeats."""
        tokens, (experts, hidden, intermediate) = len(batch.hidden), batch.w2.shape
        found = {
            "default": self._triton_moe.get_default_config(tokens, experts, intermediate, hidden, batch.topk, None)
        }
        for card, device_name in TUNED_CARDS.items():
            path = (
                self._root / MOE_SOURCE
            ).parent / f"configs/E={experts},N={intermediate},device_name={device_name}.json"
            if path.is_file():
                tuned = json.loads(path.read_text())
                tiling = tuned[min(filter(str.isdigit, tuned), key=lambda size: abs(int(size) - tokens))]
                if tiling not in found.values():
                    found[card] = tiling
        return found

    def _triton_layer(self, batch: Batch, tiling: Tiling) -> Tensor:
        experts, block = len(batch.w2), tiling["BLOCK_SIZE_M"]
        weights, ids = _route(batch.logits, batch.topk)
        too_sparse_to_sort = 4 * ids.numel() <= experts
        blocks = (
            [None, ids.flatten(), ids.new_full([1], ids.numel() * block)]
            if too_sparse_to_sort
            else _align(ids, experts, block)
        )
        tl = self._triton_moe.tl
        dtype, not_quantized = tl.bfloat16 if batch.hidden.dtype == torch.bfloat16 else tl.float16, [False] * 5

        def product(rows: Tensor, weight: Tensor, last: bool) -> Tensor:
            out = rows.new_empty(*ids.shape, weight.shape[1])
            routing = (weights, *blocks, last, 1 if last else batch.topk)
            self._triton_moe.invoke_fused_moe_triton_kernel(
                rows, weight, out, None, None, *routing, tiling, dtype, *not_quantized
            )
            return out

        return _summed(product(_gated(product(batch.hidden, batch.w13, last=False)), batch.w2, last=True), batch)

    def layer(self, batches: Sequence[Batch]) -> Peers:
        tilings = self.tilings(batches[0]).items()
        return {f"vLLM/{name}": over(batches, partial(self._triton_layer, tiling=tiling)) for name, tiling in tilings}

    def marlin(self, batches: Sequence[Batch], format: str) -> Peers:
        """It runs on random weights of its own, so its results cannot be checked."""

        def pair() -> list[MarlinWeight]:
            return [marlin_weight(batches[0].w13, format), marlin_weight(batches[0].w2, format)]

        copies, locks = [pair()], marlin_locks(batches[0].w2)
        copies += [pair() for _ in range(cold_copies(sum(weight.nbytes for weight in copies[0])) - 1)]
        calls = [partial(_marlin_layer, batch, *copies[i % len(copies)], locks) for i, batch in enumerate(batches)]
        return {"Marlin": calls}

    def linear_int4(self, sets: Sequence[Linear]) -> Peers:
        """Like `marlin`, on random weights of their own."""
        pairs, locks = [(x, marlin_weight(weight, "int4")) for x, weight, _ in sets], marlin_locks(sets[0].x)
        return {
            "Marlin": [partial(marlin_linear, x, weight, locks) for x, weight in pairs],
            "Machete": [partial(machete_linear, x, machete_codes(weight), weight) for x, weight in pairs],
        }

    def route(self, sets: Sequence[Tensor], topk: int) -> Peers:
        return {"vLLM": over(sets, partial(_route, topk=topk))}

    def norm(self, sets: Sequence[Norm]) -> Peers:
        return {"vLLM": over(sets, _rms_norm)}

    def latent_attention(self, sets: Sequence[Latent]) -> Peers:
        """As in `attention`, the schedule is not timed."""
        self._load_or_skip(LATENT_LIBRARY)
        schedule = _flash_mla(sets[0], (None, None))[2:]
        return {"FlashMLA": over(sets, lambda batch: _flash_mla(batch, schedule)[0][:, 0])}

    def delta_rule(self, tokens: Tokens, states: Sequence[Tensor]) -> Peers:
        return delta_peers(self._root, tokens, states)

    def attention(self, sets: Sequence[Attention]) -> Peers:
        """A paged batch's schedule is made once and not timed, since vLLM shares it among a model's layers."""
        schedule = None if sets[0].tables is None else _fa3_schedule(sets[0])
        return {"FlashAttention-3": over(sets, partial(_fa3, schedule=schedule))}
