"""The copy of flash-linear-attention in vLLM's unpacked wheel, as the delta rule's peer."""

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor
from torch.nn import functional

from ex_kernels.bench.case import Peers, Unsuitable, over
from ex_kernels.bench.linear_attention import Tokens

SOURCES = "vllm/third_party/flash_linear_attention/ops"


@cache
def _kernels(root: Path) -> SimpleNamespace:
    """Its modules, in a package of their own. The little that they ask of vLLM is answered here."""
    if not (root / SOURCES).is_dir():
        raise Unsuitable(f"{SOURCES} is missing")
    load = importlib.import_module
    triton = {
        "triton": load("triton"),
        "tl": load("triton.language"),
        "tldevice": load("triton.language.extra.libdevice"),
    }
    stand_ins = {
        "vllm.triton_utils": triton,
        "vllm.platforms": {"current_platform": SimpleNamespace(is_rocm=lambda: False, is_cuda_alike=lambda: True)},
        "vllm_fla": {"__path__": [str((root / SOURCES).resolve())]},
    }
    for name, members in stand_ins.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)
    return SimpleNamespace(
        chunked=load("vllm_fla.chunk").chunk_gated_delta_rule,
        step=load("vllm_fla.fused_recurrent").fused_recurrent_gated_delta_rule_packed_decode,
    )


def _decode(kernels: SimpleNamespace, tokens: Tokens) -> Callable[[Tensor], Tensor]:
    """This kernel takes a joined row of query, key and value, and the gates before their activations."""
    batch, heads, size = tokens.value.shape
    joined, out = torch.cat(tokens[:3], dim=1).flatten(1), torch.empty_like(tokens.value)
    gates = (-tokens.log_decay).expm1().log(), tokens.beta.logit()
    zeros, slots = tokens.beta.new_zeros(heads), torch.arange(1, batch + 1, dtype=torch.int32, device=out.device)

    def call(state: Tensor) -> Tensor:
        kernels.step(joined, *gates, zeros, zeros, size**-0.5, state, out[:, None], slots, True)
        return out

    return call


def _prefill(kernels: SimpleNamespace, tokens: Tokens, length: int) -> Callable[[Tensor], Tensor]:
    starts = torch.arange(0, len(tokens.value) + 1, length, dtype=torch.int32, device=tokens.value.device)
    options = {"output_final_state": True, "cu_seqlens": starts, "use_qk_l2norm_in_kernel": True}
    return lambda state: kernels.chunked(*(t[None] for t in tokens), initial_state=state[1:], **options)[0][0]


def delta_peers(root: Path, tokens: Tokens, states: Sequence[Tensor]) -> Peers:
    """Its states are transposed, and it takes slot 0 for padding."""
    kernels, length = _kernels(root), len(tokens.value) // len(states[0])
    theirs = [functional.pad(state.mT, (0, 0) * 3 + (1, 0)).contiguous() for state in states]
    call = _decode(kernels, tokens) if length == 1 else _prefill(kernels, tokens, length)
    return {"flash-linear-attention": over(theirs, call)}
