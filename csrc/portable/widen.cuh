// Small floats as fp32. Their bits move into float16's fields, which leaves out a power of two, and are then converted.
#pragma once

#include "formats/minifloat.cuh"

namespace ex::portable {

constexpr float kE4m3Factor = 1 << kE4m3Exponent<__half>, kE2m1Factor = 1 << kE2m1Exponent<__half>;

// Bytes `first` and `first + 2` of the word, divided by kE4m3Factor. The NaN codes stand for 480 and -480.
EX_DEVICE float2 widen_e4m3(uint32_t word, int first) {
  return __half22float2(move_e4m3<__half>(first ? word : word << 8));
}

// Nibbles `first` and `first + 4` of the word, divided by kE2m1Factor.
EX_DEVICE float2 widen_e2m1(uint32_t word, int first) {
  __half2 pairs[4];
  move_e2m1<__half>(word, pairs);
  return __half22float2(pairs[first]);
}

}  // namespace ex::portable
