"""Two gloo ranks give one rank's result. One pair of processes runs every case."""

import logging
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers.models")

import transformers

from ex_kernels.transformers import patch, shard_experts
from support.models import padded_batch, recorded_ops, tiny_model
from support.process import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")]
# Nine experts and a width of three groups do not divide by two.
UNEVEN = {"num_local_experts": 9, "intermediate_size": 96}
OURS = [
    (family, by, format)
    for family, formats in (("granitemoe", (None, "int4", "fp8")), ("gpt_oss", (None, "int4", "nvfp4")))
    for by in ("expert", "width")
    for format in formats
]
PLANS = [
    ("qwen3_moe", "expert"),
    ("qwen3_moe", "width"),
    ("mixtral", "width"),
    ("deepseek_v3", "expert"),
    ("gpt_oss", "expert"),
]


def outcome(model):
    settings = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with recorded_ops() as calls:
        logits = torch.stack(model.generate(**padded_batch(), **settings).logits)
    tensors = (t for name, t in (*model.named_parameters(), *model.named_buffers()) if ".experts." in name)
    size = sum(getattr(tensor, "_local_tensor", tensor).numel() for tensor in tensors)
    experts = sum(count for op, count in calls.items() if op.startswith(("fused_experts", "fused_moe_forward")))
    return {"logits": logits, "calls": experts, "size": size, "layers": calls["rotary_and_cache"]}


def whole(family, format=None):
    return patch(tiny_model(family, **UNEVEN), quantize=format, group_size=32 if format == "int4" else 128)


def refusal(action):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        action()
    return str(caught.value)


def patch_as_documented(model):
    """A plan that leaves the experts whole draws a warning, which says what to call."""
    with mock.patch.object(logging.getLogger("ex_kernels.transformers"), "handle") as log:
        patch(model)
    asked = any('shard_experts(model, by="width")' in call.args[0].getMessage() for call in log.call_args_list)
    return shard_experts(model, by="width") if asked else model


def interrupted(model):
    """Memory runs out at the second tensor of the first layer."""
    copies = iter([torch.Tensor.clone, mock.Mock(side_effect=torch.OutOfMemoryError)])
    with mock.patch.object(torch.Tensor, "clone", lambda x: next(copies)(x)), pytest.raises(torch.OutOfMemoryError):
        shard_experts(model)
    return shard_experts(model)


def run_rank(folder):
    dist.init_process_group("gloo")
    results = {(family, by, format): outcome(shard_experts(whole(family, format), by)) for family, by, format in OURS}
    for family, by in PLANS:
        plan = transformers.distributed.DistributedConfig(tp_size=2, enable_expert_parallel=by == "expert")
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / family, distributed_config=plan)
        results[family, by] = outcome(patch_as_documented(model))
    results["interrupted"] = outcome(interrupted(whole("gpt_oss")))
    results["own code"] = outcome(shard_experts(whole("gpt_oss")).double())
    model = shard_experts(whole("granitemoe"))
    actions = (
        lambda: shard_experts(model),
        lambda: shard_experts(tiny_model("mixtral")),
        lambda: shard_experts(patch(tiny_model("mixtral", intermediate_size=8)), "width"),
        lambda: patch(model, int4=True),
        lambda: model.save_pretrained(folder / "shard"),
        lambda: model(**padded_batch()),
    )
    results["refusals"] = [refusal(action) for action in actions]
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for family in dict(PLANS):
        tiny_model(family).save_pretrained(folder / family)
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("PYTHONPATH", str(Path(__file__).resolve().parents[1]), prepend=":")  # for `support`
        torchrun(__file__, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def assert_shared(shares, single):
    for share in shares:
        torch.testing.assert_close(share["logits"], single["logits"], atol=5e-5, rtol=0)
        assert share["calls"] == single["calls"] == 6
        assert share["size"] < 0.7 * single["size"]


@pytest.mark.parametrize(("family", "by", "format"), OURS)
def test_shard_experts(ranks, family, by, format):
    assert_shared([rank[family, by, format] for rank in ranks], outcome(whole(family, format)))
    assert [rank[family, by, format]["layers"] for rank in ranks] == [6, 6]


@pytest.mark.parametrize(("family", "by"), PLANS)
def test_transformers_own_plans(ranks, family, by):
    assert_shared([rank[family, by] for rank in ranks], outcome(patch(tiny_model(family))))


def test_shards_in_a_dtype_that_falls_back(ranks):
    single = outcome(whole("gpt_oss"))
    torch.testing.assert_close(ranks[1]["own code"]["logits"], single["logits"], atol=5e-5, rtol=0)


def test_a_layer_that_fails_to_be_sharded_stays_whole(ranks):
    assert_shared([rank["interrupted"] for rank in ranks], outcome(whole("gpt_oss")))


def test_refusals(ranks):
    causes = ("sharded already", "not patched", "1 parts for 2 ranks", "quantise first", "cannot be saved", "backward")
    for message, cause in zip(ranks[0]["refusals"], causes, strict=True):
        assert cause in message


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
