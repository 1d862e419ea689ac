// The two 16-bit float types.
#pragma once

#include <cuda_fp16.h>

#include "core/types.h"

#if __has_include(<cuda_bf16.h>)
#include <cuda_bf16.h>
#else
// CUDA 10.2 and HIP lack these. They only store and convert, which is all that the portable tier needs.
namespace ex {

struct __nv_bfloat16 {
  uint16_t bits;
};

struct alignas(4) __nv_bfloat162 {
  __nv_bfloat16 x, y;
};

EX_DEVICE float __bfloat162float(__nv_bfloat16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }

EX_DEVICE __nv_bfloat16 __float2bfloat16_rn(float x) {
  const uint32_t bits = __float_as_uint(x);
  return {static_cast<uint16_t>(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

EX_DEVICE __nv_bfloat162 __floats2bfloat162_rn(float low, float high) {
  return {__float2bfloat16_rn(low), __float2bfloat16_rn(high)};
}

}  // namespace ex
#endif
