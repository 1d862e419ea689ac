"""Seeded linear layers in the float layouts of checkpoints, written by code that shares nothing with the converters."""

from typing import NamedTuple

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn
BLOCK = [16, 64]


def _compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "symmetric": True} | weights}
    group["input_activations"] = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


CONFIGS = {
    "fp8_block": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK},
    "compressed_fp8_block": _compressed("float-quantized", num_bits=8, strategy="block", block_structure=BLOCK),
    "compressed_fp8_channel": _compressed("float-quantized", num_bits=8, strategy="channel"),
    "compressed_fp8_tensor": _compressed("float-quantized", num_bits=8, strategy="tensor"),
    "compressed_nvfp4": _compressed("nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16),
    "compressed_mxfp4": _compressed("mxfp4-pack-quantized", num_bits=4, strategy="group", group_size=32),
    "modelopt_fp8_tensor": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "modelopt_fp8_block": {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
    "modelopt_nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "openai_mxfp4": {"quant_method": "mxfp4"},
}


class FloatLayer(NamedTuple):
    values: torch.Tensor  # [N, K] in float32, and exact in 16 bits
    tensors: dict


def _spread(scales, height, width, rows, depth):
    return scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :depth]


def _fp8(draw, layout, rows, depth):
    height, width = {"block": BLOCK, "channel": (1, depth), "tensor": (rows, depth)}[layout.rpartition("_")[2]]
    codes = draw([*range(1, 0x70), *range(0x81, 0xF0)], rows, depth).to(torch.uint8).view(E4M3)
    codes.view(torch.uint8)[::height, ::width] = 0x7E  # each block's largest, as a quantiser leaves it
    scales = draw([8, 16] if layout == "fp8_block" else range(8, 16), -(-rows // height), -(-depth // width)) / 2**12
    values = codes.float() * _spread(scales, height, width, rows, depth)
    if layout.endswith("tensor"):
        scales = scales.view(() if layout.startswith("modelopt") else 1)
    elif layout == "modelopt_fp8_block":
        scales = scales[:, None, :, None]
    return FloatLayer(
        values, {"weight": codes, "weight_scale_inv" if layout == "fp8_block" else "weight_scale": scales}
    )


def float_layer(draw, layout, rows, depth):
    """`draw(choices, rows, columns)` gives random integers."""
    if "fp8" in layout:
        return _fp8(draw, layout, rows, depth)
    codes = draw([*range(8), *range(9, 16)], rows, depth)
    pairs = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    if layout.endswith("mxfp4"):
        exponents = draw(range(120, 123), rows, depth // 32)
        values = E2M1[codes] * _spread(2.0 ** (exponents - 127), 1, 32, rows, depth)
        names = ("weight_blocks", "weight_scales") if layout == "openai_mxfp4" else ("weight_packed", "weight_scale")
        pairs = pairs.view(rows, -1, 16) if layout == "openai_mxfp4" else pairs
        return FloatLayer(values, dict(zip(names, (pairs, exponents.to(torch.uint8)), strict=True)))
    scales, factor = draw(range(4, 16), rows, depth // 16).float(), draw([2, 4], 1, 1).view(()) / 2**10
    if layout == "modelopt_nvfp4":
        factor *= 0.75
        tensors = {"weight": pairs, "weight_scale_2": factor}
    else:
        tensors = {"weight_packed": pairs, "weight_global_scale": 1 / factor[None]}
    values = E2M1[codes] * _spread(scales, 1, 16, rows, depth) * factor
    return FloatLayer(values, tensors | {"weight_scale": scales.to(E4M3)})
