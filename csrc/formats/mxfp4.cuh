// E2M1 codes, with a power of two for each 32.
#pragma once

#include "formats/minifloat.cuh"
#include "formats/policy.cuh"

namespace ex {

struct Mxfp4 : FormatPolicy<Format::kMxfp4> {
  template <typename T>
  class Unpacker {
   public:
    Unpacker() = default;

    // The byte is the exponent of a float32 or a bf16, but for 0, which stands for their largest subnormal power.
    EX_DEVICE Unpacker(uint32_t scale_bits, uint32_t)
        : scale_(kIsHalf<T> ? pair_of<T>(bit_cast<float>(scale_bits << 23))
                            : bit_cast<Pair<T>>(max(scale_bits * 0x00800080, 0x00400040u))) {}

    // Two products, because the scale times the codes' missing power may pass the dtype's range.
    EX_DEVICE void unpack(uint32_t word, uint32_t (&pairs)[4]) const {
      Pair<T> codes[4];
      move_e2m1<T>(word, codes);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = bit_cast<uint32_t>(__hmul2(__hmul2(codes[j], power_of_two<T>(kE2m1Exponent<T>)), scale_));
      }
    }

   private:
    Pair<T> scale_;
  };
};

}  // namespace ex
