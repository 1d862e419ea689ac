"""Writes int4_formats.safetensors: our seeded layers, each packed by its format's own library.

The libraries go into a folder of their own, so that they bring no other torch:

    pip install --no-deps --no-build-isolation --target LIBS autoawq==0.2.9 auto-gptq==0.7.1 gptqmodel==7.7.0 \
        compressed-tensors==0.21.0 loguru threadpoolctl device-smi pypcre logbar tokenicer defuser requests urllib3 \
        charset-normalizer auto-round==0.16.1 nvidia-modelopt==0.49.0 py-cpuinfo omegaconf \
        antlr4-python3-runtime==4.9.3 pulp scipy nvidia-ml-py pillow datasets pyarrow pandas dill multiprocess \
        xxhash python-dateutil six pytz aiohttp multidict yarl propcache attrs aiosignal frozenlist aiohappyeyeballs
    PYTHONPATH=LIBS:tests python tests/ops/int4/make_int4_formats.py
"""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from support.float_formats import BLOCK, CONFIGS, float_layer
from support.int4_formats import LOAD_ONLY_RECIPES, RECIPES, fixed_draws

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
    module = QuantLinear(recipe.bits, recipe.group_size, k, rows, bias=False)
    module.pack(as_linear(layer), layer.scales, layer.zeros.float(), layer.group_of)
    return module.state_dict(), module(torch.eye(k, dtype=recipe.dtype)).T


def by_gptqmodel(recipe, layer):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model as formats

    rows, k = layer.codes.shape
    module = TorchLinear(recipe.bits, recipe.group_size, recipe.symmetric, recipe.reordered, k, rows)
    module.pack_original(as_linear(layer), layer.scales, layer.zeros.float(), layer.group_of.int())
    if recipe.format == "gptq":
        formats.convert_gptq_v2_to_v1_format_module(module, QuantizeConfig(bits=recipe.bits))
    tensors = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    if recipe.format == "gptq":
        formats.convert_gptq_v1_to_v2_format_module(module, recipe.bits, torch.int32)
    return tensors, module.dequantize_weight().T


def by_compressed_tensors(recipe, layer):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    groups = {"strategy": "channel"} if recipe.group_size == -1 else {"group_size": recipe.group_size}
    scheme = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(num_bits=recipe.bits, symmetric=recipe.symmetric, **groups)
    )
    zero_points = (layer.zeros - 2 ** (recipe.bits - 1)).to(torch.int8)
    state = {"weight": layer.weight(), "weight_scale": layer.scales, "weight_zero_point": zero_points}
    compressor = BaseCompressor.get_value_from_registry(recipe.format.replace("compressed-tensors", "pack-quantized"))
    tensors = compressor.compress(state, scheme)
    return tensors, compressor.decompress(tensors, scheme)["weight"]


def by_auto_round(recipe, layer):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    rows, depth = layer.codes.shape
    kind = (qlinear_torch_zp if recipe.format == "gptq" else qlinear_torch).QuantLinear
    module = kind(recipe.bits, recipe.group_size, depth, rows, bias=False)
    module.device = "cpu"  # as its exporter sets it
    module.pack(as_linear(layer), layer.scales, layer.zeros.float(), device="cpu")
    return module.state_dict(), module(torch.eye(depth, dtype=recipe.dtype)).T


def floats_by_compressed_tensors(layout, layer):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    config, scales = CONFIGS[layout], layer.tensors["weight_scale"]
    scheme = QuantizationScheme(targets=["Linear"], weights=config["config_groups"]["group_0"]["weights"])
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    state = {name: tensor for name, tensor in layer.tensors.items() if name == "weight_global_scale"}
    state["weight_scale"] = 2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    tensors = compressor.compress(state | {"weight": layer.values}, scheme)
    return tensors, compressor.decompress(tensors, scheme)["weight"]


def floats_by_modelopt(layout, layer):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    scales = layer.tensors["weight_scale"]
    if layout == "modelopt_nvfp4":
        weight, scales, factor = NVFP4QTensor.quantize(layer.values, 16, scales, layer.tensors["weight_scale_2"])
        reading = weight.dequantize(torch.float32, scale=scales, double_scale=factor, block_sizes={-1: 16})
        return {"weight": weight._quantized_data, "weight_scale": scales, "weight_scale_2": factor}, reading
    blocks = {"block_sizes": {-2: BLOCK[0], -1: BLOCK[1]}} if layout.endswith("block") else {}
    weight, found = FP8QTensor.quantize(layer.values, **blocks)
    tensors = {"weight": weight._quantized_data, "weight_scale": found.view(scales.shape)}
    return tensors, weight.dequantize(torch.float32, scale=found, **blocks)


def floats_by_transformers(layout, layer):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if layout == "openai_mxfp4":  # its writer needs a GPU, so this is its reading of our bytes
        return layer.tensors, convert_moe_packed_tensors(*(t[None] for t in layer.tensors.values()))[0].T
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=BLOCK))
    written = Fp8Quantize(quantizer).convert({"layer.weight": layer.values})
    tensors = {key.removeprefix("layer."): tensor for key, tensor in written.items()}
    return tensors, Fp8Dequantize(quantizer)._dequantize_one(*tensors.values())


PACKERS = {
    "autoawq": by_autoawq,
    "auto_gptq": by_auto_gptq,
    "gptqmodel": by_gptqmodel,
    "compressed-tensors": by_compressed_tensors,
    "auto_round": by_auto_round,
}
FLOAT_PACKERS = {"compressed": floats_by_compressed_tensors, "modelopt": floats_by_modelopt}


def layers():
    """Each one's name and values, and what its library wrote and read."""
    for name, recipe in (RECIPES | LOAD_ONLY_RECIPES).items():
        layer = recipe.layer()
        yield name, layer.weight(), *PACKERS[recipe.library](recipe, layer)
    for name in CONFIGS:
        layer = float_layer(fixed_draws(), name, 32, 128)
        yield name, layer.values, *FLOAT_PACKERS.get(name.partition("_")[0], floats_by_transformers)(name, layer)


def main():
    for package in ("awq", "auto_gptq"):
        skip_package_init(package)
    fixture = {}
    for name, values, tensors, reading in layers():
        if not torch.equal(reading.float(), values.float()):
            sys.exit(f"{name}: the library does not read back the values that it packed")
        fixture |= {f"{name}.{part}": tensor.contiguous().clone() for part, tensor in tensors.items()}
    versions = ", ".join(
        f"{library} {importlib.metadata.version(library)}" for library in (*PACKERS, "nvidia-modelopt", "transformers")
    )
    save_file(fixture, OUTPUT, {"packed_by": versions})
    print(f"{OUTPUT}: {OUTPUT.stat().st_size} bytes, packed by {versions}")


if __name__ == "__main__":
    main()
