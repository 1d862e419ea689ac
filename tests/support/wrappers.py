"""Small random multimodal models."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from support.models import EXPERTS, FAMILIES, GROUPED_EXPERTS, RELATIVES, SHARED, randomize

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 128}
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 16,
}
WRAPPERS = {
    "qwen3_vl_moe": (
        EXPERTS | {"head_dim": 32, "rope_parameters": _ROPE | {"mrope_section": [6, 5, 5]}},
        _TOWER | {"deepstack_visual_indexes": [], "num_position_embeddings": 16},
    ),
    "glm4v_moe": (
        GROUPED_EXPERTS | {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}},
        _TOWER,
    ),
    "mistral3": (FAMILIES["deepseek_v3"] | {"model_type": "mistral4"}, _ENCODER | {"model_type": "pixtral"}),
    "gemma4": (
        {
            "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64, "head_dim": 32,
            "global_head_dim": 32, "hidden_size_per_layer_input": 0, "sliding_window": 6,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        _ENCODER | {"num_key_value_heads": 2, "position_embedding_size": 16},
    ),
}  # fmt: skip
HYBRID_WRAPPERS = {
    "qwen3_5": (RELATIVES["qwen3_5_text"], _TOWER),
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe_text"], _TOWER),
}


def tiny_wrapper(family, dtype=torch.float32):
    text, vision = (WRAPPERS | HYBRID_WRAPPERS)[family]
    config = AutoConfig.for_model(family, text_config=SHARED | text, vision_config=dict(vision))
    return randomize(AutoModelForImageTextToText.from_config(config, dtype=dtype), family).eval()
