"""Runs the prompts, packed without their padding, in pieces of a bounded number of tokens."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ex_kernels.transformers.generation.context import Context
from ex_kernels.transformers.generation.pages import PagedPast, count_pages, find_slots
from ex_kernels.transformers.generation.request import Prompts
from ex_kernels.transformers.generation.stretches import map_tensors, moved
from ex_kernels.transformers.generation.transfers import upload
from ex_kernels.transformers.layers.batch import Batch, Residual

MIN_PIECE, USUAL_PIECE, MAX_PIECE = 512, 2048, 8192
_SCRATCH_BYTES = 128  # for each token and hidden column: twice what eight experts a token take


def _fitting_tokens(device: torch.device, wanted: int, token_bytes: int) -> int:
    if device.type != "cuda":
        return USUAL_PIECE
    free, _ = torch.cuda.mem_get_info(device)
    if free < wanted * token_bytes:
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free // token_bytes


def piece_size(tokens: int, hidden_size: int, devices: Collection[torch.device]) -> int:
    """The largest power of two whose scratch fits in the free memory."""
    if tokens <= MIN_PIECE:
        return MIN_PIECE
    wanted = min(2 * tokens, MAX_PIECE)
    fitting = min(_fitting_tokens(device, wanted, _SCRATCH_BYTES * hidden_size) for device in devices)
    return min(1 << (max(fitting, MIN_PIECE).bit_length() - 1), MAX_PIECE)


class _Span(NamedTuple):
    """One sequence's positions in a piece."""

    sequence: int
    start: int
    end: int


def _pieces(starts: Sequence[int], ends: Sequence[int], size: int) -> Iterator[list[_Span]]:
    piece, room = [], size
    for sequence, (start, end) in enumerate(zip(starts, ends, strict=True)):
        while start < end:
            taken = min(end - start, room)
            piece.append(_Span(sequence, start, start + taken))
            start, room = start + taken, room - taken
            if room == 0:
                yield piece
                piece, room = [], size
    if piece:
        yield piece


def _describe(context: Context, prompts: Prompts, spans: list[_Span]) -> list[Tensor]:
    """On the host, in the order in which `_run_piece` names them."""
    lengths, counts = prompts.lengths, [end - start for _, start, end in spans]
    sequences, ends = [span.sequence for span in spans], [span.end for span in spans]
    offsets = [0, *accumulate(counts)]
    lists = offsets, ends, [0, *accumulate(ends)], sequences
    by_sequence = [torch.tensor(values, dtype=torch.int64, device="cpu") for values in lists]

    ids = torch.cat([prompts.new[row, start - lengths[row] :][: end - start] for row, start, end in spans])
    positions = torch.cat([torch.arange(start, end, device="cpu") for _, start, end in spans])
    owners = torch.cat([torch.full((count,), owner, device="cpu") for owner, count in enumerate(counts)])
    rows = slice(sequences[0], sequences[-1] + 1)
    tables = [table.entries(count_pages(max(ends)), rows) for table in context.cache.tables.values()]
    slots = [find_slots(entries, owners, positions) for entries in tables]
    return [ids, positions, *by_sequence, *slots, *tables]


def _run_piece(
    context: Context, prompts: Prompts, spans: list[_Span], angles: dict[torch.device, dict[str, Tensor]]
) -> Tensor | None:
    """The logits of the sequences that end in it."""
    decoder, cache = context.decoder, context.cache
    described = _describe(context, prompts, spans)
    joined, sizes = torch.cat([part.flatten() for part in described]), [part.numel() for part in described]
    longest, longest_new = max(span.end for span in spans), max(span.end - span.start for span in spans)
    is_first = longest_new > 1 and not any(span.start for span in spans)
    residual: Residual | None = None
    for stretch in context.stretches:
        parts = upload(joined, stretch.device).split_with_sizes(sizes)
        ids, positions, offsets, lengths, key_offsets, state_ids, *rest = parts
        slots = dict(zip(cache.tables, rest, strict=False))
        tables = {window: part.view(len(spans), -1) for window, part in zip(slots, rest[len(slots) :], strict=True)}
        past = PagedPast(cache, slots, tables, lengths, key_offsets, longest, state_ids, is_first)
        source = ids if residual is None else moved(residual, stretch.device)
        residual = stretch.run(decoder, source, Batch(offsets, longest_new, positions, angles[stretch.device], past))
    assert residual is not None
    ended = sum(span.end == prompts.lengths[span.sequence] for span in spans)  # all but perhaps the last
    return decoder.logits(map_tensors(lambda rows: rows[:ended], residual)) if ended else None


def prefill(context: Context, prompts: Prompts, size: int) -> Tensor:
    """The logits of each sequence's last token."""
    done, logits = prompts.cached_lengths, []
    angles = {device: context.angles.of_prompts(device) for device in context.devices}
    for spans in _pieces(prompts.cached_lengths, prompts.lengths, size):
        starts = done.copy()
        for span in spans:
            done[span.sequence] = span.end
        context.cache.reserve(starts, done)
        if (ended := _run_piece(context, prompts, spans, angles)) is not None:
            logits.append(ended)
    return logits[0] if len(logits) == 1 else torch.cat(logits)
