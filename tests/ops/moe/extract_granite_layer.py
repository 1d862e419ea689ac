"""Save a few experts of a real model, with real activations and routing, for test_moe_real_layer.py.

    pip install "transformers==5.17.0"
    python tests/ops/moe/extract_granite_layer.py layer.pt
    EX_KERNELS_GRANITE_LAYER=layer.pt pytest tests/ops/moe/test_moe_real_layer.py

It downloads IBM's Granite 3.1 MoE (Apache-2.0, 2.7 GB) and needs about 8 GB of memory. The file is about 11 MB.
"""

import argparse

import torch
import transformers

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
KEPT_EXPERTS = 3
PROMPT = """A ferry leaves the island at 7:15 and takes 50 minutes to reach the mainland, where the bus to the city
leaves every half hour from 6:00. When is the earliest bus that a passenger can catch? Explain each step.
def moving_average(values, window):
    return [sum(values[i : i + window]) / window for i in range(len(values) - window + 1)]
Le marché du samedi ouvre à huit heures, et les meilleures pêches partent avant neuf heures.
今天下午的会议改到了明天上午十点，请提前准备好季度报告。
Tides rise twice a day because the Moon pulls harder on the near side of the Earth than on the far side."""  # noqa: RUF001


def record_blocks(model, token_ids):
    """Each MoE block with its input and output."""
    records = []
    hooks = [
        layer.block_sparse_moe.register_forward_hook(lambda block, args, out: records.append((block, args[0][0], out)))
        for layer in model.model.layers
    ]
    model.model(token_ids)
    for hook in hooks:
        hook.remove()
    return records


@torch.no_grad()
def extract():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, experts_implementation="eager"
    )
    token_ids = transformers.AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt").input_ids
    # The layer with the largest output tries the range of fp16 hardest.
    block, hidden, _ = max(record_blocks(model, token_ids), key=lambda record: record[2].abs().max())
    hidden = hidden.bfloat16().float()  # the model's own dtype, as the weights already are
    ids, weights, logits = block.router(hidden)

    experts = range(logits.shape[1])
    peaks = torch.stack([block.experts(hidden, ids, weights * (ids == e)).abs().max() for e in experts])
    by_load = ids.flatten().bincount(minlength=len(experts)).argsort(descending=True)
    kept = torch.tensor(list(dict.fromkeys([peaks.argmax().item(), *by_load.tolist()]))[:KEPT_EXPERTS])
    return {
        "hidden": hidden.bfloat16(),
        "router_logits": logits,
        "topk_weights": weights,
        "topk_ids": ids,
        "kept": kept,
        "w13": block.experts.gate_up_proj[kept].bfloat16(),
        "w2": block.experts.down_proj[kept].bfloat16(),
        "output": block.experts(hidden, ids, weights * torch.isin(ids, kept)),  # the kept experts' share, in fp32
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the file to write")
    path = parser.parse_args().output
    torch.save(extract(), path)
