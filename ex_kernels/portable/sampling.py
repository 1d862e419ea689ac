"""The choice of the next token."""

from __future__ import annotations

from torch import Tensor

from ex_kernels.portable import serves
from ex_kernels.portable.library import PortableCall


@serves("sample", "sampling")
def sample(call: PortableCall, logits: Tensor, *settings: Tensor | None) -> Tensor:
    if len(logits) > 0:
        call.launch("sample", call.outputs, logits, *settings)
    return call.outputs
