"""GPU kernels for mixture-of-experts inference. Importing the package defines `torch.ops.ex`."""

import importlib
from typing import TYPE_CHECKING

from ex_kernels import _extension
from ex_kernels._extension import Tier, device_tier
from ex_kernels.attention import flash_attn_prefill, paged_attention
from ex_kernels.cache import reshape_and_cache, write_cache
from ex_kernels.expert_cache import fetch_experts
from ex_kernels.fused import fused_gated_linear, fused_norm_linear, gated_linear, norm_linear, residual_norm
from ex_kernels.gemm import group_gemm, hgemm, moe_expert_gemm, moe_expert_gemm_tcu
from ex_kernels.grouped_routing import grouped_topk
from ex_kernels.host_memory import map_host_memory
from ex_kernels.int4 import Int4Weight, quantize_int4
from ex_kernels.int4.ops import fused_experts_int4, fused_moe_forward_int4
from ex_kernels.latent import latent_attention
from ex_kernels.linear_attention import causal_conv1d, gated_delta_rule
from ex_kernels.linear_layer import linear
from ex_kernels.merge import merge_attention
from ex_kernels.moe import fused_experts, fused_moe_forward, moe_decode, moe_forward
from ex_kernels.moe_steps import gelu_and_mul, moe_combine_result, moe_expand_input, silu_and_mul
from ex_kernels.norm import fused_add_rms_norm, gated_rms_norm, rms_norm
from ex_kernels.quant import QuantizedWeight, quantize
from ex_kernels.quant.ops import (
    fused_experts_quantized,
    fused_moe_forward_quantized,
    group_gemm_quantized,
    linear_quantized,
)
from ex_kernels.rotary import multimodal_rotary_embedding, rotary_embedding
from ex_kernels.rotary_cache import rotary_and_cache
from ex_kernels.routing import moe_align_block_size, moe_gen_idx, moe_topk_softmax, topk_softmax
from ex_kernels.sampling import sample

__version__ = "0.2.0"

__all__ = [
    "Int4Weight",
    "QuantizedWeight",
    "Tier",
    "causal_conv1d",
    "device_tier",
    "fetch_experts",
    "flash_attn_prefill",
    "fused_add_rms_norm",
    "fused_experts",
    "fused_experts_int4",
    "fused_experts_quantized",
    "fused_gated_linear",
    "fused_moe_forward",
    "fused_moe_forward_int4",
    "fused_moe_forward_quantized",
    "fused_norm_linear",
    "gated_delta_rule",
    "gated_linear",
    "gated_rms_norm",
    "gelu_and_mul",
    "group_gemm",
    "group_gemm_quantized",
    "grouped_topk",
    "hgemm",
    "latent_attention",
    "linear",
    "linear_quantized",
    "map_host_memory",
    "merge_attention",
    "moe_align_block_size",
    "moe_combine_result",
    "moe_decode",
    "moe_expand_input",
    "moe_expert_gemm",
    "moe_expert_gemm_tcu",
    "moe_forward",
    "moe_gen_idx",
    "moe_topk_softmax",
    "multimodal_rotary_embedding",
    "norm_linear",
    "paged_attention",
    "quantize",
    "quantize_int4",
    "reshape_and_cache",
    "residual_norm",
    "rms_norm",
    "rotary_and_cache",
    "rotary_embedding",
    "sample",
    "silu_and_mul",
    "topk_softmax",
    "write_cache",
]

_extension.load()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """`ex_kernels.transformers` is imported at its first use, because transformers is optional and slow to load."""
        if name == "transformers":
            return importlib.import_module("ex_kernels.transformers")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
