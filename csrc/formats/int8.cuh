// (code - zero) * scale, rounded once; the difference is exact in both dtypes.
#pragma once

#include "formats/policy.cuh"

namespace ex {

struct Int8 : FormatPolicy<Format::kInt8> {
  template <typename T>
  class Unpacker {
   public:
    Unpacker() = default;

    EX_DEVICE Unpacker(uint32_t scale_bits, uint32_t zero)
        : scale_(pair_of_bits<T>(scale_bits)), zero_(biased(zero * 0x10001)) {}

    EX_DEVICE void unpack(uint32_t word, uint32_t (&pairs)[2]) const {
#pragma unroll
      for (int j = 0; j < 2; ++j) pairs[j] = bit_cast<uint32_t>(__hmul2(__hsub2(biased(word >> 8 * j), zero_), scale_));
    }

   private:
    // The low byte of each half, plus a constant. bf16's mantissa takes seven bits, so the eighth chooses between
    // subtracting 256 and 128.
    static EX_DEVICE Pair<T> biased(uint32_t bytes) {
      if constexpr (kIsHalf<T>) return bit_cast<Pair<T>>(ptx::mask_and_set(bytes, 0x00ff00ff, 0x64006400));
      return __hsub2(bit_cast<Pair<T>>(ptx::mask_and_set(bytes, 0x007f007f, 0x43004300)),
                     bit_cast<Pair<T>>(ptx::mask_and_flip(bytes, 0x00800080, 0x43804380)));
    }

    Pair<T> scale_, zero_;
  };
};

}  // namespace ex
