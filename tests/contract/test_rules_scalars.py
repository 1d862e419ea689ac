"""Every number that an op takes is either refused by name, or means what it says however large it is."""

import math

import pytest
import torch

from cases import each_case
from support import assert_agree

NO_BOUND = {"limit": 0.0, "softcap": 0.0, "window_left": -1, "window_right": -1}
UPPER_BOUNDS = ("max_seq_len", "max_seqlen", "max_seqlen_q", "max_seqlen_k")
CACHE_SCALES = {("write_cache", "scale")} | {
    (op, name)
    for op in ("reshape_and_cache", "rotary_and_cache", "paged_attention", "flash_attn_prefill")
    for name in ("k_scale", "v_scale")
}


def scalars(case, kind):
    return [argument.name for argument in case.overload._schema.arguments if str(argument.type) == kind]


def assert_refused_or_unbounded(case, device, name, value):
    arguments = case.seeded(device) | {name: value}
    if value > 0 and (name in NO_BOUND or name in UPPER_BOUNDS) and (name, value) != ("softcap", math.inf):
        plain = case.seeded(device) | ({name: NO_BOUND[name]} if name in NO_BOUND else {})
        assert_agree(case.run(arguments), case.run(plain))
    else:
        with pytest.raises(RuntimeError, match=f"^{case.name}: ({name} has value|.* has shape)"):
            case.run(arguments)


@each_case
def test_floats_that_float32_cannot_hold(device, case):
    for name in scalars(case, "float"):
        for value in (math.nan, math.inf, -math.inf, 3.5e38, -3.5e38, 1e300):
            assert_refused_or_unbounded(case, device, name, value)


@each_case
def test_floats_that_float32_rounds_to_zero(device, case):
    for name in scalars(case, "float"):
        if (case.name, name) in CACHE_SCALES and name not in case.seeded("cpu"):
            continue  # a 16-bit cache takes only 1
        tiny, small = (
            [result.double() for result in case.run(case.seeded(device) | {name: value})] for value in (1e-300, 1e-15)
        )
        torch.testing.assert_close(tiny, small, rtol=1e-2, atol=1e-4, equal_nan=True)


@each_case
def test_ints_that_int32_cannot_hold(device, case):
    """Among them those that would wrap around to the valid value."""
    for name in scalars(case, "int"):
        valid = case.seeded("cpu").get(name, 1)
        for value in (-(2**63), valid - 2**32, valid + 2**32, 2**63 - 1):
            assert_refused_or_unbounded(case, device, name, value)
