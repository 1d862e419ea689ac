// Gated products that pass float16's range, as they do in models that were trained in bfloat16.
//
// The first product of an expert stores such a value as an escape: one of float16's NaN codes, whose ten bits hold two
// of exponent and eight of mantissa, for 2^16 up to 2^20. The second product takes escapes divided by kShrink, and its
// result is multiplied by that. The GEMM divides their whole rows; the GEMV multiplies them apart from the rest.
#pragma once

#include "core/numeric.cuh"

namespace ex {

constexpr float kShrink = 16;
constexpr float kHalfOverflow = 65520;  // the least that rounds to infinity

// Ten ones stay a NaN, and stand for 2^20 and more too.
EX_DEVICE uint32_t escape(float x) {
  const uint32_t code = (__float_as_uint(fabsf(x)) - ((127 + 16) << 23) + (1 << 14)) >> 15;
  return (__float_as_uint(x) >> 16 & 0x8000) | 0x7c00 | min(code, 0x3ffu);
}

// Packs the products in pairs, and calls escaped(i) for each that needed an escape. Lanes may diverge.
template <typename T, int kWords, typename Escaped>
EX_DEVICE void pack_products(const float* products, uint32_t (&words)[kWords], Escaped escaped) {
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = pack_pair<T>(products[2 * i], products[2 * i + 1]);
  if constexpr (kIsHalf<T>) {
    float peak = fabsf(products[0]);
#pragma unroll
    for (int i = 1; i < 2 * kWords; ++i) peak = fmaxf(peak, fabsf(products[i]));
    if (__builtin_expect(!(peak >= kHalfOverflow), 1)) return;
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      if (!(fabsf(products[i]) >= kHalfOverflow)) continue;
      words[i / 2] = __byte_perm(words[i / 2], escape(products[i]), i % 2 ? 0x5410 : 0x3254);
      escaped(i);
    }
  }
}

// All ones in each half that is an escape or a NaN.
EX_DEVICE uint32_t escaped_halves(uint32_t pair) {
  return (((pair & 0x7c007c00) + 0x04000400) >> 15 & 0x00010001) * 0xffff;
}

// Each half, read as an escape and divided by kShrink.
EX_DEVICE uint32_t shrunk_escapes(uint32_t pair) {
  constexpr uint32_t kTwoToThe12 = 0x6c006c00;
  const uint32_t codes = pair & 0x03ff03ff, not_numbers = ((codes + 0x00010001) >> 10 & 0x00010001) * 0x7fff;
  return (pair & 0x80008000) | (kTwoToThe12 + 4 * codes) | not_numbers;
}

// The pair's values divided by kShrink.
EX_DEVICE uint32_t shrink(uint32_t pair) {
  const uint32_t small = bit_cast<uint32_t>(__hmul2(bit_cast<__half2>(pair), power_of_two<__half>(-4)));
  return (shrunk_escapes(pair) & escaped_halves(pair)) | (small & ~escaped_halves(pair));
}

EX_DEVICE uint4 shrink(uint4 chunk) { return {shrink(chunk.x), shrink(chunk.y), shrink(chunk.z), shrink(chunk.w)}; }

// Only the escapes, divided by kShrink; or only the other values.
EX_DEVICE uint4 keep_escapes(uint4 chunk, bool escapes) {
  const auto keep = [&](uint32_t pair) {
    const uint32_t large = shrunk_escapes(pair), mask = escaped_halves(pair);
    return (escapes ? large : pair) & (escapes ? mask : ~mask);
  };
  return {keep(chunk.x), keep(chunk.y), keep(chunk.z), keep(chunk.w)};
}

}  // namespace ex
