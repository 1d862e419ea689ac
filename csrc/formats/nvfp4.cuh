// E2M1 codes, with an E4M3 scale for each 16. Their product is exact in both dtypes, also when it is divided by 128,
// which lets one multiplication do. That factor and the global scale are applied to the accumulators.
#pragma once

#include "formats/minifloat.cuh"
#include "formats/policy.cuh"

namespace ex {

struct Nvfp4 : FormatPolicy<Format::kNvfp4> {
  static constexpr int kGlobalExponent = 7;
  static constexpr float kGlobalFactor = 1 << kGlobalExponent;

  template <typename T>
  class Unpacker {
   public:
    Unpacker() = default;

    // The two scales of a run, which have no sign.
    EX_DEVICE Unpacker(uint32_t scale_bits, uint32_t) {
      constexpr int kExponent = kE4m3Exponent<T> + kE2m1Exponent<T> - kGlobalExponent;
      scales_ = bit_cast<Pair<T>>(__byte_perm(scale_bits, 0, 0x4140) << (kIsHalf<T> ? 7 : 4));
      if constexpr (!kIsHalf<T>) scales_ = __hmul2(scales_, power_of_two<T>(kE4m3Exponent<T>));
      scales_ = __hmul2(scales_, power_of_two<T>(kIsHalf<T> ? kExponent : kExponent - kE4m3Exponent<T>));
    }

    EX_DEVICE void unpack(uint32_t word, uint32_t (&pairs)[4]) const {
      Pair<T> codes[4];
      move_e2m1<T>(word, codes);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const T scale = j < 2 ? scales_.x : scales_.y;
        pairs[j] = bit_cast<uint32_t>(__hmul2(codes[j], Pair<T>{scale, scale}));
      }
    }

   private:
    Pair<T> scales_;
  };
};

}  // namespace ex
