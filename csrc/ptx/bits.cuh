#pragma once

#include "ptx/arch.cuh"

namespace ex::ptx {

#ifdef EX_PORTABLE
EX_DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) { return (word & mask) | bits; }
EX_DEVICE uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t bits) { return (word & mask) ^ bits; }
EX_DEVICE uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros) { return (ones & mask) | (zeros & ~mask); }

template <int kLow, int kHigh>
EX_DEVICE uint32_t extend_bytes(uint32_t word) {
  const auto extended = [=](int byte) -> uint32_t {
    return static_cast<uint16_t>(static_cast<int8_t>(word >> 8 * byte));
  };
  return extended(kLow) | extended(kHigh) << 16;
}
#else
// (word & mask) | bits in one instruction; with two constants the compiler would spend two.
EX_DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// (word & mask) ^ bits
EX_DEVICE uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// (ones & mask) | (zeros & ~mask)
EX_DEVICE uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(ones) : "r"(mask), "r"(zeros));
  return ones;
}

// Bytes kLow and kHigh of `word`, each sign-extended to 16 bits.
template <int kLow, int kHigh>
EX_DEVICE uint32_t extend_bytes(uint32_t word) {
  asm("prmt.b32 %0, %0, %0, %1;" : "+r"(word) : "n"(0x8080 | kHigh * 0x1100 | kLow * 0x11));
  return word;
}
#endif

}  // namespace ex::ptx
