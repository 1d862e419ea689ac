"""On the emulator, every case of tests/cases reaches the kernels that the tier declares, and they agree with torch."""

import re

import pytest
import torch
from emulated_build import CSRC

import ex_kernels
from cases import each_case
from ex_kernels import _registry
from ex_kernels.portable import library, routing, supported_ops
from support import Maker, assert_agree, tier

pytestmark = pytest.mark.skipif(tier("cpu") != "portable", reason="runs under tests/emulator/run.py")


@pytest.fixture
def entries(monkeypatch):
    """The C entry points that the test has called."""
    called, launch = [], library.PortableCall.launch

    def noting(call, entry, *arguments):
        called.append(entry)
        launch(call, entry, *arguments)

    monkeypatch.setattr(library.PortableCall, "launch", noting)
    return called


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@each_case
def test_kernels_agree_with_torch(case, dtype, entries, monkeypatch):
    if case.op not in supported_ops():
        pytest.skip("the tier leaves this op to torch")
    arguments = case.build(Maker("cpu", dtype), size=3)
    if case.op == "hgemm":  # a row-major b goes to BLAS
        arguments["b"] = arguments["b"].T.contiguous().T
    results = case.run(arguments)
    assert entries
    monkeypatch.setattr(_registry, "run_portable", lambda *arguments: NotImplemented)
    expected = case.run(case.build(Maker("cpu", dtype), size=3))
    assert_agree(case.across_tiers(results), case.across_tiers(expected))


def test_every_declared_op_exists():
    assert {f"ex::{op}" for op in supported_ops()} <= set(torch._C._dispatch_get_all_op_names())


@pytest.mark.parametrize("extra", [0, 1])
def test_sorts_take_kernels_up_to_their_limit(entries, extra):
    experts = routing.MAX_TABLED_EXPERTS + extra
    ids = Maker("cpu").integers(0, experts, 1500)
    assert torch.equal(ex_kernels.moe_gen_idx(ids, experts)[1].long(), ids.argsort(stable=True))
    assert len(entries) == 1 - extra


def test_python_numbers_the_enums_as_cpp_does():
    def members(header, name):
        return re.search(rf"enum (?:class )?{name} {{(.*?)}}", (CSRC / header).read_text())[1].split(", ")

    dtypes = [name.strip().lower() for name in members("core/types.h", "DType")]
    for dtype, code in library._DTYPES.items():
        assert str(torch.uint8 if dtype == torch.bool else dtype).startswith(f"torch.{dtypes[code][1:]}")
    kinds = [name.strip() for name in members("activation/gating.h", "Kind")]
    assert [kinds[code] for code in library.GATINGS.values()] == [
        "kNone",
        "kReluSquared",
        "kSilu",
        "kGelu",
        "kGeluTanh",
    ]


@pytest.mark.parametrize("arguments", [(), (1.5,), (None,) * 7], ids=["too few", "another type", "too many"])
def test_arguments_of_another_version_are_refused(arguments):
    call = library.PortableCall("merge_attention", torch.device("cpu"), None)
    with pytest.raises(RuntimeError, match=r"^merge_attention: .* different versions"):
        call.launch("merge_attention", *arguments)


def test_a_failed_allocation_of_scratch_is_torch_s_error(monkeypatch):
    def no_memory(*arguments, **options):
        raise torch.cuda.OutOfMemoryError("no room")

    logits = torch.tensor([[0.0, 2.0, 1.0]])
    with monkeypatch.context() as patch, pytest.raises(torch.cuda.OutOfMemoryError, match="no room"):
        patch.setattr(torch, "empty", no_memory)
        ex_kernels.sample(logits)
    assert ex_kernels.sample(logits).tolist() == [1]
