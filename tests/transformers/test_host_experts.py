"""`load(expert_memory=...)`. On the CPU the cache and the store are both host memory, and the logic is the same."""

import copy
import pickle
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("transformers.models")

from ex_kernels.quant import FORMATS
from ex_kernels.transformers import expert_reads, load, patch
from ex_kernels.transformers.checkpoint import offloading
from ex_kernels.transformers.checkpoint.reader import Reader
from ex_kernels.transformers.offload import budget, pool
from ex_kernels.transformers.offload.model import pools_of
from support import assert_same_bits
from support.checkpoints import Checkpoint, logits
from support.models import VOCABULARY, in_single_parts, tiny_model

DEEP = 6  # layers: three quarters of them can stream, and cache three or four of each layer's eight experts


def expert_bytes(model):
    return sum(tensor.nbytes for name, tensor in model.state_dict().items() if ".experts." in name)


def load_pair(folder, device="cpu", share=0.75, **settings):
    settings |= {"device_map": device, "dtype": torch.float16}
    resident = load(folder, **settings)
    return load(folder, expert_memory=int(share * expert_bytes(resident)), **settings), resident


def prompt(device, *shape, seed=0):
    return torch.randint(2, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def steps(model, *shape, seed=0):
    """The logits of a prompt and its steps. On a GPU the last ones are replayed."""
    ids, new = prompt(model.device, *shape, seed=seed), 6 if model.device.type == "cuda" else 2
    options = {"max_new_tokens": new, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(ids, attention_mask=torch.ones_like(ids), **options).logits)


def assert_same_results(model, resident, caplog):
    """On a GPU one token, a few and many each have their own kernels or their own order of sums."""
    for shape in [(1, 3), (3, 9)] if model.device.type == "cuda" else [(1, 3)]:
        result = steps(model, *shape)
        assert result.std() > 0.1
        assert_same_bits(result, steps(resident, *shape))
    assert not re.search("own|loop|left|without a graph", caplog.text)
    assert min(expert_reads(model)) > 0


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return Checkpoint(num_experts_per_tok=4).write(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    tiny_model("qwen3_moe", num_hidden_layers=DEEP).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("format", [None, *FORMATS])
def test_every_format_with_biases_has_the_resident_bits(tmp_path, device, format, caplog):
    model = tiny_model("gpt_oss", dtype=torch.float16, num_experts_per_tok=4)
    (patch(model, quantize=format) if format else model).save_pretrained(tmp_path)
    assert_same_results(*load_pair(tmp_path, device), caplog)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text", "qwen3_5_moe_text"])
def test_other_routings_have_the_resident_bits(tmp_path, device, family, caplog):
    tiny_model(family).save_pretrained(tmp_path)
    assert_same_results(*load_pair(tmp_path, device), caplog)


LAYOUTS = {
    "act-order": {"format": "gptq", "order_seed": 1},
    "an order for each projection": {"format": "gptq", "order_seed": lambda key: len(key)},
    "layers of two sizes": {"format": "gptq", "group_size": lambda key: 64 if "layers.0" in key else 32},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpoint_layouts_have_the_resident_bits(tmp_path, device, layout, caplog):
    folder = Checkpoint(**LAYOUTS[layout]).write(tmp_path)
    assert_same_results(*load_pair(folder, device), caplog)
    with pytest.raises(ValueError, match="a step needs") as refusal:
        load(folder, expert_memory=1)
    assert expert_reads(load(folder, expert_memory=int(re.search(r"needs (\d+)", str(refusal.value))[1])))


def test_rounding_while_loading_and_the_models_own_layers(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    model, resident = map(in_single_parts, load_pair(tmp_path, quantize="int4"))
    assert_same_bits(logits(model), logits(resident))
    assert expert_reads(model).misses > 0


@pytest.mark.sanitize
def test_a_long_prompt_streams_only_what_is_missing(deep, device, monkeypatch):
    (model, resident), sent, send = load_pair(deep, device), [], pool._Landing.send

    def checked(landing, layer, cached):
        assert cached - {-1} == set(layer.table[0].tolist())
        sent.append(layer)
        send(landing, layer, cached)

    assert_same_bits(steps(model, 1, 130), steps(resident, 1, 130))
    monkeypatch.setattr(pool._Landing, "send", checked)
    assert_same_bits(steps(model, 1, 140, seed=1), steps(resident, 1, 140, seed=1))
    assert sent == pools_of(model)[0].layers


def test_a_pass_that_stops_halfway_harms_no_other(deep, device):
    (model, resident), ids = load_pair(deep, device), prompt(device, 1, 130)
    hook = model.model.layers[3].register_forward_pre_hook(lambda *_: 1 / 0)
    with torch.inference_mode():
        with pytest.raises(ZeroDivisionError):
            model(ids)
        hook.remove()
        steps(model, 1, 1)
        assert_same_bits(model(ids).logits, resident(ids).logits)


def test_a_small_budget_says_that_it_cannot_stream(packed, device, caplog):
    model, resident = load_pair(packed, device)
    assert_same_bits(steps(model, 1, 70), steps(resident, 1, 70))
    assert "without computing meanwhile" in caplog.text


def test_threads_take_turns(deep, device):
    (model, resident), shapes = load_pair(deep, device), [(1, 130), (2, 3), (1, 2)]
    expected, start = [steps(resident, *shape) for shape in shapes], threading.Barrier(len(shapes))

    def run(shape):
        start.wait()
        if device.type == "cpu":
            return steps(model, *shape)
        with torch.cuda.stream(torch.cuda.Stream()):
            return steps(model, *shape).cpu().to(device)

    with ThreadPoolExecutor(len(shapes)) as threads:
        assert_same_bits(list(threads.map(run, shapes)), expected)


def test_a_replay_waits_for_its_turn_and_voids_what_was_sent_ahead(deep):
    (own,), replayed = pools_of(load(deep, expert_memory="3500KiB")), threading.Event()
    thread = threading.Thread(target=own.replay, args=(replayed.set,))
    with own.turn():
        own.fetch(0, prompt("cpu", 130, 2) % 8)
        thread.start()
        assert not replayed.wait(0.05)
        assert own._sent == 1
    thread.join()
    assert replayed.is_set()
    assert own._sent is None


def test_a_second_patch_keeps_the_turns_and_says_what_it_leaves(deep, caplog):
    model, _ = load_pair(deep)
    patch(model, quantize="int8")
    assert "does not round experts that lie in host memory" in caplog.text
    with model._ex_loop.workspaces.borrow(None, [], 0) as workspace:
        assert list(workspace.recorders) == [model.device]


def test_reads_are_counted(deep, device):
    model, resident = load_pair(deep, device)
    assert expert_reads(resident) is None
    assert expert_reads(model) == (0, 0, int(0.75 * expert_bytes(resident)))
    with torch.inference_mode():
        model(prompt(device, 1, 1))
        first = expert_reads(model)
        model(prompt(device, 1, 1))
    assert first.hits + first.misses == 2 * DEEP
    assert expert_reads(model)[:2] == (first.hits + 2 * DEEP, first.misses)
    assert 0.95 * first.budget < pools_of(model)[0].memory.nbytes <= first.budget


def test_loading_stays_within_the_budget(cuda, tmp_path):
    tiny_model("qwen3_moe", num_hidden_layers=DEEP, num_experts=32).save_pretrained(tmp_path)
    resident = load(tmp_path, dtype=torch.float16)
    others = sum(tensor.nbytes for tensor in resident.state_dict().values()) - expert_bytes(resident)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model = load(tmp_path, device_map="auto", max_memory={0: "1GiB"}, dtype=torch.float16, expert_memory="4MiB")
    assert model.device.type == "cuda"
    assert torch.cuda.max_memory_allocated() - before < others + 2**22 + 2**20  # the allocator rounds up


def test_auto_takes_what_the_gpu_has_left(cuda, deep, monkeypatch):
    assert expert_reads(load(deep, device_map=cuda, dtype=torch.float16, expert_memory="auto")) is None
    monkeypatch.setattr(budget, "free_gpu_bytes", lambda device: 2**30 + 5 * 2**19)
    model = load(deep, device_map=cuda, dtype=torch.float16, expert_memory="auto")
    assert 2**20 < expert_reads(model).budget < 2 * 2**20
    monkeypatch.setattr(budget, "free_gpu_bytes", lambda device: 2**30)
    with pytest.raises(ValueError, match="left beside the other weights, a cache and scratch, but a step needs"):
        load(deep, device_map=cuda, dtype=torch.float16, expert_memory="auto")
    with pytest.raises(ValueError, match=r"expert_memory has 2MiB, but cuda:0 has .* left beside the other weights"):
        load(deep, device_map="auto", max_memory={0: "2MiB"}, dtype=torch.float16, expert_memory="2MiB")


def test_a_gpu_converts_where_the_budget_has_room(cuda, packed, monkeypatch, caplog):
    monkeypatch.setattr(offloading, "_COPIES", 0)
    monkeypatch.setattr(offloading, "_CONVERSION_BYTES", 0)
    assert_same_results(*load_pair(packed, cuda), caplog)


@pytest.mark.parametrize("asked", ["auto", "1GiB", 10**9])
def test_experts_that_fit_stay_resident(packed, asked):
    assert expert_reads(load(packed, expert_memory=asked)) is None


def test_sizes():
    texts = ["8GiB", "1.5 GB", "512mib", "4096", "0"]
    assert [budget.read_expert_memory(text) for text in texts] == [2**33, 1_500_000_000, 2**29, 4096, 0]
    assert all(size <= budget.read_expert_memory(budget.size_text(size)) < 1.02 * size for size in (7, 1025, 10**10))


@pytest.mark.parametrize("asked", [-1, 1.5, True, "", "8 gigs", "-1GiB", [8]])
def test_a_bad_size_is_refused(packed, asked):
    with pytest.raises(ValueError, match=f"^load: expert_memory has value {re.escape(repr(asked))}, but needs"):
        load(packed, expert_memory=asked)


def test_too_little_memory_is_refused_before_any_read(packed, monkeypatch):
    for method in ("read", "read_packed"):
        monkeypatch.setattr(Reader, method, lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(ValueError, match=r"^load: expert_memory has 1024 bytes, but a step needs \d+ bytes \(114.5KiB"):
        load(packed, expert_memory="1KiB")
    assert budget.free_host_bytes() > 2**20
    monkeypatch.setattr(budget, "free_host_bytes", lambda: 2048)
    with pytest.raises(ValueError, match=r"^load: the experts need 228KiB of host memory, but 2KiB are free"):
        load(packed, expert_memory="200KiB")


def test_state_and_saving(packed, device, tmp_path):
    model, resident = load_pair(packed, device)
    logits(model)
    ours, theirs = model.state_dict(), resident.state_dict()
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name].cpu(), tensor.cpu()) for name, tensor in theirs.items())
    model.save_pretrained(tmp_path)
    assert_same_bits(logits(load(tmp_path, device_map=device)), logits(resident))


def test_what_cannot_work_is_refused_and_changes_nothing(deep, device, tmp_path):
    model, resident = load_pair(deep, device)
    zeros = {name: torch.zeros_like(tensor) for name, tensor in resident.state_dict().items()}
    for action, words in (
        (model.float, "change its device or dtype"),
        (lambda: model.to("meta"), "change its device or dtype"),
        (lambda: copy.deepcopy(model), "be copied or pickled"),
        (lambda: pickle.dumps(model), "be copied or pickled"),
        (lambda: model.load_state_dict(zeros), "load new values"),
        (lambda: model.save_pretrained(tmp_path), "be saved"),
    ):
        with pytest.raises(RuntimeError, match=f"cannot {words}.*without expert_memory"):
            action()
    assert not list(tmp_path.iterdir())
    assert_same_bits(logits(patch(model.to(device))), logits(resident))


def test_del_frees_the_pool(packed, device):
    model, _ = load_pair(packed, device)
    steps(model, 1, 3)
    (own,) = map(weakref.ref, pools_of(model))
    del model
    assert own() is None
