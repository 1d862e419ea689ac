"""The "ex" entry of transformers' AttentionInterface. A dense `[B, Hkv, L, D]` cache is one page for each sequence."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from ex_kernels.attention import MAX_HEAD_SIZE
from ex_kernels.transformers._compat import sdpa_attention_forward
from ex_kernels.transformers.common import note_fallback, obstacle, prefill_obstacle
from ex_kernels.transformers.families import family_of
from ex_kernels.transformers.masks import ODD_MASK, dense_mask, is_spans, make_spans

_DECODE = torch.ops.ex.paged_attention.default
_PREFILL = torch.ops.ex.flash_attn_prefill.default
UNKNOWN_MODEL = "its model type is not one whose use of the mask is known"
# What sdpa's entry reads and ours does not, such as a bias on the scores. A later release may name more.
UNREAD_OPTIONS = tuple(
    name
    for name in list(inspect.signature(sdpa_attention_forward).parameters)[5:]
    if name not in ("dropout", "scaling", "is_causal", "kwargs")
)


def head_obstacle(key_size: int, value_size: int) -> str:
    if key_size != value_size:
        return "keys and values differ in head size"
    return (
        f"the head size is not a multiple of 8 up to {MAX_HEAD_SIZE}"
        if key_size % 8 or key_size > MAX_HEAD_SIZE
        else ""
    )


def _call_obstacle(module: Any, query: Tensor, key: Tensor, mask: Tensor | None, options: dict[str, Any]) -> str:
    if options.get("dropout"):
        return "dropout is on"
    for name in UNREAD_OPTIONS:
        if options.get(name) is not None:
            return f"it is given {name}"
    if options.get("output_attentions") or module.config.output_attentions:
        return "the attention weights were asked for"
    if mask is None:
        plain = _is_causal(module, options) and query.shape[2] in (1, key.shape[2])
        return "" if plain else "the attention is not causal"
    return "" if is_spans(mask) else ODD_MASK


def _is_causal(module: Any, options: dict[str, Any]) -> bool:
    return module.is_causal if options.get("is_causal") is None else options["is_causal"]


def _own_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """sdpa where that is exact, and else the model's eager function."""
    queries, keys = query.shape[2], key.shape[2]
    needs_eager = options.get("s_aux") is not None or options.get("softcap") or options.get("output_attentions")
    needs_eager = needs_eager or module.config.output_attentions
    if mask is None and needs_eager and _is_causal(module, options):
        mask = make_spans(query.shape[0], None, keys, 0, query.device)
    if mask is not None and is_spans(mask):
        mask = dense_mask(mask, queries, keys)
    if not needs_eager:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, torch.finfo(query.dtype).min)
    return _eager_function(module)(module, query, key, value, mask, **options)


def _eager_function(module: Any) -> Any:
    for owner in type(module).__mro__:
        if function := getattr(sys.modules[owner.__module__], "eager_attention_forward", None):
            return function
    raise RuntimeError(f'attn_implementation="ex" cannot run {type(module).__name__}: choose "sdpa" or "eager"')


def attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Attention of `query [B, Hq, S, D]`, as `[B, S, Hq, D]`. The mask alone says which keys are seen, as in sdpa."""
    if family_of(getattr(module, "config", None)) is None:
        note_fallback("attention", UNKNOWN_MODEL)
        return _eager_function(module)(module, query, key, value, attention_mask, **options)
    batch, heads, queries, head_size = query.shape
    _, kv_heads, keys, _ = key.shape
    sinks = options.get("s_aux")
    if reason := (
        obstacle(query, key, value, matrix=True)
        or ("" if queries == 1 else prefill_obstacle(query.device, torch.compiler.is_compiling()))
        or ("" if sinks is None else obstacle(sinks))
        or head_obstacle(head_size, value.shape[3])
        or _call_obstacle(module, query, key, attention_mask, options)
    ):
        note_fallback("attention", reason)
        return _own_attention(module, query, key, value, attention_mask, options)

    spans = make_spans(batch, None, keys, 0, query.device) if attention_mask is None else attention_mask
    numbers, starts, ends = spans[:, :, 0, 0].unbind()
    table, window_left = numbers[:, None], max(spans.shape[3] - 2, -1)
    scale = head_size**-0.5 if options.get("scaling") is None else options["scaling"]
    softcap = options.get("softcap") or 0.0
    rows = query.transpose(1, 2).flatten(0, 1)
    out = rows.new_empty(rows.shape)
    if queries == 1:
        _DECODE(
            out, rows, key, value, kv_heads, scale, table, ends, keys, keys,
            window_left=window_left, softcap=softcap, sinks=sinks, kv_starts=starts,
        )  # fmt: skip
    else:
        steps = torch.arange(batch + 1, device=query.device)
        _PREFILL(
            rows, key, value, out, table, steps * queries, steps * ends[:1], queries, keys, scale, True, window_left,
            softcap=softcap, sinks=sinks, kv_starts=starts,
        )  # fmt: skip
    return out.view(batch, queries, heads, head_size), None
