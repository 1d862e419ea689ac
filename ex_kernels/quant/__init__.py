"""Packed weights: one class for each format, and the quantiser. docs/formats.md gives the layouts."""

from ex_kernels.quant.fp8 import Fp8Weight
from ex_kernels.quant.int4 import Int4Weight
from ex_kernels.quant.int8 import Int8Weight
from ex_kernels.quant.mxfp4 import Mxfp4Weight
from ex_kernels.quant.nvfp4 import Nvfp4Weight
from ex_kernels.quant.quantizer import quantize
from ex_kernels.quant.weight import FORMATS, QuantizedWeight

__all__ = [
    "FORMATS",
    "Fp8Weight",
    "Int4Weight",
    "Int8Weight",
    "Mxfp4Weight",
    "Nvfp4Weight",
    "QuantizedWeight",
    "quantize",
]
