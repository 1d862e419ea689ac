// A thread's place in its warp, and reductions over lanes.
#pragma once

#include "core/types.h"

namespace ex {

// Nothing else in core/ knows the width of a warp.
constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

EX_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// The shuffle tells the compiler that the value is the same across the warp.
EX_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

// Over each aligned group of kLanes lanes; every lane gets the same bits.
template <int kLanes = kWarpSize>
EX_DEVICE float warp_sum(float x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

EX_DEVICE uint32_t warp_max(uint32_t x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, x);
#else
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) x = max(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
#endif
}

// The sum over this lane and those below it.
template <typename T>
EX_DEVICE T warp_inclusive_sum(T x) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, x, distance);
    if (lane_index() >= distance) x += below;
  }
  return x;
}

}  // namespace ex
