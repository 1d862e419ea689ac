"""The "ex" entry of transformers' AttentionMaskInterface.

A causal mask with left padding and a sliding window is a few numbers for each sequence, its "spans". `generate` builds
the mask of a compiled step outside the graph, and the model lets only a 4-D tensor through, so that is their form:
int32 `[3, B, 1, window + 1]`, holding each sequence's number, first key and end. The last axis has stride 0; its size
carries the window (0 for none), which the host must know. Any other mask is built in full, as for sdpa.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ex_kernels.transformers import _compat
from ex_kernels.transformers.families import family_of

ODD_MASK = "the mask is more than causal attention, left padding and a window"
_SLIDING: Any = _compat.sliding_window_causal_mask_function(1)
_HOST_MASK = 2**14  # elements; up to here, one copy to the host costs less than counting on the GPU


def is_spans(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.dim() == 4 and mask.shape[::2] == (3, 1)


def make_spans(batch: int, starts: list[int] | None, end: int | Tensor, window: int, device: torch.device) -> Tensor:
    """Without `starts`, nothing is copied from the host, so a graph can hold it."""
    if starts is None:
        numbers = torch.arange(batch, dtype=torch.int32, device=device)
        zeros = torch.zeros_like(numbers)
        spans = torch.stack([numbers, zeros, zeros + end])
    else:
        spans = torch.tensor([*range(batch), *starts, *[int(end)] * batch], dtype=torch.int32, device=device)
    spans = spans.view(3, batch, 1, 1)
    return spans.expand(3, batch, 1, window + 1) if window else spans


def dense_mask(spans: Tensor, queries: int, keys: int) -> Tensor:
    """The same mask as booleans, `[B, 1, queries, keys]`."""
    _, starts, ends = spans[:, :, None, :, :1]
    own = ends - queries + torch.arange(queries, device=spans.device)[:, None]
    key = torch.arange(keys, device=spans.device)
    seen = (key >= starts) & (key <= own)
    window = spans.shape[3] - 1
    return seen & (key > own - window) if window else seen


def _window_of(function: Any, local_size: int | None, unchanged: bool) -> int | None:
    """0 for a plain causal mask, the window of a plain sliding one, and None for any other."""
    if function is _compat.causal_mask_function:
        return 0
    if local_size is None or unchanged:
        return local_size
    if torch.compiler.is_compiling() or function.__code__ is not _SLIDING.__code__:
        return None
    parts, expected = (joined.__closure__[0].cell_contents for joined in (function, _SLIDING))
    return local_size if [part.__code__ for part in parts] == [part.__code__ for part in expected] else None


def _left_padding(mask: Tensor, batch: int, first: int, end: int) -> list[int] | None:
    """How many of the keys `first` to `end - 1` each sequence hides, or None unless those all lead. Synchronises."""
    if mask.dim() != 2 or mask.shape[0] != batch or mask.shape[1] < end:
        return None
    if (first, end) != (0, mask.shape[1]):
        mask = mask[:, first:end]
    if mask.numel() <= _HOST_MASK:
        mask = mask.cpu()
    starts = [end - first - count for count in mask.count_nonzero(1).tolist()]
    return None if any(starts) and (mask[:, :-1] > mask[:, 1:]).any() else starts


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = _compat.causal_mask_function,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    """Spans where they are exact, None for plain causal attention over whole sequences, and else a full mask."""
    arguments: Any = (batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask)
    if family_of(options.get("config")) is None:
        return _compat.eager_mask(*arguments, **options)
    # transformers allows the skip only for a mask function to which nothing was added.
    unchanged = options.get("allow_is_causal_skip", False)
    window = _window_of(mask_function, options.get("local_size"), unchanged)
    starts = None
    if window is not None and attention_mask is not None and not _compat.is_tracing(attention_mask):
        q_offset = int(q_offset)
        starts = _left_padding(attention_mask, batch_size, kv_offset, q_offset + q_length)
    if window is None or (attention_mask is not None and starts is None):
        return _compat.sdpa_mask(*arguments, **{**options, "allow_is_causal_skip": False})
    # Gemma 4's layers that share keys may be given only the last queries, which no mask at all would misplace.
    is_whole = q_length == kv_length and not getattr(options["config"], "num_kv_shared_layers", 0)
    if unchanged and is_whole and not any(starts or ()) and (window == 0 or window >= kv_length):
        return None  # if attention falls back, as in training, sdpa keeps its fast path
    return make_spans(batch_size, starts, q_offset + (q_length - kv_offset), window, options.get("device", "cpu"))
