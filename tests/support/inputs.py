"""Seeded inputs, and what each device's tier takes."""

import functools

import torch

import ex_kernels
from support.memory import poisoned

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@functools.cache
def tier(device):
    return ex_kernels.device_tier(device).name


def matrix_dtypes(device):
    """Those that the tier's own code takes. The portable tier hands float32 to the torch tier's."""
    return {"torch": FLOATS, "sm70": FLOATS[:1], "sm75": FLOATS[:1]}.get(tier(device), FLOATS[:2])


class Maker:
    """Makes tensors on one device, with a default dtype, from one seed."""

    def __init__(self, device, dtype=torch.float16, seed=0):
        self.device, self.dtype = torch.device(device), dtype
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape, scale=1.0, dtype=None):
        values = torch.empty(shape, device=self.device).normal_(0, scale, generator=self.generator)
        return values.to(dtype or self.dtype)

    def integers(self, low, high, *shape, dtype=torch.int32):
        """Whole numbers from low to high - 1."""
        return torch.randint(low, high, shape, device=self.device, generator=self.generator).to(dtype)

    def permutation(self, count, dtype=torch.int32):
        return torch.randperm(count, device=self.device, generator=self.generator).to(dtype)

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, device=self.device, dtype=dtype)

    def floats(self, values, dtype=None):
        return torch.tensor(values, device=self.device, dtype=dtype or self.dtype)

    def full(self, value, *shape, dtype=None):
        return torch.full(shape, value, device=self.device, dtype=dtype or self.dtype)

    def output(self, *shape, dtype=None):
        """A buffer for an op to write, full of NaN or of a wild integer."""
        return poisoned(shape, dtype or self.dtype, self.device)
