"""Seeded integer linear layers, and writers of the checkpoint formats that share nothing with the converters."""

import random
from typing import NamedTuple

import torch


class Layer(NamedTuple):
    codes: torch.Tensor  # [N, K], unsigned
    zeros: torch.Tensor  # [N, G]
    scales: torch.Tensor  # [N, G]
    group_of: torch.Tensor  # [K]
    bits: int = 4

    def values(self):
        """Exact, in float64."""
        return (self.codes - self.zeros[:, self.group_of]) * self.scales.double()[:, self.group_of]

    def weight(self):
        return self.values().to(self.scales.dtype)


def fixed_draws():
    source = random.Random(7)  # Python promises the same sequence in every version, and torch does not

    def draw(choices, *shape):
        count = shape[0] * shape[1]
        return torch.tensor([choices[int(source.random() * len(choices))] for _ in range(count)]).view(shape)

    return draw


class Recipe(NamedTuple):
    """A layer of 32 x 128 in tests/ops/int4/int4_formats.safetensors, and the library that packed it."""

    library: str
    format: str
    group_size: int
    zeros: range = range(16)
    dtype: torch.dtype = torch.float16
    reordered: bool = False
    bits: int = 4

    @property
    def symmetric(self):
        return list(self.zeros) == [2 ** (self.bits - 1)]

    def layer(self):
        draw = fixed_draws()
        size = 128 if self.group_size == -1 else self.group_size
        codes, zeros = draw(range(2**self.bits), 32, 128), draw(self.zeros, 32, 128 // size)
        scales = (draw(range(100, 2000) if self.bits == 4 else range(1, 8), *zeros.shape) / 2**17).to(self.dtype)
        order = torch.arange(128) * (37 if self.reordered else 1) % 128
        return Layer(codes, zeros, scales, order // size, self.bits)


SYMMETRIC = range(8, 9)
RECIPES = {
    "awq": Recipe("autoawq", "awq", 32),
    "auto_gptq": Recipe("auto_gptq", "gptq", 32, range(1, 16)),  # it cannot store a zero point of 0
    "auto_gptq_whole_rows": Recipe("auto_gptq", "gptq", -1, SYMMETRIC),
    "gptqmodel_v1": Recipe("gptqmodel", "gptq", 32),
    "gptqmodel_v2": Recipe("gptqmodel", "gptq_v2", 64),
    "gptqmodel_reordered": Recipe("gptqmodel", "gptq", 32, SYMMETRIC, reordered=True),
    "compressed": Recipe("compressed-tensors", "compressed-tensors", 128, SYMMETRIC, torch.bfloat16),
    "compressed_zero_points": Recipe("compressed-tensors", "compressed-tensors", 32),
    "compressed_channels": Recipe("compressed-tensors", "compressed-tensors", -1),
}
LOAD_ONLY_RECIPES = {  # the converters of ex_kernels.int4 do not take these
    "auto_gptq_8_bits": Recipe("auto_gptq", "gptq", 32, range(1, 256), bits=8),
    "gptqmodel_8_bits_reordered": Recipe("gptqmodel", "gptq", 32, range(256), reordered=True, bits=8),
    "auto_round": Recipe("auto_round", "gptq_v2", 32),
    "auto_round_as_gptq": Recipe("auto_round", "gptq", 64, range(128, 129), bits=8),
    "compressed_8_bits": Recipe("compressed-tensors", "compressed-tensors", 64, range(256), bits=8),
    "compressed_bytes": Recipe("compressed-tensors", "int-quantized", -1, range(128, 129), bits=8),
}


def random_layer(generator, rows, depth, group_size, symmetric=False, bits=4, order_seed=None):
    """Its values are exact in fp16, and in bf16 too with 4 bits, and keep the size of an activation."""
    size, top = depth if group_size == -1 else group_size, 2**bits
    groups = (rows, -(-depth // size))
    zeros = torch.full(groups, top // 2) if symmetric else torch.randint(top, groups, generator=generator)
    scales = torch.randint(4, 16 if bits == 4 else 8, groups, generator=generator) / 2 ** (10 if bits == 4 else 13)
    order = torch.arange(depth)
    if order_seed is not None:
        order = torch.randperm(depth, generator=torch.Generator().manual_seed(order_seed))
    return Layer(torch.randint(top, (rows, depth), generator=generator), zeros, scales.half(), order // size, bits)


def _words(values, bits, order=None):
    """Each word of a row as the sum of `values[order[i]] * 2 ** (bits * i)`."""
    count = 32 // bits
    values = torch.nn.functional.pad(values, (0, -values.shape[1] % count)).unflatten(1, (-1, count))
    return (values[..., list(order or range(count))] * 2 ** (bits * torch.arange(count))).sum(2).int()


def packed(layer, format):
    """The tensors that a checkpoint has for the layer."""
    codes, zeros, scales, group_of, bits = layer
    if format == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        tensors = {"qweight": _words(codes.T, 4, order), "qzeros": _words(zeros.T, 4, order), "scales": scales.T}
    elif format == "compressed-tensors":
        tensors = {"weight_packed": _words(codes, bits), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor(codes.shape)
        if (zeros != 2 ** (bits - 1)).any():
            tensors["weight_zero_point"] = _words(zeros.T, bits).T
        if (group_of.diff() < 0).any():
            tensors["weight_g_idx"] = group_of.int()
    else:
        qzeros = _words(zeros.T - {"gptq": 1, "gptq_v2": 0}[format], bits)
        tensors = {"qweight": _words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": group_of.int()}
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
