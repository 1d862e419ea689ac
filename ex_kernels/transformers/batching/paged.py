"""Runs a batch on our layers and paged cache. One that has a token for each request is the decode loop's step."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ex_kernels.transformers.batching.seats import Span
from ex_kernels.transformers.generation import steps
from ex_kernels.transformers.generation.context import Angles, Context, length_bound
from ex_kernels.transformers.generation.pages import PagedCache, PagedPast, count_pages, find_slots
from ex_kernels.transformers.generation.sampler import Sampler, Sampling
from ex_kernels.transformers.generation.stretches import find_stretches, map_tensors, moved
from ex_kernels.transformers.generation.transfers import upload
from ex_kernels.transformers.generation.workspace import Workspaces, cache_shapes, kept_bytes
from ex_kernels.transformers.layers.batch import Batch, Residual
from ex_kernels.transformers.layers.decoder import Decoder


def _on_host(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


class PagedRunner:
    """It borrows one of the model's workspaces, from its first batch until it is closed."""

    def __init__(self, decoder: Decoder, angles: Angles, workspaces: Workspaces, seats: int, captures: bool) -> None:
        self._decoder, self._angles, self._captures = decoder, angles, captures
        self._workspaces = workspaces if captures else Workspaces()
        self._lengths = [0] * seats
        self._loan = contextlib.ExitStack()
        self._context: Context | None = None
        self.device = decoder.embed_device

    def _borrow(self) -> Context:
        decoder, stretches = self._decoder, find_stretches(self._decoder)
        devices = list(dict.fromkeys(stretch.device for stretch in stretches))
        limit = kept_bytes(devices)
        workspace = self._loan.enter_context(self._workspaces.borrow(cache_shapes(decoder), devices, limit))
        cache = workspace.cache = workspace.cache or PagedCache(decoder.layers, decoder.dtype, limit)
        if self._captures:
            workspace.follow_model(decoder.fingerprint())
        if "greedy" not in workspace.samplers:  # it has no settings, so it serves any number of rows
            workspace.samplers["greedy"] = Sampler(Sampling(), 0, decoder.vocab_size, decoder.head_device)
        return Context(decoder, stretches, self._angles, workspace, cache, workspace.samplers["greedy"])

    def begin(self, lengths: Sequence[int], growth: int) -> None:
        """Empties the cache, and sizes it for sequences of these lengths, so that it seldom moves under its graphs."""
        self._context = self._context or self._borrow()
        self._context.cache.begin([*lengths, *[0] * (len(self._lengths) - len(lengths))], growth, ())

    def release(self, seat: int) -> None:
        self._lengths[seat] = 0
        if self._context is not None:
            for table in self._context.cache.tables.values():
                table.release(seat)

    def close(self, failed: bool) -> None:
        if failed and self._context is not None:
            self._context.workspace.spoiled = True
        self._context = None
        self._loan.close()

    def __call__(self, spans: Sequence[Span], carried: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The logits of the spans that choose, and perhaps the largest. `carried` is the first spans' tokens."""
        context = self._context
        assert context is not None
        starts = self._lengths.copy()
        for span in spans:
            self._lengths[span.seat] = span.end
        context.cache.reserve(starts, self._lengths)
        context.workspace.follow_cache(context.cache)
        longest, seats = max(span.end for span in spans), [span.seat for span in spans]
        tables = [table.entries(count_pages(longest), seats) for table in context.cache.tables.values()]
        run = self._step if len(carried) == len(spans) else self._mixed
        return run(context, spans, carried, tables, longest)

    def _step(
        self, context: Context, spans: Sequence[Span], carried: Tensor, tables: list[Tensor], longest: int
    ) -> tuple[Tensor | None, Tensor | None]:
        count = len(spans)
        rows = steps.padded_rows(count) if self._captures else count
        context.workspace.limit_steps()
        step = steps.find_step(context, rows, length_bound(longest))
        positions, seats = _on_host([span.start for span in spans]), _on_host([span.seat for span in spans])
        step.load(carried, steps.plan_steps(positions[None], seats, tables, rows)[0], tables)
        logits, largest = step(context, self._captures)
        return logits[:count], largest[:count]

    def _mixed(
        self, context: Context, spans: Sequence[Span], carried: Tensor, tables: list[Tensor], longest: int
    ) -> tuple[Tensor | None, Tensor | None]:
        decoder, cache = context.decoder, context.cache
        described = _describe(spans, tables)
        joined, sizes = torch.cat([part.flatten() for part in described]), [part.numel() for part in described]
        longest_new = max(span.end - span.start for span in spans)
        is_first = longest_new > 1 and not any(span.start for span in spans)
        residual: Residual | None = None
        for stretch in context.stretches:
            parts = upload(joined, stretch.device).split_with_sizes(sizes)
            ids, positions, offsets, lengths, key_offsets, seats, choosing, *rest = parts
            slots = dict(zip(cache.tables, rest, strict=False))
            entries = {
                window: part.view(len(spans), -1) for window, part in zip(slots, rest[len(slots) :], strict=True)
            }
            past = PagedPast(cache, slots, entries, lengths, key_offsets, longest, seats, is_first)
            angles = context.angles.kept(length_bound(longest), stretch.device, context.workspace)
            if residual is None:
                ids[: len(carried)] = carried
            source = ids if residual is None else moved(residual, stretch.device)
            residual = stretch.run(decoder, source, Batch(offsets, longest_new, positions, angles, past))
        assert residual is not None
        if len(choosing) == 0:
            return None, None
        return decoder.logits(map_tensors(lambda rows: rows.index_select(0, choosing), residual)), None


def _describe(spans: Sequence[Span], tables: list[Tensor]) -> list[Tensor]:
    """On the host, in the order in which `_mixed` names them."""
    counts, ends = [span.end - span.start for span in spans], [span.end for span in spans]
    offsets = [0, *accumulate(counts)]
    ids = [token for span in spans for token in span.ids or (0,)]
    choosing = [number for number, span in enumerate(spans) if span.chooses]
    owners = torch.repeat_interleave(_on_host(counts))
    shifts = _on_host([end - offset for end, offset in zip(ends, offsets[1:], strict=True)])
    positions = torch.arange(len(ids), device="cpu") + shifts[owners]
    by_span = map(_on_host, (offsets, ends, [0, *accumulate(ends)], [span.seat for span in spans], choosing))
    return [
        _on_host(ids),
        positions,
        *by_span,
        *(find_slots(entries, owners, positions) for entries in tables),
        *tables,
    ]
