"""The race's groups by name, and its JSON files."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ex_kernels.bench.command import Refusal
from ex_kernels.bench.report import Report, Row

TITLES = {
    "moe": "Expert layer",
    "moe-fp16": "Expert layer, float16",
    "moe-skewed": "Expert layer, skewed routing",
    "moe-odd": "Expert layer, odd token counts",
    "moe-narrow": "Expert layer, narrow shards",
    "int4": "Expert layer, 4-bit",
    "formats": "Expert layer, other formats",
    "route": "Routing",
    "hgemm": "Dense GEMM",
    "hgemm-linear": "Dense GEMM, nn.Linear layout",
    "linear": "Linear layer",
    "linear4": "Linear layer, 4-bit",
    "decode": "Decode attention",
    "decode-odd": "Decode attention, odd batches",
    "cache8": "Decode attention, 8-bit cache",
    "prefill": "Prefill attention",
    "prefill-paged": "Prefill attention, paged",
    "attention-uneven": "Attention, uneven batches",
    "latent": "Latent attention",
    "latent-odd": "Latent attention, odd batches",
    "delta": "Gated delta rule",
    "norm": "RMS norm",
}


def peer_names(rows: Sequence[Row]) -> str:
    return ", ".join(dict.fromkeys(peer for row in rows for peer in row.peers))


def check_json_path(path: Path | None) -> None:
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise Refusal(f"--json has value {path}, but needs a file in a folder that exists")


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON", help="results of race.py, all from one setup")


def read(parser: argparse.ArgumentParser, paths: list[Path]) -> Report:
    """The files as one report, with the first one's ceilings. A row that is measured again takes its later result."""
    reports = []
    for path in paths:
        try:
            reports.append(Report.from_json(path.read_text()))
        except OSError as error:
            parser.error(f"cannot read {path}: {error.strerror}")
        except (ValueError, TypeError, KeyError) as error:
            parser.error(f"{path} is not a result of race.py ({error!r})")
        if not (reports[-1].rows and "vLLM" in reports[-1].setup):
            parser.error(f"{path} is not a result of race.py (it has no row against vLLM)")
        first, last = reports[0].setup, reports[-1].setup
        if differing := [label for label in first | last if first.get(label) != last.get(label)]:
            parser.error(f"{path} and {paths[0]} come from different setups: they differ in {', '.join(differing)}")
    rows = {(row.group, row.case): row for report in reports for row in report.rows}
    if unknown := {group for group, _ in rows} - set(TITLES):
        parser.error(f"the results have groups that race.py does not: {', '.join(sorted(unknown))}")
    reports[0].rows = sorted(rows.values(), key=lambda row: list(TITLES).index(row.group))
    return reports[0]
