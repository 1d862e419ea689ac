"""The choice of each row's next token."""

from __future__ import annotations

import torch
from torch import Tensor

from ex_kernels._checks import FLOATS, INDICES, Call
from ex_kernels._registry import define
from ex_kernels.torch_tier import sampling as torch_tier

MAX_VOCABULARY = 2**22  # a row's masses then add up in 63 bits


def _check(
    call: Call,
    logits: Tensor,
    uniform: Tensor | None,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    repetition_penalty: Tensor | None,
    seen: Tensor | None,
) -> Tensor:
    call.dtype("logits", logits, *FLOATS)
    rows, size = call.shape("logits", logits, "B", "V")
    call.limit("logits", rows, "rows")
    call.between("logits", size, 1, MAX_VOCABULARY, "vocabulary size")
    for name, setting in (
        ("uniform", uniform),
        ("temperature", temperature),
        ("top_k", top_k),
        ("top_p", top_p),
        ("min_p", min_p),
        ("repetition_penalty", repetition_penalty),
    ):
        if setting is not None:
            call.dtype(name, setting, *(INDICES if name == "top_k" else (torch.float32,)))
            call.shape(name, setting, rows)
    if seen is not None:
        call.dtype("seen", seen, torch.bool)
        call.shape("seen", seen, rows, size)
    elif repetition_penalty is not None:
        call.refuse_type("seen", seen, "a tensor beside repetition_penalty")
    return logits.new_empty(rows, dtype=torch.int64)


_SAMPLE = define(
    "sample(Tensor logits, Tensor? uniform=None, *, Tensor? temperature=None, Tensor? top_k=None, Tensor? top_p=None, "
    "Tensor? min_p=None, Tensor? repetition_penalty=None, Tensor? seen=None) -> Tensor",
    _check,
    torch_tier.sample,
)


def sample(
    logits: Tensor,
    uniform: Tensor | None = None,
    *,
    temperature: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    seen: Tensor | None = None,
) -> Tensor:
    """Each row's next token, as int64 `[B]`.

    The penalty, the temperature, top-k, top-p and min-p apply in that order, as in transformers. Each is a float32
    tensor `[B]`, or None for its neutral value. NaN counts as -inf, and a row with nothing above -inf gives 0.

    Args:
        logits: `[B, V]`.
        uniform: In [0, 1). The choice is the first token, by id, at which the sum of the kept probabilities passes it.
            None is greedy: the first largest logit after the penalty.
        temperature: Divides the logits. 1 is neutral, and 0 makes the row greedy.
        top_k: int32 or int64. Keeps the k largest and their ties. 0 is neutral.
        top_p: Keeps the fewest largest tokens whose probabilities reach it, and at least one. 1 is neutral.
        min_p: Drops the tokens whose probability is below this share of the largest. 0 is neutral.
        repetition_penalty: Divides the positive logits of seen tokens, and multiplies the negative. 1 is neutral.
        seen: bool `[B, V]`, the tokens that the penalty applies to.
    """
    return _SAMPLE(
        logits, uniform, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p,
        repetition_penalty=repetition_penalty, seen=seen,
    )  # fmt: skip
