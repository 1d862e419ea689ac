"""The ways in which families choose a token's experts from its router's logits."""

from __future__ import annotations

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from ex_kernels.transformers.routers import renormalizes

_TOPK_SOFTMAX = torch.ops.ex.topk_softmax.default
_GROUPED_TOPK = torch.ops.ex.grouped_topk.default


class Routing(Protocol):
    def __call__(self, logits: Tensor, router: Any, block: Any) -> tuple[Tensor, Tensor]:
        """Weights and ids, `[T, k]`. `block` is the module that holds the router and the experts."""


def _sigmoid(logits: Tensor, router: Any, block: Any) -> tuple[Tensor, Tensor]:
    """DeepSeek-V3's. Its heirs leave out some settings, or keep them in the block."""
    settings = block.__dict__ | router.__dict__
    if (cap := settings.get("router_logit_softcapping", 0)) > 0:
        logits = (logits.float() / cap).tanh_().mul_(cap)
    bias = (block if "e_score_correction_bias" in block._buffers else router).e_score_correction_bias
    scale = settings.get("routed_scaling_factor", settings.get("router_scaling_factor", 1.0))
    groups = settings.get("num_group", 1), settings.get("topk_group", 1)
    return _GROUPED_TOPK(logits, router.top_k, *groups, renormalizes(router), bias=bias, scale=scale)


def _group_maximum(logits: Tensor, router: Any, block: Any) -> tuple[Tensor, Tensor]:
    """DeepSeek-V2's softmax, which may be limited to the groups with the best single experts."""
    if router.topk_method == "greedy":
        weights, ids = _TOPK_SOFTMAX(logits, router.top_k, False)
    else:
        groups = logits.softmax(1).unflatten(1, (router.num_group, -1))
        peaks = groups.amax(2)
        allowed = torch.zeros_like(peaks).scatter_(1, peaks.topk(router.topk_group).indices, 1.0)
        weights, ids = (groups * allowed[..., None]).flatten(1).topk(router.top_k)
    return weights if router.routed_scaling_factor == 1 else weights * router.routed_scaling_factor, ids


def _biased_softmax(logits: Tensor, router: Any, block: Any) -> tuple[Tensor, Tensor]:
    """ERNIE's bias changes the choice alone."""
    shares = logits.softmax(1)
    ids = (shares + router.moe_statics.e_score_correction_bias).topk(router.top_k).indices
    weights = shares.gather(1, ids)
    return weights / weights.sum(1, keepdim=True).clamp_(min=router.norm_min), ids


def _sparse_mixer(logits: Tensor, router: Any, block: Any) -> tuple[Tensor, Tensor]:
    """PhiMoE takes the best two. Each one's weight is its softmax among the remaining logits that are close to it."""
    logits = logits.float()
    best, ids = logits.topk(2)
    rivals = torch.stack([logits, logits.scatter(1, ids[:, :1], -math.inf)], 1)
    gaps = rivals - best[..., None]
    far = -gaps / torch.maximum(logits.abs()[:, None], best[..., None]) > 2 * router.router_jitter_noise
    return gaps.masked_fill_(far, -math.inf).exp_().sum(2).reciprocal_(), ids


# Plain softmax is not here: it runs inside the experts' launch.
ROUTINGS: dict[str, Routing] = {
    "sigmoid": _sigmoid,
    "group maximum": _group_maximum,
    "biased softmax": _biased_softmax,
    "sparse mixer": _sparse_mixer,
}
