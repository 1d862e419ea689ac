"""Builds, checks and times cases, one at a time."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ex_kernels import _info
from ex_kernels.bench.case import Calls, Case, Plan, Unsuitable
from ex_kernels.bench.inputs import Source
from ex_kernels.bench.report import OURS, Report, Row, progress_line
from ex_kernels.bench.timing import Lap, Stopwatch, as_tensors

# Of a row's norm. Entrants round at different steps; a wrong row, or one of zeros, is off by about 1.
TOLERANCE = 0.03


def mismatch(outputs: Sequence[Tensor], answers: Sequence[Tensor]) -> str:
    """How the outputs differ from the answers; empty if they agree."""
    for output, answer in zip(outputs, answers, strict=True):
        if output.numel() != answer.numel():
            return f"has shape {list(output.shape)}, but the answer has {list(answer.shape)}"
        output = output.reshape(answer.shape)
        if answer.is_floating_point():
            exact = answer.float()
            right = (output - exact).norm(dim=-1) <= TOLERANCE * exact.norm(dim=-1)
        else:
            right = (output == answer).all(dim=-1)
        if not right.all():
            return f"differs from the answer in {int((~right).sum())} of {right.numel()} rows"
    return ""


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:300]


def _prepare(stopwatch: Stopwatch, calls: Calls, eager: bool) -> tuple[Lap, tuple[Tensor, ...]]:
    """Outside a graph, if the portable tier refuses to capture the calls or would capture a slower kernel."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".* in a CUDA graph the portable tier")
            return stopwatch.prepare(calls, eager)
    except (RuntimeError, RuntimeWarning) as error:
        if "in a CUDA graph" not in str(error):
            raise
    return stopwatch.prepare(calls, eager=True)


def _checked_laps(case: Case, stopwatch: Stopwatch) -> tuple[dict[str, Lap], list[str]]:
    """The laps of the entrants that are right, and what is wrong with the others."""
    answers = as_tensors(case.answer()) if case.answer else None
    laps, failures = {}, []
    for name, calls in {**case.peers, OURS: case.ours}.items():
        try:
            lap, outputs = _prepare(stopwatch, calls, case.eager)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # peers raise errors of their own kinds, and one must not hide the other rows
            failures.append(f"{name} raised {_first_line(error)}")
            continue
        answers = answers or outputs
        if (name == OURS or case.check_peers) and (difference := mismatch(outputs, answers)):
            failures.append(f"{name} {difference}")
        else:
            laps[name] = lap
    return laps, failures


class Runner:
    """Collects rows in `report`. The device must be the current one."""

    def __init__(self, device: torch.device, settings: Mapping[str, str]) -> None:
        torch.manual_seed(0)
        self._source = Source(device)
        self._stopwatch = Stopwatch(self._source)
        self._ceilings = self._stopwatch.ceilings()
        described = (line.partition(" ") for line in _info.describe(device).splitlines())
        setup = {label: text.strip() for label, _, text in described if label != "serves"} | dict(settings)
        self.report = Report(torch.cuda.get_device_name(device), setup, *self._ceilings)

    def run(self, groups: Mapping[str, Sequence[Plan]]) -> Iterator[str]:
        """Measure every plan, and yield a line of progress after each."""
        total = sum(map(len, groups.values()))
        for group, plans in groups.items():
            for plan in plans:
                self.report.rows.append(self._row(group, plan))
                yield f"[{len(self.report.rows)}/{total}] {progress_line(self.report.rows[-1])}"
            self._source.release()

    @torch.inference_mode()
    def _row(self, group: str, plan: Plan) -> Row:
        try:
            case = plan.build(self._source)
            laps, failures = _checked_laps(case, self._stopwatch)
            times = self._stopwatch.microseconds(laps)
        except torch.cuda.OutOfMemoryError:
            return Row(group, plan.name, skipped="it does not fit in the GPU's free memory")
        except Unsuitable as reason:
            return Row(group, plan.name, skipped=str(reason))
        except RuntimeError as error:
            return Row(group, plan.name, failed=_first_line(error))
        floor = self._ceilings.floor_us(case.bytes, case.flop)
        return Row(group, plan.name, case.bytes, case.flop, floor, times, failed="; ".join(failures))
