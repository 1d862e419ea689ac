// A thread's place in its warp, and reductions over lanes.
#pragma once

#include "core/types.h"

namespace ex {

// A warp is a logical group of 32 threads. The hardware's may hold two of them, which the shuffles here keep apart.
constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

EX_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

#ifdef EX_PORTABLE
// Exchanges a value of one or two words, a word at a time.
template <typename T, typename Exchange>
EX_DEVICE T exchange_words(T x, Exchange exchange) {
  static_assert(sizeof(T) % 4 == 0, "lanes exchange whole words");
  int words[sizeof(T) / 4];
  __builtin_memcpy(words, &x, sizeof(T));
#pragma unroll
  for (int& word : words) word = exchange(word);
  __builtin_memcpy(&x, words, sizeof(T));
  return x;
}

#define EX_SHUFFLE(kind, x, lane) exchange_words(x, [=](int word) { return kind(kAllLanes, word, lane, kWarpSize); })
#else
#define EX_SHUFFLE(kind, x, lane) kind(kAllLanes, x, lane)
#endif

// All lanes of the warp call these three. They order no memory.
template <typename T>
EX_DEVICE T shuffle(T x, int lane) {
  return EX_SHUFFLE(__shfl_sync, x, lane);
}

template <typename T>
EX_DEVICE T shuffle_xor(T x, int distance) {
  return EX_SHUFFLE(__shfl_xor_sync, x, distance);
}

template <typename T>
EX_DEVICE T shuffle_up(T x, int distance) {
  return EX_SHUFFLE(__shfl_up_sync, x, distance);
}

#undef EX_SHUFFLE

#ifdef EX_PORTABLE
// A bit for each lane of the warp in which `holds` is not 0.
EX_DEVICE unsigned lanes_where(int holds) {
  unsigned lanes = holds ? 1u << lane_index() : 0;
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) lanes |= shuffle_xor(lanes, distance);
  return lanes;
}

EX_DEVICE bool any_lane(int holds) { return lanes_where(holds) != 0; }

// A barrier for the warp's memory accesses, which every thread of the block must reach.
EX_DEVICE void sync_every_warp() { __syncthreads(); }

// Only a hint that the lanes should go on together.
EX_DEVICE void converge_warp() {}
#else
EX_DEVICE unsigned lanes_where(int holds) { return __ballot_sync(kAllLanes, holds); }
EX_DEVICE bool any_lane(int holds) { return __any_sync(kAllLanes, holds); }
EX_DEVICE void sync_every_warp() { __syncwarp(); }
EX_DEVICE void converge_warp() { __syncwarp(); }
#endif

// The shuffle tells the compiler that the value is the same across the warp.
EX_DEVICE int warp_index() { return shuffle(threadIdx.x / kWarpSize, 0); }

// Over each aligned group of kLanes lanes; every lane gets the same bits.
template <int kLanes = kWarpSize>
EX_DEVICE float warp_sum(float x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) x += shuffle_xor(x, distance);
  return x;
}

template <typename T>
EX_DEVICE T warp_max_by_shuffles(T x) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    const T other = shuffle_xor(x, distance);
    x = other > x ? other : x;
  }
  return x;
}

EX_DEVICE uint32_t warp_max(uint32_t x) {
#if !defined(EX_PORTABLE) && __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, x);
#else
  return warp_max_by_shuffles(x);
#endif
}

// The sum over this lane and those below it.
template <typename T>
EX_DEVICE T warp_inclusive_sum(T x) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T below = shuffle_up(x, distance);
    if (lane_index() >= distance) x += below;
  }
  return x;
}

}  // namespace ex
