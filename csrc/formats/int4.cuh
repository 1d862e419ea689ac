// (code - zero) * scale, rounded once. A code put into the mantissa of 1024 (fp16) or 128 (bf16) makes that number
// plus the code, exactly.
#pragma once

#include "formats/policy.cuh"

namespace ex {

struct Int4 : FormatPolicy<Format::kInt4> {
  template <typename T>
  class Unpacker {
   public:
    Unpacker() = default;

    EX_DEVICE Unpacker(uint32_t scale_bits, uint32_t zero)
        : scale_(pair_of_bits<T>(scale_bits)),
          zero_(bit_cast<Pair<T>>(kMagic + zero * 0x10001)),
          shifted_zero_(bit_cast<Pair<T>>(kMinus64 + zero * 0x100010)) {}

    EX_DEVICE void unpack(uint32_t word, uint32_t (&pairs)[4]) const {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        Pair<T> centred;
        if (kIsHalf<T> && j % 2) {  // fp16 has the mantissa to take the upper nibble in place, which saves a shift
          const auto times_16 = bit_cast<Pair<T>>(ptx::mask_and_set(word >> 4 * (j - 1), 0x00f000f0, kMagic));
          centred = __hfma2(times_16, power_of_two<T>(-4), shifted_zero_);
        } else {
          centred = __hsub2(bit_cast<Pair<T>>(ptx::mask_and_set(word >> 4 * j, 0x000f000f, kMagic)), zero_);
        }
        pairs[j] = bit_cast<uint32_t>(__hmul2(centred, scale_));
      }
    }

   private:
    static constexpr uint32_t kMagic = kIsHalf<T> ? 0x64006400 : 0x43004300;
    static constexpr uint32_t kMinus64 = 0xd400d400;  // fp16

    Pair<T> scale_, zero_, shifted_zero_;
  };
};

}  // namespace ex
