"""The families' pages are true: their examples run, and they give each op's arguments."""

import re
from pathlib import Path

import pytest

from cases import attention, expert_cache, latent, linear_attention, norm, rotary_cache, sampling

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("attention.md", attention.CASES),
        ("host_experts.md", expert_cache.CASES),
        ("latent.md", latent.CASES),
        ("linear_attention.md", linear_attention.CASES),
        ("norm.md", norm.CASES + rotary_cache.CASES),
        ("sampling.md", sampling.CASES),
    ],
)
def test_page(name, cases):
    page = (DOCS / name).read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    bare = re.sub(r"!|\*, |=[^,)\n]+", "", page)
    for case in cases:
        assert f"`{case.name}({', '.join(argument.name for argument in case.overload._schema.arguments)})`" in bare
