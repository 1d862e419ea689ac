"""The flags of `chat` and `serve`. They are here so that the other commands never import transformers."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable

API_KEY_VARIABLE = "EX_KERNELS_API_KEY"


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            needs = f"{'a whole' if kind is int else 'a'} number from {least}{f' to {most}' if most < math.inf else ''}"
            raise argparse.ArgumentTypeError(f"got {text!r}, but needs {needs}")
        return value

    return read


def _size(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _budget(text: str) -> tuple[int | str, int | str]:
    device, _, size = text.partition("=")
    if not size or not (device.isdecimal() or device == "cpu"):
        raise argparse.ArgumentTypeError(f"got {text!r}, but needs a GPU's index or cpu, and a size, as in 0=12GiB")
    return _size(device), _size(size)


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    add = parser.add_argument_group("loading").add_argument
    add("--dtype", choices=["float16", "bfloat16", "float32"], help="default: one that suits the device")
    add("--quantize", metavar="FORMAT", help="round 16-bit weights to int4, int8, fp8, mxfp4 or nvfp4")
    add("--group-size", type=int, help="with --quantize")
    add("--expert-memory", type=_size, default="auto", metavar="SIZE", help="on the GPU, as in 8GiB (default: auto)")
    add("--cache-dtype", choices=["fp8"], help="hold keys and values in 8 bits")
    add("--device-map", choices=["auto", "balanced", "balanced_low_0", "sequential"], help="use several GPUs")
    add("--max-memory", type=_budget, action="append", metavar="GPU=SIZE", help="with --device-map; once for each GPU")
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--cache-dir", help="where downloads are kept")
    add("--token", help="for the Hub (default: $HF_TOKEN, or the stored login)")
    add("--local-files-only", action="store_true", help="download nothing")
    add("--context-length", type=_number(int, 2), metavar="TOKENS", help="prompt and answer (default: the model's)")


def add_chat_options(parser: argparse.ArgumentParser) -> None:
    _add_model_options(parser)
    add = parser.add_argument_group("answers").add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--max-new-tokens", type=_number(int, 1), metavar="TOKENS", help="default: the rest of the context")
    add("--temperature", type=_number(float, 0, 2), help="0 is greedy (default: the model's)")
    add("--top-p", type=_number(float, 0, 1), help="default: the model's")


def add_serve_options(parser: argparse.ArgumentParser) -> None:
    _add_model_options(parser)
    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=_number(int, 0, 65535), default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"the bearer token that clients must send (default: ${API_KEY_VARIABLE})")
    add("--name", help="what clients call the model (default: the model as it is given here)")
    add("--max-request-bytes", type=_number(int, 1), default=4 * 2**20, metavar="BYTES", help="default: %(default)s")
    add("--no-batching", action="store_true", help="take requests in turn")
