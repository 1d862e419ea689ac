"""What a call costs the host."""

import time

import pytest
import torch

import ex_kernels
from cases.moe import FORWARD
from support import Maker, tier

pytestmark = pytest.mark.slow


def assert_under_30_us(device, function, *arguments):
    if tier(device) in ("torch", "portable"):
        pytest.skip("the budget is that of the C++ bindings")

    def microseconds(calls=100):  # too few to fill the launch queue, so the host never waits for the GPU
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function(*arguments)
        return (time.perf_counter() - start) * 1e6 / calls

    with torch.inference_mode():
        best = min(microseconds() for _ in range(30))
    print(f"{best:.1f} us a call")
    assert best <= 30


@pytest.mark.parametrize(
    "function", [torch.ops.ex.fused_moe_forward, ex_kernels.fused_moe_forward], ids=["op", "function"]
)
def test_one_token_costs_under_30_us(cuda, function):
    named = FORWARD.seeded(cuda, size=1)
    arguments = [named[name] for name in ("hidden", "router_logits", "w13", "w2", "topk", "num_experts")]
    assert_under_30_us(cuda, function, *arguments)


def test_one_row_of_a_packed_linear_costs_under_30_us(cuda):
    make = Maker(cuda)
    assert_under_30_us(cuda, ex_kernels.linear, make.normal(1, 64), ex_kernels.quantize(make.normal(64, 64), "nvfp4"))
