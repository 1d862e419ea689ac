"""What was written for a release, or by it, keeps working. record_release.py makes the records."""

import json
import sys
from pathlib import Path

import interface
import pytest
import torch
from safetensors.torch import load_file

from ex_kernels import Int4Weight, QuantizedWeight
from support import assert_same_bits

RELEASED = Path(__file__).parent / "released"
PARTS = [
    pytest.param(part, entries, id=f"{path.parent.name}-{part}")
    for path in sorted(RELEASED.glob("*/interface.json"))
    for part, entries in json.loads(path.read_text()).items()
]


def each_file(pattern):
    return pytest.mark.parametrize("path", sorted(RELEASED.glob(pattern)), ids=lambda p: f"{p.parent.name}-{p.stem}")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs typing.get_overloads")
@pytest.mark.parametrize(("part", "released"), PARTS)
def test_the_interface_only_grows(part, released):
    if part in ("ex_kernels.transformers", "scripts"):
        pytest.importorskip("transformers")
    assert interface.breaks(released, interface.describe(part, Path(__file__).parents[2])) == []


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ("a b c=1 * d=2 e=3", False),
        ("a b c=1 new=0 * e=3 newer=0 d=2", False),
        ("a b c=1 d=2 * e=3 **rest", False),
        ("a c=1 * d=2 e=3", True),
        ("a renamed c=1 * d=2 e=3", True),
        ("b a c=1 * d=2 e=3", True),
        ("a b new=0 c=1 * d=2 e=3", True),
        ("a b c=5 * d=2 e=3", True),
        ("a b * c=1 d=2 e=3", True),
        ("a b c=1 * d=5 e=3", True),
        ("a b c=1 * d=2", True),
        ("a b c=1 * d=2 e=3 required", True),
    ],
)
def test_what_counts_as_a_break(now, breaks):
    released = {"f": ["a", "b", "c=1", "*", "d=2", "e=3"]}
    assert bool(interface.breaks(released, {"f": now.split(), "new": ["x"]})) == breaks
    assert interface.breaks(released, {"g": released["f"]}) == ["f is gone"]


@each_file("*/weight_*.safetensors")
@pytest.mark.parametrize("way", ["safetensors", "pickle", "weights_only"])
def test_a_stored_weight_opens(path, way):
    stored = load_file(path)
    kind = QuantizedWeight if any(key.startswith("weight.format_") for key in stored) else Int4Weight
    if way == "safetensors":
        weight = kind.from_state_dict(stored, "weight.")
    elif way == "weights_only" and not hasattr(torch.serialization, "add_safe_globals"):
        pytest.skip("needs torch 2.4")
    else:
        weight = torch.load(path.with_suffix(".pt"), weights_only=way == "weights_only")
    assert isinstance(weight, kind)
    assert_same_bits(weight.dequantize(), stored["values"])
    assert_same_bits([weight.codes, weight.scales], [stored["weight.codes"], stored["weight.scales"]])
    if "weight.zeros" in stored:
        assert_same_bits(weight.zeros, stored["weight.zeros"])
    else:
        assert weight.zeros is None


@each_file("*/model_*.pt")
def test_a_stored_4_bit_model_gives_its_logits(path):
    transformers = pytest.importorskip("transformers")
    from ex_kernels.transformers import patch

    record = torch.load(path, weights_only=True)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**record["settings"]))
    patch(model.eval(), int4=True, group_size=32).load_state_dict(record["state_dict"])
    with torch.inference_mode():
        torch.testing.assert_close(model(record["ids"]).logits, record["logits"], rtol=0, atol=1e-3)
