"""gated_rms_norm against float64."""

import pytest
import torch

import ex_kernels
from support import FLOATS, Maker, assert_rows_close, assert_same_bits

EPS = 1e-6


def exact(x, gate, weight):
    x, gate = x.double(), gate.double()
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * weight.double() * gate * gate.sigmoid()


def gated(x, gate, weight):
    out = torch.full(x.shape, torch.nan, dtype=x.dtype, device=x.device)
    ex_kernels.gated_rms_norm(out, x, gate, weight, EPS)
    return out


def check(x, gate, weight):
    assert_rows_close(gated(x, gate, weight), exact(x, gate, weight), floor=1.0 if x.dtype == torch.float32 else 0.1)


@pytest.mark.sanitize
@pytest.mark.parametrize("weight_dtype", FLOATS, ids=str)
def test_widths_and_dtypes(device, dtype, weight_dtype):
    make = Maker(device, dtype)
    for rows, width in ((37, 128), (5, 7), (3, 4104), (2, 20000)):
        check(make.normal(rows, width, scale=3), make.normal(rows, width), make.normal(width, dtype=weight_dtype))


def test_a_gate_that_is_cut_from_a_projection(make):
    x, projection = make.normal(2, 5, 3, 128), make.normal(2, 6, 7, 128)
    for gate in (projection[:, :5, 4:], projection.flatten(0, 1)[:10, 4:].view_as(x)):
        check(x, gate, make.normal(128))


def test_the_result_is_rounded_once(make):
    inputs = make.normal(64, 512), make.normal(64, 512), make.normal(512)
    assert (gated(*inputs) != exact(*inputs).half()).float().mean() < 0.01  # two roundings change one in four


def test_extreme_gates(make):
    gate = make.floats([-60000, -9, 0, 20, 6000])[:, None].repeat(1, 64)
    check(make.normal(5, 64), gate, make.full(1, 64))


@pytest.mark.parametrize("width", [128, 1001])
def test_in_place(make, width):
    x, gate, weight = make.normal(9, width), make.normal(9, width), make.normal(width)
    for place in range(2):
        inputs = x.clone(), gate.clone()
        ex_kernels.gated_rms_norm(inputs[place], *inputs, weight, EPS)
        assert_same_bits(inputs[place], gated(x, gate, weight))
