"""Small random transformers models of each family, and a record of the ops that they run."""

import contextlib
import inspect
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, LlamaModel

CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"  # its keyword
VOCABULARY, WINDOW = 96, 6
SHARED = {
    "vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
GROUPED_EXPERTS = {
    "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_group": 4, "topk_group": 2,
    "first_k_dense_replace": 0,
}  # fmt: skip
HYBRID = EXPERTS | {
    "shared_expert_intermediate_size": 32, "head_dim": 64, "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
}  # fmt: skip
LATENT = {
    "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}  # fmt: skip
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
FAMILIES = {
    "qwen3_moe": EXPERTS | {"head_dim": 64, "norm_topk_prob": True},
    "qwen3_5_moe_text": HYBRID,
    "mixtral": LOCAL_EXPERTS | {"sliding_window": WINDOW},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2, "clip_qkv": 2.0},
    "granitemoe": LOCAL_EXPERTS | {"attention_multiplier": 0.1, "residual_multiplier": 0.7},
    "deepseek_v3": GROUPED_EXPERTS | LATENT,
    "gpt_oss": LOCAL_EXPERTS | {"head_dim": 32, "sliding_window": WINDOW},
}  # fmt: skip
RELATIVES = {
    "gemma": {"head_dim": 32},
    "gemma2": {"head_dim": 32, "sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "glm4_moe": GROUPED_EXPERTS | {"head_dim": 32, "use_qk_norm": True},
    "granite": {"attention_multiplier": 0.1},
    "granitemoeshared": LOCAL_EXPERTS | {"attention_multiplier": 0.1, "shared_intermediate_size": 32},
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "phi3": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3": {"head_dim": 32},
    "qwen3_next": HYBRID,
    "qwen3_5_text": {name: value for name, value in HYBRID.items() if "expert" not in name and "moe" not in name},
    "deepseek_v2": GROUPED_EXPERTS | LATENT | {
        "q_lora_rank": None, "topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0,
        "first_k_dense_replace": 1,
    },
    "dots1": GROUPED_EXPERTS | ALTERNATING | {"n_shared_experts": 1},
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 64, "use_bias": True},
    "flex_olmo": {"num_experts": 8, "num_experts_per_tok": 2},
    "gemma4_text": ALTERNATING | {
        "head_dim": 32, "global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2,
        "moe_intermediate_size": 64, "final_logit_softcapping": 30.0,
    },
    "glm4_moe_lite": GROUPED_EXPERTS | LATENT | {"v_head_dim": 32},
    "hunyuan_v1_moe": {"num_experts": 8, "moe_topk": 2, "head_dim": 32},
    "hy_v3": EXPERTS | {"head_dim": 32},
    "laguna": EXPERTS | ALTERNATING | {
        "head_dim": 32, "shared_expert_intermediate_size": 32, "num_attention_heads_per_layer": [6, 4],
        "moe_router_logit_softcapping": 2.0, "moe_routed_scaling_factor": 1.5,
    },
    "mellum": EXPERTS | ALTERNATING | {"head_dim": 32},
    "minimax_m2": LOCAL_EXPERTS | {"head_dim": 32},
    "phimoe": LOCAL_EXPERTS | {"sliding_window": WINDOW, "router_jitter_noise": 0.2, "lm_head_bias": True},
    "solar_open": {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32},
}  # fmt: skip


def randomize(model, family):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        if "bias" in name or "sinks" in name or "A_log" in name:
            values *= 0.3
        elif tensor.dim() <= 1:
            values = tensor.float() + 0.2 * values
        elif "embed" not in name:
            values *= tensor.shape[1 if family == "gpt_oss" and tensor.dim() == 3 else -1] ** -0.5
        tensor.copy_(values.bfloat16().half())
    return model


def tiny_model(family, device="cpu", dtype=torch.float32, attention="eager", experts="eager", **settings):
    """The same weights at each call, exact in 16 bits, and large enough that every part shows in the logits."""
    config = AutoConfig.for_model(family, **SHARED | (FAMILIES | RELATIVES).get(family, {}) | settings)
    model = AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation=attention, experts_implementation=experts
    )
    return randomize(model, family).to(device).eval()


def in_single_parts(model):
    """A hook has a patched model run its own layers, in which single parts are ours."""
    for layer in model.get_decoder().layers:
        layer.register_forward_pre_hook(look)
    return model


def look(module, arguments):
    """A hook that does nothing, and can be pickled."""


def padded_batch(device="cpu", lengths=(11, 4, 9), side="left"):
    width = max(lengths)
    ids = torch.randint(2, VOCABULARY, (len(lengths), width), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = (mask.flip(1) if side == "left" else mask).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


class _Calls(Counter):
    """By op. `operands` holds the address of each tensor that one was given."""

    def __init__(self):
        super().__init__()
        self.operands = set()

    @property
    def of_packed_experts(self):
        return self["fused_experts_quantized"] + self["fused_moe_forward_quantized"]


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = _Calls()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ex":
            self.calls[op.overloadpacket.__name__] += 1
            self.calls.operands.update(given.data_ptr() for given in args if isinstance(given, torch.Tensor))
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def recorded_ops():
    """Counts the calls of each `torch.ops.ex` op."""
    with _Recorder() as recorder:
        yield recorder.calls
