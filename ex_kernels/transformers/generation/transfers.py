"""Copies between the host and a device that make neither wait for the other."""

from __future__ import annotations

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would first wait for all that the GPU has queued."""
    if device.type != "cuda" or values.numel() == 0:
        return values.to(device)
    return values.contiguous().pin_memory().to(device, non_blocking=True)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class Download:
    """A tensor on its way to the host. `result` waits for it, and not for the work that was queued after it."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.to("cpu", non_blocking=True, copy=True)  # into pinned memory
        self._arrived = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def result(self) -> Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._values.clone()
