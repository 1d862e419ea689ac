"""`ex_kernels.quant.layout` for 4 bits."""

from functools import partial

from ex_kernels.quant import Int4Weight, layout

RUN = layout.K_MULTIPLE
GROUP_SIZES = layout.GROUP_SIZES
CODES_PER_WORD = layout.codes_per_word(Int4Weight.bits)
SYMMETRIC_ZERO = Int4Weight.middle_code
MAX_ZERO = Int4Weight.max_zero

pack = partial(layout.pack, bits=Int4Weight.bits)
unpack = partial(layout.unpack, bits=Int4Weight.bits)
