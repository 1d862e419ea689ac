"""Bad calls: one table runs against the bindings, the torch tier and the fakes."""

import re
from functools import partial

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import ex_kernels
from cases import each_bad_argument, each_bad_value, each_case, each_writing_case
from ex_kernels import int4
from support import FLOATS, Guarded, Maker, assert_same_bits, tier
from support.case import map_tensors, tensors_of


def assert_refused(case, arguments, message):
    """The call raises these words, writes nothing, and leaves the op working."""
    written = [arguments[name] for name in case.written if arguments.get(name) is not None]
    before = [tensor.clone() for tensor in written]
    with pytest.raises(RuntimeError) as refusal:
        case.overload(**arguments)
    assert str(refusal.value).partition("\n")[0] == f"{case.name}: {message}"
    assert_same_bits(written, before)


def assert_refused_and_recovers(bad, device):
    expected = bad.case.run(bad.case.seeded(device))
    assert_refused(bad.case, bad.build(Maker(device)), bad.message)
    assert_same_bits(bad.case.run(bad.case.seeded(device)), expected)


@each_bad_argument
def test_bad_argument(device, bad):
    assert_refused_and_recovers(bad, device)


@each_bad_argument
def test_bad_argument_to_the_fake(bad):
    def meta(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    with pytest.raises(RuntimeError, match=re.escape(f"{bad.case.name}: {bad.message}")):
        bad.case.overload(**map_tensors(meta, bad.build(Maker("cpu"))))


@each_bad_value
def test_bad_value_raises_where_checked(device, bad, monkeypatch):
    monkeypatch.setenv("EX_KERNELS_CHECK", "1" if device.type == "cuda" else "0")
    assert_refused_and_recovers(bad, device)


@pytest.mark.sanitize
@each_bad_value
@pytest.mark.emulated
def test_unchecked_bad_value_stays_within_bounds(cuda, bad, monkeypatch):
    monkeypatch.delenv("EX_KERNELS_CHECK", raising=False)
    arguments = bad.build(Maker(cuda))
    guards = {name: Guarded(tensor) for name, tensor in tensors_of(arguments).items()}
    returned = bad.case.overload(**arguments | {name: guard.view for name, guard in guards.items()})
    for guard in guards.values():
        guard.assert_intact()
    assert returned is None or returned.isfinite().all(), "a guard was read, or a row was left unwritten"


@each_case
def test_argument_left_on_the_host(cuda, case):
    arguments = case.seeded(cuda)
    tensors = tensors_of(arguments)
    if len(tensors) == 1:
        pytest.skip("its one tensor chooses the device")
    for name, tensor in tensors.items():
        assert_refused(case, arguments | {name: tensor.cpu()}, f"{name} has device cpu, but needs {cuda}")


@each_writing_case
def test_output_that_overlaps_itself(device, case):
    arguments = case.seeded(device)
    for name, tensor in tensors_of(arguments).items():
        if name in case.written and tensor.numel() > 1:
            strides = [0] * tensor.dim()
            message = f"{name} has strides {strides}, but needs a layout that does not overlap itself"
            assert_refused(case, arguments | {name: tensor.as_strided(tensor.shape, strides)}, message)


@given(st.integers(0, 12), st.integers(0, 12))
@example(3, 2)  # interleaved, but no two elements meet
@example(4, 2)
def test_overlap_is_judged_exactly(device, row_stride, column_stride):
    make, strides = Maker(device), (row_stride, column_stride)
    logits, ids = make.normal(4, 8), make.output(99, dtype=torch.int32).as_strided((4, 3), strides)
    arguments = make.output(4, 3), ids, make.output(4, 3, dtype=torch.int32), logits
    if len({row * row_stride + column * column_stride for row in range(4) for column in range(3)}) < 12:
        with pytest.raises(RuntimeError, match="does not overlap itself"):
            torch.ops.ex.topk_softmax.out(*arguments)
    else:
        torch.ops.ex.topk_softmax.out(*arguments)
        assert_same_bits(ids, torch.ops.ex.topk_softmax(logits, 3)[1])


@each_case
def test_dtypes_of_the_tier(device, case):
    for dtype in FLOATS:
        arguments = case.build(Maker(device, dtype))
        if dtype in case.dtypes(device) or tier(device) == "portable":
            assert all(result.device == device for result in case.run(arguments))
        else:
            with pytest.raises(RuntimeError, match=f"^{case.name}: .* on the {tier(device)} tier; use fp16"):
                case.run(arguments)


@each_case
def test_function_refuses_inputs_that_require_grad(case):
    expected = case.run(case.seeded("cpu"))
    for name, tensor in tensors_of(case.seeded("cpu")).items():
        if tensor.is_floating_point():
            arguments = case.seeded("cpu") | {name: tensor.requires_grad_()}
            with pytest.raises(
                RuntimeError, match=rf"^{case.name}: {name} has requires_grad.*torch.inference_mode\(\)"
            ):
                case.function(**arguments)
            with torch.inference_mode():
                assert_same_bits(case.results(case.function(**arguments), arguments), expected)


def required_tensors(case):
    return [argument.name for argument in case.overload._schema.arguments if str(argument.type) == "Tensor"]


@each_case
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_function_names_what_is_not_a_tensor(case, mode):
    arguments = case.seeded("cpu")
    for name in required_tensors(case):
        with mode(), pytest.raises(RuntimeError, match=f"^{case.name}: {name} has value None, but needs a tensor$"):
            case.function(**arguments | {name: None})
    for name, tensor in tensors_of(arguments).items():
        with mode(), pytest.raises(RuntimeError, match=f"^{case.name}: {name} has type list, but needs a tensor"):
            case.function(**arguments | {name: tensor.tolist()})


@each_case
def test_op_names_a_missing_tensor(device, case):
    for name in required_tensors(case):
        assert_refused(case, case.seeded(device) | {name: None}, f"{name} has value None, but needs a tensor")


def _python_only_calls():
    ones, words = torch.ones, partial(torch.zeros, dtype=torch.int32)
    layer = {"hidden": ones(1, 32), "gate": ones(1, 8), "w13": ones(8, 64, 32), "w2": ones(8, 32, 32)}
    buffers = {"topk_weights": ones(1, 2), "topk_ids": words(1, 2), "token_expert_indices": words(1, 2)}
    groups, optional = {"scales": ones(1, 8), "qzeros": words(1, 1)}, {"weight_zero_point": None, "group_size": 32}
    return [
        (ex_kernels.moe_forward, layer),
        (ex_kernels.moe_forward, layer | {name: ex_kernels.quantize_int4(layer[name], 32) for name in ("w13", "w2")}),
        (ex_kernels.moe_topk_softmax, buffers | {"gating_output": ones(1, 8)}),
        (ex_kernels.quantize_int4, {"weight": ones(1, 8, 128)}),
        (ex_kernels.Int4Weight, {"codes": words(1, 8, 4), "scales": ones(1, 1, 8)}),
        (int4.from_awq, groups | {"qweight": words(32, 1), "group_size": 32}),
        (int4.from_gptq, groups | {"qweight": words(4, 8), "group_size": 32}),
        (int4.from_compressed_tensors, {"weight_packed": words(8, 4), "weight_scale": ones(8, 1)} | optional),
    ]


@pytest.mark.parametrize(("function", "arguments"), _python_only_calls())
def test_python_only_function_names_what_is_not_a_tensor(function, arguments):
    function(**arguments)
    for name, value in arguments.items():
        if value is not None and not isinstance(value, int):
            for wrong, got in ((None, "value None"), ([1.0], "type list")):
                with pytest.raises(RuntimeError, match=f": {name} has {got}, but needs "):
                    function(**arguments | {name: wrong})
