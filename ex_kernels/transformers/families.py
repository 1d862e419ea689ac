"""The model families whose decoder layers run on our ops: one record each, by the text model's `model_type`.

A record holds what a layer's modules do not show. Biases, sinks, head norms, shared experts and delta rule layers are
used wherever a layer has them. Each family's code hands the mask to its attention function without looking at it.
"""

from __future__ import annotations

from typing import Literal, NamedTuple


class Family(NamedTuple):
    """The defaults are Llama's, with Mixtral's routing."""

    attention: Literal["plain", "latent"] = "plain"
    # Which layers see only `config.sliding_window` keys. With "some", `config.layer_types` names them.
    sliding: Literal["none", "all", "some"] = "none"
    qk_norm: Literal["each head", "all heads", "after rotary"] = "each head"
    output_gate: Literal["none", "sigmoid", "softplus"] = "none"  # from half of q_proj, and from g_proj
    clips_qkv: bool = False  # to `config.clip_qkv`

    pairs: Literal["halves", "neighbours"] = "halves"  # which two numbers of a head rotary turns together
    angles: Literal["twice", "once", "complex"] = "twice"  # how the rotary module returns each
    angles_by_layer_type: bool = False
    position_axes: int = 1  # a multimodal model has time, height and width, which are equal for text

    norms: Literal["before", "after", "both"] = "before"  # each of a layer's two blocks
    routing: Literal["softmax", "sigmoid", "group maximum", "biased softmax", "sparse mixer", "gemma4"] = "softmax"
    wide_router: bool = False  # multiplies in float32
    multipliers: bool = False  # on the embeddings, the blocks' outputs and the logits
    caps_logits: bool = False  # at `config.final_logit_softcapping`

    wrappers: tuple[str, ...] = ()  # multimodal models that compute just what this text model does, given text alone


FAMILIES = {
    "deepseek_v2": Family(attention="latent", angles="complex", routing="group maximum", wide_router=True),
    "deepseek_v3": Family(attention="latent", routing="sigmoid", wide_router=True),
    "dots1": Family(sliding="some", routing="sigmoid", wide_router=True),
    "ernie4_5_moe": Family(pairs="neighbours", routing="biased softmax", wide_router=True),
    "flex_olmo": Family(qk_norm="all heads", norms="after"),
    "gemma": Family(),
    "gemma2": Family(sliding="some", norms="both", caps_logits=True),
    "gemma4_text": Family(
        sliding="some", angles_by_layer_type=True, norms="both", routing="gemma4", caps_logits=True,
        wrappers=("gemma4",),
    ),
    "glm4_moe": Family(routing="sigmoid", wide_router=True),
    "glm4_moe_lite": Family(attention="latent", routing="sigmoid", wide_router=True),
    "glm4v_moe_text": Family(position_axes=3, routing="sigmoid", wide_router=True, wrappers=("glm4v_moe",)),
    "gpt_oss": Family(sliding="some", angles="once"),
    "granite": Family(multipliers=True),
    "granitemoe": Family(multipliers=True),
    "granitemoeshared": Family(multipliers=True),
    "hunyuan_v1_moe": Family(qk_norm="after rotary"),
    "hy_v3": Family(routing="sigmoid", wide_router=True),
    "laguna": Family(sliding="some", output_gate="softplus", angles_by_layer_type=True, routing="sigmoid"),
    "llama": Family(),
    "mellum": Family(sliding="some", angles_by_layer_type=True),
    "minimax_m2": Family(qk_norm="all heads", routing="sigmoid"),
    "mistral": Family(sliding="all"),
    "mixtral": Family(sliding="all"),
    "olmoe": Family(qk_norm="all heads", clips_qkv=True),
    "phi3": Family(sliding="all"),
    "phimoe": Family(sliding="all", routing="sparse mixer"),
    "qwen2": Family(sliding="some"),
    "qwen2_moe": Family(sliding="some"),
    "qwen3": Family(sliding="some"),
    "qwen3_5_moe_text": Family(output_gate="sigmoid", position_axes=3, wrappers=("qwen3_5_moe",)),
    "qwen3_5_text": Family(output_gate="sigmoid", position_axes=3, wrappers=("qwen3_5",)),
    "qwen3_moe": Family(sliding="all"),
    "qwen3_next": Family(output_gate="sigmoid"),
    "qwen3_vl_moe_text": Family(position_axes=3, wrappers=("qwen3_vl_moe",)),
    "solar_open": Family(routing="sigmoid", wide_router=True),
}  # fmt: skip
UNKNOWN_FAMILY = "its model type is not one of the families that our layers know"


def family_of(config: object) -> Family | None:
    return FAMILIES.get(getattr(config, "model_type", ""))
