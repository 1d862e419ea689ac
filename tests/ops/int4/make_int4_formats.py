"""Writes int4_formats.safetensors: our seeded layers, each packed by its format's own library.

The libraries go into a folder of their own, so that they bring no other torch:

    pip install --no-deps --no-build-isolation --target LIBS autoawq==0.2.9 auto-gptq==0.7.1 gptqmodel==7.7.0 \
        compressed-tensors==0.21.0 loguru threadpoolctl device-smi pypcre logbar tokenicer defuser requests urllib3 \
        charset-normalizer
    PYTHONPATH=LIBS:tests python tests/ops/int4/make_int4_formats.py
"""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from support.int4_formats import RECIPES

OUTPUT = Path(__file__).parent / "int4_formats.safetensors"


def skip_package_init(name):
    """The package's models need an older transformers. Its linear layers do not."""
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def as_linear(layer):
    linear = torch.nn.Linear(*reversed(layer.codes.shape), bias=False)
    linear.weight.data = layer.weight()
    return linear


# Each of these returns the library's tensors, and the library's own reading of them.


def by_autoawq(recipe, layer):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    module = WQLinear_GEMM.from_linear(as_linear(layer), 4, recipe.group_size, False, layer.scales.T, layer.zeros.T)
    return module.state_dict(), dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, recipe.group_size).T


def by_auto_gptq(recipe, layer):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda_old import QuantLinear

    rows, k = layer.codes.shape
    module = QuantLinear(4, recipe.group_size, k, rows, bias=False)
    module.pack(as_linear(layer), layer.scales, layer.zeros.float(), layer.group_of)
    return module.state_dict(), module(torch.eye(k, dtype=recipe.dtype)).T


def by_gptqmodel(recipe, layer):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model as formats

    rows, k = layer.codes.shape
    module = TorchLinear(4, recipe.group_size, recipe.symmetric, recipe.reordered, k, rows)
    module.pack_original(as_linear(layer), layer.scales, layer.zeros.float(), layer.group_of.int())
    if recipe.format == "gptq":
        formats.convert_gptq_v2_to_v1_format_module(module, QuantizeConfig(bits=4))
    tensors = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    if recipe.format == "gptq":
        formats.convert_gptq_v1_to_v2_format_module(module, 4, torch.int32)
    return tensors, module.dequantize_weight().T


def by_compressed_tensors(recipe, layer):
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    groups = {"strategy": "channel"} if recipe.group_size == -1 else {"group_size": recipe.group_size}
    scheme = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(num_bits=4, symmetric=recipe.symmetric, **groups)
    )
    zero_points = (layer.zeros - 8).to(torch.int8)
    state = {"weight": layer.weight(), "weight_scale": layer.scales, "weight_zero_point": zero_points}
    tensors = Compressor.compress(state, scheme)
    return tensors, Compressor.decompress(tensors, scheme)["weight"]


PACKERS = {
    "autoawq": by_autoawq,
    "auto_gptq": by_auto_gptq,
    "gptqmodel": by_gptqmodel,
    "compressed-tensors": by_compressed_tensors,
}


def main():
    skip_package_init("awq")
    skip_package_init("auto_gptq")
    fixture = {}
    for name, recipe in RECIPES.items():
        layer = recipe.layer()
        tensors, reading = PACKERS[recipe.library](recipe, layer)
        if not torch.equal(reading, layer.weight()):
            sys.exit(f"{name}: {recipe.library} does not read back the values that it packed")
        fixture |= {f"{name}.{part}": tensor.contiguous().clone() for part, tensor in tensors.items()}
    versions = ", ".join(f"{library} {importlib.metadata.version(library)}" for library in PACKERS)
    save_file(fixture, OUTPUT, {"packed_by": versions})
    print(f"{OUTPUT}: {OUTPUT.stat().st_size} bytes, packed by {versions}")


if __name__ == "__main__":
    main()
