// Stores a piece of a key or value in a cache of its own type, or in an 8-bit one.
#pragma once

#include "core/vector.cuh"
#include "formats/cache.cuh"

namespace ex {

template <typename T, int kSize>
EX_DEVICE void store_piece(const Vector<T, kSize>& piece, float, T* target) {
  piece.store(target);
}

template <typename T, int kSize>
EX_DEVICE void store_piece(const Vector<T, kSize>& piece, float scale, uint8_t* target) {
  using Codes = std::conditional_t<kSize == 8, uint64_t, std::conditional_t<kSize == 4, uint32_t, uint8_t>>;
  float values[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) values[i] = piece[i];
  if (scale != 1) {  // exact divisions are slow
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] /= scale;
  }
  Codes codes = 0;
#pragma unroll
  for (int i = 0; i < kSize; ++i) codes |= static_cast<Codes>(E4m3Cache::narrow(values[i])) << 8 * i;
  *reinterpret_cast<Codes*>(target) = codes;
}

}  // namespace ex
