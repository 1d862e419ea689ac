"""Runs Hugging Face transformers models on ex_kernels' ops.

Importing this module registers `experts_implementation="ex"` and `attn_implementation="ex"`; `patch` does the rest.
"""

from ex_kernels.transformers import _version  # noqa: F401

# isort: split
from transformers import AttentionInterface, AttentionMaskInterface

from ex_kernels.transformers._compat import ExpertsInterface
from ex_kernels.transformers.attention import attention_forward
from ex_kernels.transformers.checkpoint.errors import CheckpointError
from ex_kernels.transformers.checkpoint.loading import load, load_int4
from ex_kernels.transformers.common import NAME
from ex_kernels.transformers.experts import experts_forward
from ex_kernels.transformers.generation import release_memory
from ex_kernels.transformers.masks import create_mask
from ex_kernels.transformers.offload.model import expert_reads
from ex_kernels.transformers.patching import patch
from ex_kernels.transformers.sharding import shard_experts

__all__ = ["CheckpointError", "expert_reads", "load", "load_int4", "patch", "release_memory", "shard_experts"]

ExpertsInterface.register(NAME, experts_forward)
AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, create_mask)
