// Unpacks 4-bit codes to (code - zero) * scale, rounded once.
//
// A run of 32 k fills four words. Word c holds k = 8j + 2c at nibble j and its neighbour at nibble j + 4: what lane c
// of a quad gives the matrix instruction, and each pair is one mask away from being two 16-bit numbers.
#pragma once

#include "core/numeric.cuh"
#include "ptx/bits.cuh"

namespace ex {

constexpr uint32_t kDefaultZero = 8;

// A code put into the mantissa of 1024 (fp16) or 128 (bf16) makes that number plus the code, exactly.
template <typename T>
class Int4Unpacker {
 public:
  Int4Unpacker() = default;

  EX_DEVICE Int4Unpacker(uint16_t scale_bits, uint32_t zero)
      : scale_{bit_cast<T>(scale_bits), bit_cast<T>(scale_bits)},
        zero_(bit_cast<Pair>(kMagic + zero * 0x10001)),
        shifted_zero_(bit_cast<Pair>(kMinus64 + zero * 0x100010)) {}

  // pairs[j] is k = 8j + 2c and 8j + 2c + 1.
  EX_DEVICE void unpack(uint32_t word, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Pair centred;
      if (kIsHalf && j % 2) {  // fp16 has the mantissa to take the upper nibble in place, which saves a shift
        const Pair times_16 = bit_cast<Pair>(ptx::mask_and_set(word >> 4 * (j - 1), 0x00f000f0, kMagic));
        centred = __hfma2(times_16, bit_cast<Pair>(kSixteenth), shifted_zero_);
      } else {
        centred = __hsub2(bit_cast<Pair>(ptx::mask_and_set(word >> 4 * j, 0x000f000f, kMagic)), zero_);
      }
      pairs[j] = bit_cast<uint32_t>(__hmul2(centred, scale_));
    }
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;
  static constexpr uint32_t kMagic = kIsHalf ? 0x64006400 : 0x43004300;
  static constexpr uint32_t kMinus64 = 0xd400d400, kSixteenth = 0x2c002c00;  // fp16

  Pair scale_, zero_, shifted_zero_;
};

// One run with its scale and zero, as they were loaded.
template <typename T>
struct Int4Run {
  uint4 codes;
  uint16_t scale_bits;
  uint32_t zero;

  // chunks[j] is k = 8j to 8j + 7.
  EX_DEVICE void unpack(uint4 (&chunks)[4]) const {
    const Int4Unpacker<T> unpacker(scale_bits, zero);
    uint32_t x[4], y[4], z[4], w[4];
    unpacker.unpack(codes.x, x);
    unpacker.unpack(codes.y, y);
    unpacker.unpack(codes.z, z);
    unpacker.unpack(codes.w, w);
#pragma unroll
    for (int j = 0; j < 4; ++j) chunks[j] = {x[j], y[j], z[j], w[j]};
  }
};

}  // namespace ex
