"""Any size, stride, alignment and index type gives the same answer, and touches nothing outside the tensors."""

import pytest
import torch

import ex_kernels
from cases import CASES, each_case
from ex_kernels._extension import load
from support import LAYOUTS, Guarded, Maker, assert_agree, assert_same_bits
from support.case import map_tensors, tensors_of


def run_guarded(case, arguments, layouts):
    guards = {name: Guarded(arguments[name], layout) for name, layout in layouts.items()}
    results = case.run(map_tensors(torch.clone, arguments) | {name: guard.view for name, guard in guards.items()})
    for name, guard in guards.items():
        guard.assert_intact()
        if name not in case.written:
            assert_same_bits(guard.view, arguments[name])
    return results


@pytest.mark.parametrize("layout", LAYOUTS)
@each_case
def test_all_tensors_in_one_layout(device, case, layout):
    arguments = case.seeded(device)
    results = run_guarded(case, arguments, dict.fromkeys(tensors_of(arguments), layout))
    assert_agree(results, case.run(arguments))


@each_case
def test_one_tensor_in_an_odd_layout(device, case):
    arguments, expected = case.seeded(device), case.run(case.seeded(device))
    for name in tensors_of(arguments):
        for layout in ("unaligned", "stepped"):
            print(name, layout)
            assert_agree(run_guarded(case, arguments, {name: layout}), expected)


@each_case
def test_broadcast_inputs(device, case):
    arguments = case.seeded(device)
    for name, tensor in tensors_of(arguments).items():
        if tensor.is_floating_point() and name not in case.written:
            print(name)
            broadcast = tensor[:1].expand_as(tensor)
            results = case.run(case.seeded(device) | {name: broadcast})
            assert_agree(results, case.run(case.seeded(device) | {name: broadcast.contiguous()}))


@each_case
def test_either_index_type(device, case):
    expected = case.run(case.seeded(device))
    for index_type in (torch.int32, torch.int64):
        arguments = case.seeded(device)
        indices = {
            name: tensor.to(index_type)
            for name, tensor in tensors_of(arguments).items()
            if tensor.dtype in (torch.int32, torch.int64) and not name.endswith(("codes", "weight", "scales", "zeros"))
        }
        assert_agree(case.run(arguments | indices), expected)


@each_case
def test_no_tokens_then_an_ordinary_call(device, case):
    expected = case.run(case.seeded(device))
    empty = case.seeded(device, size=0)
    on_the_host = map_tensors(lambda tensor: tensor.to("cpu", copy=True), empty)
    assert_agree(case.run(empty), case.run(on_the_host))
    assert_same_bits(case.run(case.seeded(device)), expected)


@pytest.mark.sanitize
@each_case
def test_gpu_agrees_with_the_host(cuda, case):
    for dtype in case.dtypes(cuda):
        arguments = case.build(Maker(cuda, dtype))
        on_the_host = map_tensors(torch.Tensor.cpu, arguments)
        assert_agree(case.across_tiers(case.run(arguments)), case.across_tiers(case.run(on_the_host)))


@pytest.mark.filterwarnings("ignore:ex_kernels runs its slower")
@each_case
def test_torch_tier_twin_agrees(device, case):
    """The twin is what a GPU without compiled code runs."""
    twin = getattr(getattr(torch.ops.ex_torch_tier, case.name), case.overload._overloadname)
    arguments = case.seeded(device)
    results = case.results(twin(**arguments), arguments)
    assert_agree(case.across_tiers(results), case.across_tiers(case.run(case.seeded(device))))


@each_case
def test_autocast_changes_nothing(device, case):
    arguments, expected = case.seeded(device), case.run(case.seeded(device))
    with torch.autocast(device.type):
        assert_same_bits(case.run(arguments), expected)


def registered(namespace):
    names = torch._C._dispatch_get_all_op_names()
    return {name.partition("::")[2] for name in names if name.startswith(f"{namespace}::")}


def test_every_public_op_has_a_case():
    public = {op for op in registered("ex") if op.partition(".")[0] in ex_kernels.__all__}
    assert public == {case.op for case in CASES}


@pytest.mark.skipif(load().module is None, reason="needs the compiled kernels")
def test_every_op_has_a_compiled_kernel():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert [op for op in registered("ex") if not has_kernel(f"ex::{op}", "CUDA")] == []
