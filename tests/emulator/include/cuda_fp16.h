// float16 for g++, through the processor's own conversions.
#pragma once

#include "cuda_runtime_api.h"

struct __half {
  uint16_t bits;
};

struct alignas(4) __half2 {
  __half x, y;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half x) { return x.bits; }
inline float __half2float(__half x) { return emulator::same_bits<_Float16>(x); }
inline __half __float2half_rn(float x) { return emulator::same_bits<__half>(static_cast<_Float16>(x)); }
inline __half2 __floats2half2_rn(float low, float high) { return {__float2half_rn(low), __float2half_rn(high)}; }
inline float2 __half22float2(__half2 pair) { return {__half2float(pair.x), __half2float(pair.y)}; }
