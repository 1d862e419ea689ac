"""Calls of latent_attention in which all that it must not use is poison, and their answers in float64."""

import torch

from support.memory import WILD_INTEGER


def latent_arguments(make, lengths, heads=4, rank=512, rotary=64, page=16, bound=None):
    bound = max(lengths, default=0) if bound is None else bound
    counts = [-(-length // page) for length in lengths]
    cache = make.output(sum(counts) + 2, page, rank + rotary)
    tables = make.full(WILD_INTEGER, len(lengths), -(-bound // page), dtype=torch.int32)
    owned = make.permutation(len(cache))[2:].split(counts) if lengths else ()
    for table, blocks, length in zip(tables, owned, lengths, strict=True):
        table[: len(blocks)] = blocks
        cache[_places(table, length, page)] = make.normal(length, rank + rotary)
    return {
        "out": make.output(len(lengths), heads, rank),
        "query": make.normal(len(lengths), heads, rank + rotary),
        "cache": cache,
        "block_tables": tables,
        "seq_lens": make.ints(lengths),
        "max_seq_len": bound,
        "scale": 1.5 * (rank + rotary) ** -0.5,
    }


def _places(table, length, page):
    keys = torch.arange(length, device=table.device)
    return table[keys // page].long(), keys % page


def places_of(arguments, sequence):
    """The index of a sequence's rows in the cache."""
    length = int(arguments["seq_lens"][sequence])
    return _places(arguments["block_tables"][sequence], length, arguments["cache"].shape[1])


def latent_answer(arguments):
    answer = torch.zeros_like(arguments["out"], dtype=torch.float64)
    for sequence, query in enumerate(arguments["query"].double()):
        rows = arguments["cache"][places_of(arguments, sequence)].double()
        answer[sequence] = (query @ rows.T * arguments["scale"]).softmax(-1) @ rows[:, : answer.shape[2]]
    return answer
