"""Seeded 4-bit linear layers, and writers of the checkpoint formats that share nothing with the converters."""

import random
from typing import NamedTuple

import torch


class Layer(NamedTuple):
    codes: torch.Tensor  # [N, K], 0 to 15
    zeros: torch.Tensor  # [N, G], 0 to 15
    scales: torch.Tensor  # [N, G]
    group_of: torch.Tensor  # [K]

    def values(self):
        """Exact, in float64."""
        return (self.codes - self.zeros[:, self.group_of]) * self.scales.double()[:, self.group_of]

    def weight(self):
        return self.values().to(self.scales.dtype)


class Recipe(NamedTuple):
    """A layer of 32 x 128 in tests/ops/int4/int4_formats.safetensors, and the library that packed it."""

    library: str
    format: str
    group_size: int
    zeros: range = range(16)
    dtype: torch.dtype = torch.float16
    reordered: bool = False

    @property
    def symmetric(self):
        return self.zeros == SYMMETRIC

    def layer(self):
        source = random.Random(7)  # Python promises the same sequence in every version, and torch does not

        def draw(choices, *shape):
            count = shape[0] * shape[1]
            return torch.tensor([choices[int(source.random() * len(choices))] for _ in range(count)]).view(shape)

        size = 128 if self.group_size == -1 else self.group_size
        codes, zeros = draw(range(16), 32, 128), draw(self.zeros, 32, 128 // size)
        scales = (draw(range(100, 2000), *zeros.shape) / 2**17).to(self.dtype)
        order = torch.arange(128) * (37 if self.reordered else 1) % 128
        return Layer(codes, zeros, scales, order // size)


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


def random_layer(generator, rows, k, group_size, symmetric=False):
    """Its values are exact in fp16 and bf16, and keep the size of an activation."""
    size = k if group_size == -1 else group_size
    groups = (rows, -(-k // size))
    zeros = torch.full(groups, 8) if symmetric else torch.randint(16, groups, generator=generator)
    scales = torch.randint(4, 16, groups, generator=generator) / 2**10
    return Layer(torch.randint(16, (rows, k), generator=generator), zeros, scales.half(), torch.arange(k) // size)


def _words(values, order=range(8)):
    """Each 8 values of a row as the sum of `values[order[i]] * 16**i`."""
    values = torch.nn.functional.pad(values, (0, -values.shape[1] % 8))
    return (values.unflatten(1, (-1, 8))[..., list(order)] * 16 ** torch.arange(8)).sum(2).int()


def packed(layer, format):
    """The tensors that a checkpoint has for the layer."""
    codes, zeros, scales, group_of = layer
    if format == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        tensors = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order), "scales": scales.T}
    elif format == "compressed-tensors":
        tensors = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
        if (zeros != 8).any():
            tensors["weight_zero_point"] = _words(zeros.T).T
    else:
        qzeros = _words(zeros.T - {"gptq": 1, "gptq_v2": 0}[format])
        tensors = {"qweight": _words(codes).T, "qzeros": qzeros, "scales": scales.T, "g_idx": group_of.int()}
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
