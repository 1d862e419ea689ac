"""One attention result from two."""

from __future__ import annotations

from torch import Tensor

from ex_kernels.portable import serves
from ex_kernels.portable.library import PortableCall


@serves("merge_attention", "attention")
def merge_attention(call: PortableCall, *tensors: Tensor | None) -> None:
    call.launch("merge_attention", *tensors)
