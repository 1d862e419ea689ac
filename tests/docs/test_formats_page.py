"""docs/formats.md is true: its example runs, and it gives each op's arguments."""

import re
from pathlib import Path

from cases.quant import CASES

DOCS = Path(__file__).parents[2] / "docs"
OPERANDS = ("format", "codes", "scales", "zeros", "global_scales")


def test_the_example_runs():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "formats.md").read_text(), re.DOTALL)), names)
    assert (names["projected"].shape, names["output"].shape) == ((5, 512), (5, 256))


def test_every_op_is_listed_with_its_arguments():
    pages = re.sub(r"\*, |=[^,)\n]+", "", (DOCS / "formats.md").read_text() + (DOCS / "ops.md").read_text())
    for short, prefix in (("WEIGHT", ""), ("W13", "w13_"), ("W2", "w2_")):
        pages = pages.replace(short, ", ".join(prefix + name for name in OPERANDS))
    for case in CASES:
        assert f"`{case.name}({', '.join(argument.name for argument in case.overload._schema.arguments)})`" in pages
