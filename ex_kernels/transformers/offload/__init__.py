"""Experts that wait in host memory, behind a cache on the GPU."""
