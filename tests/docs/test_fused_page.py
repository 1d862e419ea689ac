"""docs/fused.md is true: its example runs, and it gives each function's arguments."""

import inspect
import re
from pathlib import Path

import ex_kernels

PAGE = (Path(__file__).parents[2] / "docs" / "fused.md").read_text()
PARTS = ("weight", "scales", "zeros", "global_scales", "bias")


def test_example_runs():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names)
    assert names["block_output"].shape == names["residual"].shape


def test_every_function_is_listed_with_its_arguments():
    page = re.sub(r"\*, |=[^,)\n]+", "", PAGE)
    page = re.sub(
        r"\bW(\d?)(?=[,)])", lambda w: ", ".join((f"w{w[1]}_" if w[1] else "") + part for part in PARTS), page
    )
    for name in ("residual_norm", "norm_linear", "gated_linear", "fused_norm_linear", "fused_gated_linear"):
        assert f"`{name}({', '.join(inspect.signature(getattr(ex_kernels, name)).parameters)})`" in page
