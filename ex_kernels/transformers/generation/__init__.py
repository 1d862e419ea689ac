"""Our own decode loop, behind transformers' `generate`."""

from ex_kernels.transformers.generation.entry import install, release_memory

__all__ = ["install", "release_memory"]
