"""python -m ex_kernels bench. On the CPU, a stand-in takes the place of CUDA's graphs and clock."""

import contextlib
import json
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ex_kernels
from ex_kernels.__main__ import main
from ex_kernels.bench import attention, command, inputs, moe, report, runner, step, timing, torch_moe
from ex_kernels.bench.options import GROUPS
from ex_kernels.bench.report import OURS, Report, Row
from ex_kernels.portable import blas
from ex_kernels.portable.library import PortableCall
from support import tier
from support.stopwatch import time_on_the_cpu

SMALL = ["--experts=8", "--topk=2", "--hidden=64", "--intermediate=96", "--heads=4", "--kv-heads=2", "--head-size=16"]
SMALL += ["--tokens=1,9", "--context=24"]
CPU = inputs.Source(torch.device("cpu"))


@pytest.fixture
def bench(monkeypatch, capsys):
    time_on_the_cpu(monkeypatch)
    monkeypatch.setattr(command, "matrix_dtype", lambda device, wanted: getattr(torch, wanted or "float16"))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return lambda *flags: (main(["bench", "--device=cpu", *SMALL, *flags]), *capsys.readouterr())


@pytest.mark.parametrize(
    ("dtype_name", "capability"), [("float16", (7, 0)), ("bfloat16", (9, 0))], ids=["V100", "H100"]
)
def test_every_peer_agrees_with_our_op(bench, monkeypatch, dtype_name, capability):
    for module in (attention, torch_moe):
        monkeypatch.setattr(module, "capability", lambda tensor: capability)
    status, output, progress = bench("--json", "--dtype", dtype_name)
    result = Report.from_json(output)
    assert [row for row in result.rows if not row.measured] == []
    assert (status, tuple(result.groups)) == (0, GROUPS)
    assert progress.splitlines()[-1].startswith(f"[{len(result.rows)}/{len(result.rows)}] norm 9x64: ")
    assert result.setup["dtype"] == dtype_name
    assert "--intermediate 96" in result.setup["shape"]
    assert ("grouped_mm" in result.rows[0].us) == (capability == (9, 0))
    assert all("Python loop" in row.us for row in result.groups["moe_decode"])


def test_the_table_has_the_floor_and_the_speed_up(bench):
    _, output, _ = bench("--only=hgemm", "--tokens=9")
    assert "**hgemm**: geomean 2.50, worst 2.50" in output
    assert output.endswith(  # 2 * (9 * 64 + 64 * 64 + 9 * 64) bytes take 10.5 us
        "| Case    | Floor | cuBLAS | ex_kernels | Speed-up | Floor / ours |\n"
        "| ------- | ----: | -----: | ---------: | -------: | -----------: |\n"
        "| 9x64x64 |  10.5 |   10.0 |        4.0 |     2.50 |         2.62 |\n"
    )


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (torch.zeros_like, "differs from the answer in 9 of 9 rows"),
        (lambda result: result.index_fill(0, torch.tensor([8]), torch.nan), "differs from the answer in 1 of 9 rows"),
        (lambda result: result[1:], "has shape [8, 64]"),
        (lambda result: result.view(7), "raised RuntimeError"),
    ],
    ids=["zeros", "nan", "shape", "raises"],
)
def test_a_wrong_op_gets_no_time_and_fails_the_run(bench, monkeypatch, spoil, words):
    monkeypatch.setattr(ex_kernels, "hgemm", lambda a, b: spoil(a @ b))
    status, output, _ = bench("--only=hgemm,norm", "--tokens=9", "--json")
    gemm, norm = Report.from_json(output).rows
    assert (status, list(gemm.us), norm.measured) == (1, ["cuBLAS"], True)
    assert f"{OURS} {words}" in gemm.failed
    assert report.summary([gemm, norm]) == "1 of 2 rows FAILED"


def test_a_row_that_does_not_fit_is_skipped(bench, monkeypatch):
    def hgemm(a, b):
        if len(a) > 1:
            raise torch.cuda.OutOfMemoryError
        return a @ b

    monkeypatch.setattr(ex_kernels, "hgemm", hgemm)
    status, output, _ = bench("--only=hgemm")
    assert status == 0
    assert "1 of 2 rows skipped" in output
    assert "- 9x64x64: `skipped: it does not fit" in output


def test_a_run_that_measures_nothing_fails(bench):
    status, output, _ = bench("--only=int4,formats", "--hidden=72")
    assert status == 1
    assert "multiples of 32" in output


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--device=cpu", "bench: needs an NVIDIA GPU"),
        ("--topk=9", "--topk has value 9, but needs at most the 8 of --experts"),
        ("--kv-heads=3", "--kv-heads has value 3, but needs a divisor of the 4"),
        ("--head-size=20", "needs a multiple of 8"),
        ("--experts=4097", "from 1 to 4096"),
        ("--tokens=1,,2", "got '', but needs a whole number"),
        ("--tokens=0", "got '0'"),
        ("--hidden=" + "9" * 5000, "but needs a whole number"),
        ("--only=moe,gemm", "got 'gemm', but needs some of moe,int4,"),
    ],
    ids=lambda text: text[:16],
)
def test_refusals(capsys, flag, words):
    try:
        status = main(["bench", "--device=cpu", *SMALL, flag])
    except SystemExit as stop:
        status = stop.code
    output, errors = capsys.readouterr()
    assert (status, output) == (2, "")
    assert words in errors


def test_the_dtype_follows_the_tier(monkeypatch):
    def dtype(name, wanted):
        monkeypatch.setattr(command, "device_tier", lambda device: ex_kernels.Tier(name, "of this reason"))
        return command.matrix_dtype(torch.device("cuda"), wanted)

    monkeypatch.setattr(command._info, "torch_problem", lambda device: "")
    assert dtype("sm70", None) == dtype("sm75", None) == dtype("sm90", "float16") == torch.float16
    assert dtype("sm80", None) == dtype("portable", "bfloat16") == torch.bfloat16
    assert dtype("portable", None) == torch.float16
    with pytest.raises(command.Refusal, match="the sm70 tier needs float16"):
        dtype("sm70", "bfloat16")
    with pytest.raises(command.Refusal, match="plain PyTorch because of this reason"):
        dtype("torch", None)


@pytest.mark.parametrize(
    "objects",
    [lambda call, rows: call.will_synchronize("ids", rows), lambda call, rows: blas.takes_groups(call, 10**6, 1)],
    ids=["refuses", "warns"],
)
def test_a_call_that_suits_no_graph_is_timed_outside_one(monkeypatch, objects):
    def prepare(calls, eager):
        if not eager:
            objects(PortableCall("op", torch.device("cuda"), None), SimpleNamespace(is_cuda=True))
        return eager

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert runner._prepare(SimpleNamespace(prepare=prepare), [], False) is True


def test_the_floor_counts_only_the_experts_in_use(monkeypatch):
    monkeypatch.setattr(inputs, "COLD_BYTES", 1000)
    layer = moe.Layer(experts=64, topk=2, hidden=32, intermediate=64)
    arguments = CPU, layer, 1, torch.float16, torch_moe.layer_peers
    plain, int4, mxfp4 = moe.layer_case(*arguments), *(moe.packed_case(*arguments, name) for name in ("int4", "mxfp4"))
    parameters, token_bytes = 2 * 3 * 32 * 64, 2 * 2 * 32
    assert (plain.bytes, plain.flop) == (2 * parameters + token_bytes, 2 * parameters)
    assert int4.bytes == parameters / 2 + 2 * parameters / 32 + token_bytes
    assert mxfp4.bytes == parameters / 2 + parameters / 32 + token_bytes


def test_a_layer_that_would_stay_in_the_cache_is_copied():
    def peers(batches):
        return {batch.w13.data_ptr(): [] for batch in batches}

    assert len(moe.layer_case(CPU, moe.Layer(4, 2, 32, 32), 64, torch.float16, peers).peers) == inputs.MAX_SETS


def test_attention_counts_the_visible_keys_and_scatters_ragged_pages():
    heads = attention.Heads(query=4, kv=2, size=8)
    case = attention.attention_case(CPU, heads, [5, 40], 3, torch.float16, lambda sets: sets, True, max_length=100)
    assert case.flop == 4 * (3 + 4 + 5 + 38 + 39 + 40) * 4 * 8
    assert case.bytes == 2 * 2 * 8 * (45 * 2 + 6 * 4)
    tables = case.peers[0].tables
    assert tables.shape == (2, 7)
    assert sorted([*tables[0, :1].tolist(), *tables[1, :3].tolist()]) == [0, 1, 2, 3]
    assert case.ours[0]().isfinite().all()


def small_step(format, batch=1):
    decoder = step.Decoder(moe.Layer(16, 2, 64, 32), attention.Heads(4, 2, 16), 40, torch.float16)
    return step.step_case(CPU, decoder, format, batch)


@pytest.mark.parametrize(("format", "suffix"), [(None, ""), ("int4", "_quantized")])
def test_a_step_makes_a_models_launches_and_no_others(monkeypatch, format, suffix):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and "empty" not in op.name():
                launches.append((op.name(), (kwargs or {}).get("weights_ready", False)))
            return op(*args, **kwargs or {})

    monkeypatch.setattr(inputs, "COLD_BYTES", 1000)
    case, launches = small_step(format), []
    with Recorder():
        case.ours[0]()
    layer = [("ex::fused_norm_linear", True), ("ex::rotary_and_cache", False), ("ex::paged_attention", False)]
    layer += [(f"ex::linear{suffix}", True), ("ex::fused_norm_linear", True), (f"ex::fused_moe_forward{suffix}", False)]
    assert launches == [*layer * 4, ("ex::residual_norm", False)]


@pytest.mark.parametrize(("format", "bytes_per_weight"), [(None, 2), ("int4", 1 / 2 + 2 / 32)])
def test_a_steps_floor_counts_the_weights_in_use_and_the_cache(monkeypatch, format, bytes_per_weight):
    monkeypatch.setattr(inputs, "COLD_BYTES", 1000)
    case = small_step(format)
    packable, router, norms, cache = 64 * (64 + 32 + 32 + 64) + 2 * 3 * 64 * 32, 16 * 64, 2 * (64 + 16), 2 * 40 * 2 * 16
    assert case.bytes == 4 * (packable * bytes_per_weight + 2 * (router + norms + cache)) + 3 * 2 * 64
    assert case.flop == 4 * 2 * (packable + router + 2 * 40 * 4 * 16)


def test_steps_share_nothing_that_would_stay_in_the_cache(monkeypatch):
    monkeypatch.setattr(inputs, "COLD_BYTES", 10**6)
    CPU.release()
    case = small_step(None)
    layers = [layer for call in case.ours for layer in call.args[0].layers]
    assert len(case.ours) * case.bytes >= 10**6
    assert len({block.output.ours.data_ptr() for block, _ in layers}) == len(layers)
    assert len({block.keys.paged.data_ptr() for block, _ in layers}) == len(layers)
    assert len({block.w2.ours.data_ptr() for _, block in layers}) == 2 * 4


@pytest.mark.parametrize("op", ["linear", "moe_forward", "rotary_and_cache"])
def test_a_step_fails_without_one_of_its_parts(bench, monkeypatch, op):
    monkeypatch.setattr(ex_kernels, op, lambda x, *_, **__: torch.zeros_like(x))
    status, output, _ = bench("--only=step", "--context=512")
    assert status == 1
    assert "4 of 4 rows FAILED" in output


def test_a_step_has_the_layers_that_fit_a_small_card():
    def depth(*layer):
        return step.Decoder(moe.Layer(*layer), attention.Heads(32, 8, 128), 4096, torch.float16).depth

    assert (depth(128, 8, 2048, 768), depth(8, 2, 4096, 14336), depth(256, 8, 7168, 2048)) == (4, 2, 1)


def test_a_peer_counts_with_its_fastest_variant():
    row = Row("moe", "T=1", us={"vLLM/default": 9.0, "vLLM/H100": 6.0, "torch": 7.0, OURS: 3.0})
    assert (row.peers, row.speed_up) == ({"vLLM": 6.0, "torch": 7.0}, 2.0)


def test_laps_take_turns_and_the_warm_up_is_not_counted(monkeypatch):
    clock, order = [0.0], []

    def event(enable_timing):
        self = SimpleNamespace(elapsed_time=lambda end: end.at - self.at)
        self.record = lambda: setattr(self, "at", clock[0])
        return self

    def lap(name, milliseconds, calls):
        def run():
            clock[0] += milliseconds * (1 if order.count(name) > timing.TIMED_TURNS // 2 else 100)
            order.append(name)

        return timing.Lap(run, calls, eager=False)

    monkeypatch.setattr(timing, "COLD_BYTES", 1000)
    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    assert timing.Stopwatch(CPU).microseconds({"a": lap("a", 2, 4), "b": lap("b", 3, 2)}) == {"a": 500, "b": 1500}
    assert "".join(order).startswith("abbaabba")


@pytest.mark.slow
def test_bench_on_a_gpu(cuda, capsys, monkeypatch):
    monkeypatch.setattr(inputs, "COLD_BYTES", 1000)  # one copy of the small layer, to be quick
    status = main(["bench", "--device", str(cuda), "--json", *SMALL])
    output, errors = capsys.readouterr()
    if tier(cuda) == "torch":
        assert "needs the compiled kernels" in errors
        return
    assert status == 0, errors
    rows = json.loads(output)["rows"]
    assert {row["group"] for row in rows} == set(GROUPS)
    assert all(0 < row["floor_us"] < row["us"][OURS] for row in rows), errors
