"""The name under which release 0.1 had, and pickled, its module of packed experts."""

from ex_kernels.transformers.layers.experts import QuantizedExperts

Int4Experts = QuantizedExperts
