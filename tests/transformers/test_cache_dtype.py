"""`cache_dtype="fp8"`: the paged cache holds 8 bits, with a checkpoint's scales, and the log names what does not."""

import math
import runpy
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers.models")

from safetensors.torch import load_file, save_file
from transformers import ContinuousBatchingConfig, DynamicCache

from ex_kernels.transformers import CheckpointError, load, patch
from ex_kernels.transformers.cache_dtype import cache_scales
from ex_kernels.transformers.generation import pages
from support.generation import generate, new_model, stock_logits, stock_model, use_graphs
from support.models import CACHE, padded_batch, tiny_model

FP8, CPU = torch.float8_e4m3fn, torch.device("cpu")
KEPT = "keeps a cache in 16 bits"


@pytest.fixture
def pools(monkeypatch):
    """The dtypes of the paged caches that are made."""
    dtypes, allocate = set(), pages.PagedCache._allocate

    def noted(cache, *arguments, **options):
        allocate(cache, *arguments, **options)
        dtypes.update(pool.dtype for tensors in cache.tensors.values() for pool in tensors)

    monkeypatch.setattr(pages.PagedCache, "_allocate", noted)
    return dtypes


def error_of(result, stock):
    """The median token's, since rounding may send one to another expert."""
    answer = stock_logits(stock, result.sequences, padded_batch()["attention_mask"])[:, 10:-1]
    return float(((torch.stack(result.logits, 1).float().cpu() - answer).norm(dim=2) / answer.norm(dim=2)).median())


def saved_with(folder, scales, model=None):
    (model or stock_model("qwen3_moe")).save_pretrained(folder)
    extra = {f"model.layers.{key}": torch.tensor(value) for key, value in scales.items()}
    save_file(load_file(folder / "model.safetensors") | extra, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_generate_and_generate_batch_keep_8_bits(family, device, pools, monkeypatch):
    use_graphs(device, monkeypatch)
    model = patch(new_model(family, device), cache_dtype="fp8")
    result = generate(model)
    assert 2e-3 < error_of(result, stock_model(family)) < 0.12
    prompts = [[token for token in row if token] for row in padded_batch()["input_ids"].tolist()]
    answers = model.generate_batch(prompts, None, ContinuousBatchingConfig(max_batch_tokens=7), max_new_tokens=3)
    same = torch.tensor([answer.generated_tokens for answer in answers.values()]) == result.sequences[:, 11:14].cpu()
    assert same.sum() >= (9 if device.type == "cpu" else 6)
    assert pools == {FP8}


def test_a_checkpoints_scales_keep_large_values_from_saturating(tmp_path, device):
    stock = tiny_model("qwen3_moe")
    with torch.no_grad():
        for layer in stock.model.layers:
            layer.self_attn.v_proj.weight *= 1024
            layer.self_attn.o_proj.weight /= 1024
    scales = {"0.self_attn.k_scale": [0.01, 0.02], "0.self_attn.v_scale": 16.0}
    scales |= {"1.self_attn.k_proj.k_scale": 0.5, "1.self_attn.v_proj.v_scale": 12.0}
    options = {"device_map": device, "dtype": torch.float32 if device.type == "cpu" else torch.float16}
    model = load(saved_with(tmp_path / "with", scales, stock), cache_dtype="fp8", **options)
    assert [cache_scales(layer.self_attn) for layer in model.model.layers] == [pytest.approx((0.02, 16)), (0.5, 12)]
    assert error_of(generate(model), stock) < 0.12
    plain = load(saved_with(tmp_path / "without", {}, stock), cache_dtype="fp8", **options)
    assert error_of(generate(plain), stock) > 0.2

    # A cache that the caller holds has the values themselves, and a call goes on from it.
    ids, cache = padded_batch(device)["input_ids"][:1], DynamicCache(config=model.config)
    model.generate(ids[:, :8], max_new_tokens=1, do_sample=False, **{CACHE: cache})
    assert cache.layers[0].values.dtype == model.dtype
    assert cache.layers[0].values.abs().max() > 1000
    resumed, whole = (generate(model, (11,), max_new_tokens=1, input_ids=ids, **each) for each in ({CACHE: cache}, {}))
    assert (resumed.logits[0] - whole.logits[0]).norm() < (1e-4 if device.type == "cpu" else 0.1) * whole.logits[
        0
    ].norm()


def test_scales_outlast_a_load_without_them_and_a_save(tmp_path):
    model = load(saved_with(tmp_path / "first", {"1.self_attn.kv_scale": 0.25}), quantize="int8", group_size=32)
    assert cache_scales(model.model.layers[1].self_attn) is None
    model.save_pretrained(tmp_path / "second")
    again = patch(load(tmp_path / "second"), cache_dtype="fp8")
    assert [cache_scales(layer.self_attn) for layer in again.model.layers] == [(1, 1), (0.25, 0.25)]


def test_the_perplexity_benchmark_reads_its_keys_from_the_cache():
    cached_logits = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/perplexity.py"))["cached_logits"]
    model, ids = new_model("gpt_oss", CPU), padded_batch()["input_ids"][0]
    with torch.inference_mode():
        answer, wide = stock_model("gpt_oss")(ids[None]).logits[0], cached_logits(model, ids)
    patch(model, cache_dtype="fp8")
    with torch.inference_mode():
        narrow = cached_logits(model, ids)
    torch.testing.assert_close(wide, answer, rtol=0, atol=1e-3)
    assert 2e-3 < ((narrow - answer).norm(dim=1) / answer.norm(dim=1)).median() < 0.12


def test_bad_values_are_refused(tmp_path):
    folder = saved_with(tmp_path, {"1.self_attn.k_scale": math.nan})
    with pytest.raises(CheckpointError, match=r"layers\.1\.self_attn\.k_scale.*positive and finite"):
        load(folder, cache_dtype="fp8")
    with pytest.raises(ValueError, match="load: cache_dtype has value 'int8'"):
        load(folder, cache_dtype="int8")
    model = load(folder)
    with pytest.raises(ValueError, match=r"scales of model\.layers\.1"):
        patch(model, cache_dtype="fp8")
    with pytest.raises(ValueError, match="patch: cache_dtype has value"):
        patch(model, cache_dtype=FP8)
    assert not any(map(cache_scales, model.modules()))


def test_latent_attention_keeps_16_bits_and_says_so(pools, caplog):
    generate(patch(new_model("deepseek_v3", CPU), cache_dtype="fp8"), max_new_tokens=1)
    assert pools == {torch.float32}
    assert caplog.text.count(KEPT) == 1
    assert "latent attention" in caplog.text


def test_transformers_loop_keeps_16_bits_and_says_so_once(caplog):
    model = patch(new_model("qwen3_moe", CPU), cache_dtype="fp8")
    generate(model, max_new_tokens=2, return_dict_in_generate=False, output_logits=False)
    assert KEPT not in caplog.text
    assert error_of(generate(model, max_new_tokens=2, no_repeat_ngram_size=3), stock_model("qwen3_moe")) < 1e-4
    assert caplog.text.count(KEPT) == 1
