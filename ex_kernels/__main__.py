"""The command line: `python -m ex_kernels COMMAND`."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

import torch

from ex_kernels import _info, verify
from ex_kernels._extension import asked_tier
from ex_kernels._model_options import add_chat_options, add_serve_options
from ex_kernels.bench.options import add_options as add_bench_options


def _device(text: str) -> torch.device:
    kind, _, index = text.partition(":")
    if text == "cpu":
        return torch.device(text)
    if kind != "cuda" or (text != kind and not index.isdecimal()):
        raise argparse.ArgumentTypeError(f"got {text!r}, but needs cpu, cuda or cuda:INDEX")
    if int(index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"got {text!r}, but torch finds {torch.cuda.device_count()} GPUs")
    return torch.device(kind, int(index or 0))


def _run_info(options: argparse.Namespace) -> int:
    print(_info.describe(options.device))
    return 0


def _run_verify(options: argparse.Namespace) -> int:
    print(_info.describe(options.device), end="\n\n", flush=True)
    if _info.torch_problem(options.device):
        print("FAILED: torch cannot use this GPU; see the problem above")
        return 1
    return 0 if verify.run(options.device) else 1


def _run_bench(options: argparse.Namespace) -> int:
    from ex_kernels.bench import command  # the other commands need none of it

    return command.run(options)


def _run_with_model(options: argparse.Namespace) -> int:
    try:
        if problem := _info.torch_problem(options.device):
            raise RuntimeError(problem)
        command = importlib.import_module(f"ex_kernels.transformers.commands.{options.command}")
        command.run(options)
    except KeyboardInterrupt:
        return 130
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        print(f"{options.command}: {error}", file=sys.stderr)
        return 1
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return the exit status."""
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument(
        "--device",
        type=_device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cpu, cuda or cuda:INDEX (default: %(default)s)",
    )
    parser = argparse.ArgumentParser(prog="python -m ex_kernels", description="GPU kernels for MoE inference.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, run, purpose in (
        ("info", _run_info, "print versions, built targets and the tier in use"),
        ("verify", _run_verify, "check every op against an independent answer; exit with 1 on a mismatch"),
        ("bench", _run_bench, "time each family of ops against PyTorch on this GPU"),
        ("chat", _run_with_model, "chat with a model in the terminal"),
        ("serve", _run_with_model, "serve a model through the OpenAI API"),
    ):
        commands.add_parser(name, parents=[shared], help=purpose, description=purpose).set_defaults(run=run)
    add_bench_options(commands.choices["bench"])
    add_chat_options(commands.choices["chat"])
    add_serve_options(commands.choices["serve"])
    options = parser.parse_args(arguments)
    try:
        asked_tier()
    except RuntimeError as error:
        parser.error(str(error))
    return options.run(options)


if __name__ == "__main__":
    sys.exit(main())
