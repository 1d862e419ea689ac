// One policy for each format of a KV cache. A format of kBytes = 1 also converts, in registers and on any GPU.
#pragma once

#include "formats/cache_format.h"
#include "formats/minifloat.cuh"

namespace ex {

// In the queries' own type.
struct PlainCache {
  static constexpr int kBytes = 2;
};

// Widened codes are in units of cache_unit, which the host folds into the scales. The NaN codes widen to 480 and -480.
struct E4m3Cache {
  static constexpr int kBytes = 1;
  static_assert(cache_unit(DType::kFloat8, DType::kFloat16) == 1 << kE4m3Exponent<__half>);

  // Bytes kLow and kHigh of `word`, as two numbers. Unlike move_e4m3 this takes any two bytes, and its shift goes left,
  // which the multiplier can do beside the logic unit.
  template <typename T, int kLow, int kHigh>
  static EX_DEVICE uint32_t widen_pair(uint32_t word) {
    constexpr uint32_t kShift = kIsHalf<T> ? 7 : 4;
    const uint32_t moved = ptx::extend_bytes<kLow, kHigh>(word) << kShift & (0x8000 | 0x7f << kShift) * 0x10001u;
    if constexpr (kIsHalf<T>) {
      return moved;
    } else {  // products of numbers this small would underflow even in fp32
      return bit_cast<uint32_t>(__hmul2(bit_cast<Pair<T>>(moved), power_of_two<T>(kE4m3Exponent<T>)));
    }
  }

  template <typename T>
  static EX_DEVICE uint4 widen(uint2 codes) {
    return {widen_pair<T, 0, 1>(codes.x), widen_pair<T, 2, 3>(codes.x), widen_pair<T, 0, 1>(codes.y),
            widen_pair<T, 2, 3>(codes.y)};
  }

  // The nearest code, with ties to even. It saturates at 448, and keeps NaN.
  static EX_DEVICE uint32_t narrow(float x) {
    const float size = fminf(fabsf(x), 448);
    const uint32_t bits = __float_as_uint(size);
    const uint32_t normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    const uint32_t subnormal = __float_as_uint(size + 0x1p14f) & 0xf;  // the sum's last place is 2^-9
    return x != x ? 0x7f : (__float_as_uint(x) >> 24 & 0x80) | (size < 0x1p-6f ? subnormal : normal);
  }
};

}  // namespace ex
