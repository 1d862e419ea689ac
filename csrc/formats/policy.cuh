// What the kernels know of a weight format. Each format derives from FormatPolicy, and adds
//
//   template <typename T> class Unpacker {
//     Unpacker(uint32_t scale_bits, uint32_t zero);
//     void unpack(uint32_t word, uint32_t (&pairs)[kPairs]) const;  // pairs[j] is k = 8j + 2c and its neighbour
//   };
#pragma once

#include "core/numeric.cuh"
#include "formats/format.h"
#include "ptx/bits.cuh"

namespace ex {

template <Format kWhich>
struct FormatPolicy {
  static constexpr Format kFormat = kWhich;
  static constexpr bool kPacked = kWhich != Format::kPlain;
  static constexpr int kBits = info_of(kWhich).bits, kScaleBytes = info_of(kWhich).scale_bytes;
  static constexpr int kPairs = 16 / kBits;  // in a word
  static constexpr int kRunK = 128 / kBits;
  static constexpr uint32_t kDefaultZero = info_of(kWhich).default_zero;
  static constexpr bool kHasZeros = kDefaultZero != 0, kHasGlobalScales = info_of(kWhich).has_global_scales;
  static constexpr bool kGroupsOf32 = info_of(kWhich).fixed_group == 32;
  static constexpr float kGlobalFactor = 1;  // what the unpacked values lack besides the global scale
  using ScaleBits =
      std::conditional_t<kScaleBytes == 1, uint8_t, std::conditional_t<kScaleBytes == 2, uint16_t, uint32_t>>;

  static EX_DEVICE int group_shift(const Scaling& scaling) { return kGroupsOf32 ? 5 : scaling.shift; }
};

// 16-bit weights.
struct Plain : FormatPolicy<Format::kPlain> {
  template <typename T>
  struct Unpacker {
    EX_DEVICE Unpacker(uint32_t, uint32_t) {}
    EX_DEVICE void unpack(uint32_t word, uint32_t (&pairs)[1]) const { pairs[0] = word; }
  };
};

// chunks[j] is k = 8j to 8j + 7 of the run.
template <typename Unpacker, int kChunks>
EX_DEVICE void unpack_run(const Unpacker& unpacker, uint4 run, uint4 (&chunks)[kChunks]) {
  uint32_t x[kChunks], y[kChunks], z[kChunks], w[kChunks];
  unpacker.unpack(run.x, x);
  unpacker.unpack(run.y, y);
  unpacker.unpack(run.z, z);
  unpacker.unpack(run.w, w);
#pragma unroll
  for (int j = 0; j < kChunks; ++j) chunks[j] = {x[j], y[j], z[j], w[j]};
}

}  // namespace ex
