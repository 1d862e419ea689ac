"""Ops follow the current stream and their tensors' device, can be captured, and repeat their bits."""

import pytest
import torch

from cases import each_case
from ex_kernels.portable import blas
from support import assert_agree, assert_same_bits, poison_free_memory, tier
from support.case import map_tensors, tensors_of
from support.graphs import capture
from support.producer import late_copy


def overwrite(arguments, others):
    for name, tensor in tensors_of(arguments).items():
        tensor.copy_(others[name])


def packed(arguments):
    """One buffer of bytes with all the tensors, and the arguments as views of it."""
    tensors = tensors_of(arguments)
    sizes = [tensor.nbytes // 256 * 256 + 256 for tensor in tensors.values()]
    buffer = torch.zeros(sum(sizes), dtype=torch.uint8, device="cuda")
    views = {
        name: part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        for (name, tensor), part in zip(tensors.items(), buffer.split(sizes), strict=True)
    }
    return buffer, arguments | views


@each_case
def test_same_inputs_same_bits(device, case):
    expected = case.run(case.seeded(device))
    for _ in range(3):
        case.run(case.seeded(device, seed=1))  # leaves other values in the freed scratch
        assert_same_bits(case.run(case.seeded(device)), expected)


@each_case
def test_graph_follows_new_inputs(cuda, case, monkeypatch):
    if tier(cuda) == "torch":
        pytest.skip("the torch tier may synchronise")
    if tier(cuda) == "portable" and case.name == "flash_attn_prefill":
        pytest.skip("the portable tier reads a prefill's lengths on the host")
    arguments = case.seeded(cuda)
    graph, results = capture(lambda: case.run(arguments))
    monkeypatch.setattr(blas, "takes_groups", lambda *_: False)  # as in the portable tier's graphs
    for seed in (1, 2):
        fresh = case.seeded(cuda, seed)
        overwrite(arguments, fresh)
        graph.replay()
        assert_same_bits(results, case.run(fresh))


@each_case
def test_side_stream_behind_a_slow_producer(cuda, case):
    arguments, fresh, stream = case.seeded(cuda), case.seeded(cuda, seed=1), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        poison_free_memory()  # also fills this stream's pool, so that no cudaMalloc waits for the producer
        torch.cuda.synchronize()
        torch.cuda._sleep(4_000_000)
        overwrite(arguments, fresh)
        results = case.run(arguments)
    stream.synchronize()
    assert_same_bits(results, case.run(fresh))


@each_case
def test_behind_a_producer_that_signals_early(cuda, case):
    if torch.cuda.get_device_capability(cuda) < (9, 0):
        pytest.skip("dependent launch starts with Hopper")
    expected = case.run(case.seeded(cuda, seed=1))
    (target, arguments), (source, _) = packed(case.seeded(cuda)), packed(case.seeded(cuda, seed=1))
    torch.cuda.synchronize()
    late_copy(target, source)
    assert_same_bits(case.run(arguments), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_case
def test_tensors_on_a_gpu_that_is_not_current(cuda, case):
    other = torch.device("cuda", (cuda.index + 1) % torch.cuda.device_count())
    arguments = case.seeded(cuda)
    results = case.run(map_tensors(lambda tensor: tensor.to(other), arguments))
    assert {result.device for result in results} == {other}
    assert torch.cuda.current_device() == cuda.index
    assert_agree(results, case.run(arguments))
