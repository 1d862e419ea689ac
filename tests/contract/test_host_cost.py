"""What a call costs the host."""

import time

import pytest
import torch

import ex_kernels
from cases.moe import FORWARD
from support import tier

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "function", [torch.ops.ex.fused_moe_forward, ex_kernels.fused_moe_forward], ids=["op", "function"]
)
def test_one_token_costs_under_30_us(cuda, function):
    if tier(cuda) == "torch":
        pytest.skip("the budget is the kernels'")
    named = FORWARD.seeded(cuda, size=1)
    arguments = [named[name] for name in ("hidden", "router_logits", "w13", "w2", "topk", "num_experts")]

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
