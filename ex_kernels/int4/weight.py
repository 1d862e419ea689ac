"""`Int4Weight`, under the name that pickles know it by."""

from ex_kernels.quant.int4 import Int4Weight

__all__ = ["LAYOUT_VERSION", "Int4Weight"]

LAYOUT_VERSION = Int4Weight.version
