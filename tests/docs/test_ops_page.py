"""docs/ops.md is true: its examples run, and it names every op of its families."""

import re
from pathlib import Path

import torch

import ex_kernels
from cases import grouped_routing, moe

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"


def test_examples_run():
    names = {}
    torch.manual_seed(0)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), names)
    assert names["out"].shape == names["stepwise"].shape == names["hidden"].shape


def test_example_of_alignment():
    buffers = [torch.empty(length, dtype=torch.int32) for length in (7, 3, 1)]
    ex_kernels.moe_align_block_size(torch.tensor([[2, 0], [2, 2]]), 3, 2, *buffers)
    assert " | ".join(f"`{buffer.tolist()}`" for buffer in buffers) in PAGE.read_text()


def test_every_op_is_listed_with_its_arguments():
    page = re.sub(r"!|\*, |=[^,)\n]+", "", PAGE.read_text())
    for case in (*moe.CASES, *grouped_routing.CASES):
        assert f"`{case.name}({', '.join(argument.name for argument in case.overload._schema.arguments)})`" in page
