"""`python -m ex_kernels chat` and `serve`."""
