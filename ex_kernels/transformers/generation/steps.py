"""Decode steps, as one graph for each stretch of layers.

Positions, lengths, slots and random numbers do not depend on the tokens. So the host plans them for a block of steps,
and one small kernel before each step joins the last tokens to the plan's next row. A graph advances nothing itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ex_kernels.transformers.common import note
from ex_kernels.transformers.generation.capture import Recorder
from ex_kernels.transformers.generation.context import Context, length_bound
from ex_kernels.transformers.generation.pages import PagedPast, count_pages, find_slots, power_of_two
from ex_kernels.transformers.generation.stretches import map_tensors, moved
from ex_kernels.transformers.generation.transfers import upload
from ex_kernels.transformers.layers.batch import Batch, Residual

BLOCK_STEPS = 256
# A step's inputs are int64 [field, row]. The uniform numbers are float32, and each window has a field of slots.
_IDS, _POSITIONS, _LENGTHS, _STATE_IDS, _UNIFORM, _SLOTS = range(6)


def padded_rows(count: int) -> int:
    """The batch size of the graph that serves `count` sequences."""
    return power_of_two(count) if count <= 16 else -(-count // 16) * 16


def _uniform(inputs: Tensor) -> Tensor:
    return inputs[..., _UNIFORM, :].view(torch.float32)[..., : inputs.shape[-1]]


def plan_steps(positions: Tensor, state_ids: Tensor, tables: Sequence[Tensor], rows: int) -> Tensor:
    """`[step, field, row]` on the host, for `positions [step, sequence]`. Rows of padding read and write nothing."""
    steps, count = positions.shape
    plan = torch.zeros(steps, _SLOTS + len(tables), rows, dtype=torch.int64, device="cpu")
    plan[:, _STATE_IDS] = plan[:, _SLOTS:] = -1
    real = plan[:, :, :count]
    real[:, _POSITIONS], real[:, _LENGTHS], real[:, _STATE_IDS] = positions, positions + 1, state_ids
    for field, entries in enumerate(tables, _SLOTS):
        real[:, field] = find_slots(entries, torch.arange(count, device="cpu"), positions)
    return plan


class _Inputs:
    """All that a step reads on one device, at fixed addresses."""

    def __init__(self, context: Context, rows: int, bound: int, device: torch.device) -> None:
        windows = list(context.cache.tables)
        self.fields = fields = torch.zeros(_SLOTS + len(windows), rows, dtype=torch.int64, device=device)
        self.flat = fields.view(-1)
        self.tables = {
            window: torch.zeros(rows, count_pages(bound), dtype=torch.int32, device=device) for window in windows
        }
        slots = dict(zip(windows, fields[_SLOTS:], strict=True))
        past = PagedPast(context.cache, slots, self.tables, fields[_LENGTHS], None, bound, fields[_STATE_IDS])
        angles = context.angles.kept(bound, device, context.workspace)
        self.batch = Batch(torch.arange(rows + 1, device=device), 1, fields[_POSITIONS], angles, past)


class _Graph:
    """One stretch. It reads its own copy of the residual that the stretch before it left."""

    def __init__(self, recorder: Recorder, call: Callable[[Residual | None], Any], like: Residual | None) -> None:
        self._input = None if like is None else map_tensors(lambda part: part.new_empty(part.shape), like)
        self._replay, self._output = recorder.capture(partial(call, self._input))

    def __call__(self, residual: Residual | None) -> Any:
        for ours, given in zip(self._input or (), residual or (), strict=True):
            if isinstance(ours, Tensor) and isinstance(given, Tensor):
                ours.copy_(given)
        self._replay()
        return self._output


class _Step:
    """A step for one batch size, bound on the lengths and kind of sampling."""

    def __init__(self, context: Context, rows: int, bound: int) -> None:
        self.inputs = {device: _Inputs(context, rows, bound, device) for device in context.devices}
        self._graphs: dict[int, _Graph] = {}

    def load_tables(self, tables: Sequence[Tensor]) -> None:
        for device, inputs in self.inputs.items():
            for kept, entries in zip(inputs.tables.values(), tables, strict=True):
                kept[: len(entries), : entries.shape[1]] = upload(entries, device)

    def load(self, tokens: Tensor, plan: Tensor, tables: Sequence[Tensor]) -> None:
        """All the inputs of one step. `tokens` lies with the embeddings, and the others on the host."""
        self.load_tables(tables)
        for device, inputs in self.inputs.items():
            inputs.fields.copy_(upload(plan, device))
        self.inputs[tokens.device].fields[_IDS, : len(tokens)] = tokens

    def _run_stretch(self, context: Context, number: int, residual: Residual | None) -> Any:
        stretch = context.stretches[number]
        inputs = self.inputs[stretch.device]
        residual = stretch.run(context.decoder, inputs.fields[_IDS] if residual is None else residual, inputs.batch)
        if number + 1 < len(context.stretches):
            return residual
        logits = context.decoder.logits(residual)
        return logits, context.sampler.choose(logits, _uniform(inputs.fields))

    def __call__(self, context: Context, captures: bool) -> tuple[Tensor, Tensor]:
        """The logits and the tokens, which the next step may overwrite. The first run is also the graphs' warm-up."""
        result: Any = None
        for number, stretch in enumerate(context.stretches):
            if number in self._graphs:
                result = self._graphs[number](result)
                continue
            source = None if result is None else moved(result, stretch.device)
            call, workspace = partial(self._run_stretch, context, number), context.workspace
            result = call(source)
            if captures and not workspace.spoiled:
                try:
                    self._graphs[number] = _Graph(workspace.recorder(stretch.device), call, source)
                except RuntimeError as error:  # such as from another thread that waited for the whole GPU
                    workspace.spoiled = True
                    reason = str(error).partition("\n")[0]
                    note(f"ex_kernels ends a call of generate without a graph, because its capture failed: {reason}")
        return result


def find_step(context: Context, rows: int, bound: int) -> _Step:
    key, kept = (rows, bound, context.angles.name(bound), context.sampler), context.workspace.steps
    if key not in kept:
        kept[key] = _Step(context, rows, bound)
    return kept[key]


class Steps:
    """Up to `limit` steps of one call, for sequences that start with these lengths."""

    def __init__(self, context: Context, lengths: Sequence[int], limit: int, rows: int, captures: bool) -> None:
        self._context, self._lengths, self._left = context, list(lengths), limit
        self._rows, self._captures = rows, captures
        self._planned = self._next = 0

    def _plan(self, steps: int, tables: Sequence[Tensor]) -> Tensor:
        count = len(self._lengths)
        positions = torch.tensor(self._lengths, device="cpu") + torch.arange(steps, device="cpu")[:, None]
        plan = plan_steps(positions, torch.arange(count, device="cpu"), tables, self._rows)
        _uniform(plan)[:, :count] = self._context.sampler.draw(steps, count)
        return plan.flatten(1)[:, count:].contiguous()

    def _begin_block(self) -> None:
        context, steps = self._context, min(self._left, BLOCK_STEPS)
        cache, workspace, ends = context.cache, context.workspace, [length + steps for length in self._lengths]
        cache.reserve(self._lengths, ends)
        workspace.follow_cache(cache)
        if self._captures and not self._planned:  # it takes milliseconds, in which the GPU runs the prefill
            workspace.follow_model(context.decoder.fingerprint())
        self._step = find_step(context, self._rows, length_bound(max(ends)))
        tables = [table.entries(count_pages(max(ends))) for table in cache.tables.values()]
        plan = self._plan(steps, tables)
        self._plans = {device: upload(plan, device) for device in self._step.inputs}
        self._step.load_tables(tables)
        self._lengths, self._left, self._planned, self._next = ends, self._left - steps, steps, 0

    def run(self, tokens: Tensor, frozen: Tensor | None) -> tuple[Tensor, Tensor]:
        """Feeds `tokens`, and gives the next logits and tokens. If `frozen` is true, the delta rule's states stay."""
        if self._next == self._planned:
            self._begin_block()
        count = len(tokens)
        for number, (device, inputs) in enumerate(self._step.inputs.items()):
            row = self._plans[device][self._next]
            if number == 0:
                torch.cat([tokens.to(device), row], out=inputs.flat)
            else:
                inputs.flat[count:] = row
            if frozen is not None:
                inputs.fields[_STATE_IDS].masked_fill_(frozen.to(device), -1)
        self._next += 1
        logits, tokens = self._step(self._context, self._captures)
        return logits[:count], tokens[:count]
