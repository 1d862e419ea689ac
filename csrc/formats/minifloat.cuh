// E4M3 and E2M1 codes as 16-bit numbers, by moving bits alone, so that every GPU can do it. The exponent keeps its own
// bias, which scales the value by a power of two; subnormal codes become subnormal numbers.
#pragma once

#include "core/numeric.cuh"
#include "ptx/bits.cuh"

namespace ex {

// A code's value is the moved number times 2 to this power.
template <typename T>
constexpr int kE4m3Exponent = kIsHalf<T> ? 8 : 120;
template <typename T>
constexpr int kE2m1Exponent = kIsHalf<T> ? 14 : 126;

// From the high byte of each half.
template <typename T>
EX_DEVICE Pair<T> move_e4m3(uint32_t word) {
  constexpr int kShift = kIsHalf<T> ? 1 : 4;
  return bit_cast<Pair<T>>(ptx::mask_and_set(word, 0x80008000, (word & 0x7f007f00) >> kShift));
}

// pairs[j] is from nibbles j and j + 4.
template <typename T>
EX_DEVICE void move_e2m1(uint32_t word, Pair<T> (&pairs)[4]) {
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    if constexpr (kIsHalf<T>) {  // fp16 needs only its high byte, so four codes move together
      const uint32_t bytes =
          j ? ptx::select_bits(0x80808080, word, word >> 3) : ptx::select_bits(0x80808080, word << 4, word << 1);
      pairs[j] = bit_cast<Pair<T>>(bytes << 8 & 0x8e008e00);
      pairs[j + 2] = bit_cast<Pair<T>>(bytes & 0x8e008e00);
    } else {  // one product puts a copy of the nibble where the sign belongs, and one where the rest does
      const uint32_t nibbles = word >> 8 * j;
      pairs[2 * j] = bit_cast<Pair<T>>((nibbles & 0x000f000f) * 0x1040 & 0x81c081c0);
      pairs[2 * j + 1] = bit_cast<Pair<T>>((nibbles & 0x00f000f0) * 0x104 & 0x81c081c0);
    }
  }
}

}  // namespace ex
