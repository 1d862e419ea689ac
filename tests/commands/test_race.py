"""The scripts of benchmarks/, as far as they go without a GPU and vLLM's binaries."""

import importlib
import inspect
import json
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

import ex_kernels
from ex_kernels.bench.inputs import Source
from ex_kernels.bench.report import OURS, Report, Row
from support.stopwatch import time_on_the_cpu

FOLDER = Path(__file__).resolve().parents[2] / "benchmarks"
SETUP = {"MoE dtype": "bfloat16", "vLLM": "0.26.0"}
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return SimpleNamespace(**{path.stem: importlib.import_module(path.stem) for path in FOLDER.glob("*.py")})


@pytest.fixture
def save(tmp_path):
    def write(name, *rows, gpu="H100", setup=SETUP):
        (tmp_path / name).write_text(Report(gpu, {"device": gpu, **setup}, 3e6, 7e8, list(rows)).to_json())
        return str(tmp_path / name)

    return write


def row(group, case, speed_up):
    return Row(group, case, floor_us=5, us={"vLLM/default": 99, "vLLM/H100": 10 * speed_up, OURS: 10})


def test_every_row_can_be_built_and_has_a_name_of_its_own(scripts, tmp_path):
    groups = scripts.race_rows.plans(scripts.vllm_kernels.Vllm(tmp_path), torch.float16)
    assert set(groups) == set(scripts.results.TITLES)
    for plans in groups.values():
        assert len({plan.name for plan in plans}) == len(plans) > 0
        for plan in plans:
            inspect.signature(plan.build).bind("source")


def test_skewed_routing_is_like_a_trained_models(scripts):
    def busiest_over_mean(skew):
        counts = Source(torch.device("cpu")).router_logits(4096, 128, skew).topk(8).indices.flatten().bincount()
        return counts.max() / counts.float().mean()

    torch.manual_seed(0)
    assert busiest_over_mean(0) < 1.3 < 2.3 < busiest_over_mean(scripts.race_rows.SKEW) < 4.5


def test_vllm_gets_its_nearest_tuned_tilings(scripts, tmp_path):
    configs = (tmp_path / scripts.vllm_kernels.MOE_SOURCE).parent / "configs"
    configs.mkdir(parents=True)
    for card, size in (("H100_80GB_HBM3", 64), ("H200", 16)):
        tuned = {"triton_version": "3.6", "1": {"M": 1}, "96": {"M": size}, "512": {"M": 128}}
        (configs / f"E=4,N=6,device_name=NVIDIA_{card}.json").write_text(json.dumps(tuned))
    vllm = scripts.vllm_kernels.Vllm(tmp_path)
    vllm._triton_moe = SimpleNamespace(get_default_config=lambda *shape: {"M": 16})
    batch = SimpleNamespace(hidden=torch.empty(64, 8), w2=torch.empty(4, 8, 6), topk=2)
    assert vllm.tilings(batch) == {"default": {"M": 16}, "H100": {"M": 64}}


def test_the_race_says_what_it_lacks(scripts, tmp_path, monkeypatch, capsys):
    def refusal(*flags):
        assert scripts.race.main([str(tmp_path), *flags]) == 2
        return capsys.readouterr().err

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "has no vllm/_moe_C_stable_libtorch.abi3.so, but needs the unpacked wheel" in refusal()
    for name in (*scripts.vllm_kernels.LIBRARIES, scripts.vllm_kernels.MOE_SOURCE):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert "needs a file in a folder that exists" in refusal("--json", str(tmp_path / "absent" / "race.json"))
    assert "needs an NVIDIA GPU" in refusal()
    monkeypatch.setattr(scripts.race, "matrix_dtype", lambda device, wanted: torch.float16)
    assert "--match has value 'T=65'" in refusal("--match", "T=65")
    assert "does not load beside torch" in refusal()


def test_tables_merge_files_and_show_failures(scripts, save, capsys):
    first = save("a.json", row("norm", "4x8", 9), row("moe", "e64 T=1", 0.5), row("moe", "e64 T=8", 1))
    second = save("b.json", row("moe", "e64 T=1", 4), Row("int4", "e64 T=1", failed="it | broke"))
    scripts.tables.main([first, second])
    output = " ".join(capsys.readouterr().out.split())
    assert "| Expert layer | vLLM | 2 | 2.00 | 1.00 | 4.00 | | Expert layer, 4-bit | 1 of 1 rows FAILED |" in output
    assert "| e64 T=1 | 5.0 | 40.0 | 10.0 | 4.00 | 0.50 |" in output
    assert "- e64 T=1: `FAILED: it | broke`" in output


def test_the_chart_is_to_scale_and_marks_losses(scripts, save, tmp_path):
    rows = row("moe", "e64 T=1", 1.6), row("moe", "e64 T=4096", 0.8), row("norm", "4x8", 5)
    scripts.chart.main([save("a.json", *rows, gpu="A <&> B"), "--output", str(tmp_path / "chart.svg")])
    svg = ElementTree.parse(tmp_path / "chart.svg").getroot()
    win, loss = (
        float(svg.find(f"{SVG}rect[@fill='{colour}']").get("height"))
        for colour in (scripts.chart.FASTER, scripts.chart.SLOWER)
    )
    assert win == pytest.approx(2 * loss)
    assert len(svg.findall(f"{SVG}circle")) == len(rows)
    assert {"1.60", "0.80", "4k", "1.13", "5.00"} <= {text.text for text in svg.iter(f"{SVG}text")}
    assert svg.find(f"{SVG}title").text.endswith("A <&> B")


def test_bad_results_draw_nothing(scripts, save, tmp_path, capsys):
    def refusal(*files, output="chart.svg"):
        with pytest.raises(SystemExit, match="2"):
            scripts.chart.main([*files, "--output", str(tmp_path / output)])
        assert not (tmp_path / "chart.svg").exists()
        return capsys.readouterr().err

    norm = row("norm", "4x8", 2)
    good = save("good.json", norm)
    assert "cannot read" in refusal(str(tmp_path / "absent.json"))
    assert "is not a result of race.py" in refusal(__file__)
    assert "no row against vLLM" in refusal(save("bench.json", norm, setup={}))
    assert "they differ in device" in refusal(good, save("other.json", norm, gpu="H200"))
    assert "would hide that norm 1x1 has no time" in refusal(save("failed.json", norm, Row("norm", "1x1", failed="x")))
    assert "ends in .svg" in refusal(good, output="good.json")


def test_every_group_reaches_the_tables_and_the_chart(scripts, save, tmp_path, capsys):
    titles = scripts.results.TITLES
    path = save("all.json", *(row(group, "e64 T=1", 2) for group in titles))
    scripts.tables.main([path])
    scripts.chart.main([path, "--output", str(tmp_path / "chart.svg")])
    tables, chart = capsys.readouterr().out, (tmp_path / "chart.svg").read_text()
    assert [title for title in titles.values() if f"### {title}\n" not in tables or f">{title}<" not in chart] == []


@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "mxfp4", "nvfp4"])
def test_marlin_gets_as_many_bytes_as_we_do(scripts, format):
    weight = torch.ones(2, 64, 256, dtype=torch.bfloat16)
    theirs = scripts.vllm_packed.marlin_weight(weight, format)
    assert theirs.nbytes == pytest.approx(ex_kernels.quantize(weight, format).nbytes, rel=0.02)


def test_the_sweep_measures_and_saves_every_point(scripts, monkeypatch, tmp_path, capsys):
    time_on_the_cpu(monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert scripts.sweep.main([]) == 2
    assert "needs an NVIDIA GPU" in capsys.readouterr().err
    monkeypatch.setattr(scripts.sweep, "matrix_dtype", lambda device, wanted: torch.float16)
    monkeypatch.setattr(scripts.sweep, "WIDTHS", {"a": (32, 24), "b": (40, 8)})
    assert scripts.sweep.main(["--rows=1,9", "--json", str(tmp_path / "sweep.json")]) == 0
    assert "== all: geomean 2.50, worst 2.50\n== 0 of 12 points under 0.9" in capsys.readouterr().out
    assert len(Report.from_json((tmp_path / "sweep.json").read_text()).rows) == 12


def test_the_sweep_lists_its_cliffs(scripts):
    rows = [row("hgemm", "1x8x8", 1.6), row("hgemm", "9x8x8", 0.8), row("linear", "65x8x8", 0.4)]
    findings = scripts.sweep.findings(Report("H100", {}, 3e6, 7e8, rows))
    assert [case for case in ("1x8x8", "9x8x8", "65x8x8") if f"| {case} " in findings] == ["9x8x8", "65x8x8"]
    assert findings.endswith("all: geomean 0.80, worst 0.40\n== 2 of 3 points under 0.9; the worst is linear 65x8x8")
