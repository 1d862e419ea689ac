// E4M3 codes with float32 scales. A scale is applied as the sum of two 16-bit numbers, so it is not rounded to one.
#pragma once

#include "formats/minifloat.cuh"
#include "formats/policy.cuh"

namespace ex {

struct Fp8 : FormatPolicy<Format::kFp8> {
  template <typename T>
  class Unpacker {
   public:
    Unpacker() = default;

    // In fp16 the scale takes the codes' missing 256, which also lifts usual scales clear of the subnormal numbers.
    EX_DEVICE Unpacker(uint32_t scale_bits, uint32_t) {
      const float scale = __uint_as_float(scale_bits) * (kIsHalf<T> ? 1 << kE4m3Exponent<__half> : 1);
      high_ = pair_of<T>(scale);
      low_ = pair_of<T>(scale - to_float(high_.x));
    }

    EX_DEVICE void unpack(uint32_t word, uint32_t (&pairs)[2]) const {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        Pair<T> codes = move_e4m3<T>(j ? word : word << 8);
        if constexpr (!kIsHalf<T>) codes = __hmul2(codes, power_of_two<T>(kE4m3Exponent<T>));
        pairs[j] = bit_cast<uint32_t>(__hfma2(codes, high_, __hmul2(codes, low_)));
      }
    }

   private:
    Pair<T> high_, low_;
  };
};

}  // namespace ex
