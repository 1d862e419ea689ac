// A block's histogram of 64-bit integers in shared memory, its running sums, and the search in them.
#pragma once

#include "core/lanes.cuh"

namespace ex::sampling {

using Amount = unsigned long long;  // the type that atomicAdd takes

constexpr int kThreads = 512, kWarps = kThreads / kWarpSize;
constexpr int kBinBits = 10, kBins = 1 << kBinBits, kBinsPerThread = kBins / kThreads;

// Calls body(bin) for each of this thread's bins, in order.
template <typename Body>
EX_DEVICE void for_own_bins(Body&& body) {
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) body(static_cast<int>(threadIdx.x) * kBinsPerThread + i);
}

// An amount is two words, because a 64-bit atomic on shared memory is a loop, which crowded bins make long.
class Histogram {
 public:
  // All threads call it, once none reads the old amounts any more.
  EX_DEVICE void clear() {
    for_own_bins([&](int bin) { set(bin, 0); });
    __syncthreads();
  }

  EX_DEVICE void add(int bin, Amount amount) {
    const uint32_t low = static_cast<uint32_t>(amount);
    const bool carries = atomicAdd(&low_[bin], low) > ~low;
    if (const uint32_t high = static_cast<uint32_t>(amount >> 32) + carries) atomicAdd(&high_[bin], high);
  }

  EX_DEVICE void set(int bin, Amount amount) {
    low_[bin] = static_cast<uint32_t>(amount);
    high_[bin] = static_cast<uint32_t>(amount >> 32);
  }

  EX_DEVICE Amount operator[](int bin) const { return Amount{high_[bin]} << 32 | low_[bin]; }

  // Each bin becomes the sum of itself and those before it. All threads call it.
  EX_DEVICE void accumulate() {
    __syncthreads();
    Amount own = 0;
    for_own_bins([&](int bin) { own += (*this)[bin]; });
    Amount sum = warp_inclusive_sum(own);
    const int warp = warp_index();
    if (lane_index() == kWarpSize - 1) of_warp_[warp] = sum;
    __syncthreads();
    sum -= own;
#pragma unroll
    for (int other = 0; other < kWarps - 1; ++other) sum += other < warp ? of_warp_[other] : 0;
    for_own_bins([&](int bin) { set(bin, sum += (*this)[bin]); });
    __syncthreads();
  }

  // The rest is for running sums.

  EX_DEVICE Amount before(int bin) const { return bin > 0 ? (*this)[bin - 1] : 0; }
  EX_DEVICE Amount total() const { return (*this)[kBins - 1]; }

  // The first bin whose sum reaches `target`, or else the last.
  EX_DEVICE int reaching(Amount target) const {
    int bin = 0;
#pragma unroll
    for (int step = kBins / 2; step > 0; step /= 2) bin += (*this)[bin + step - 1] < target ? step : 0;
    return bin;
  }

 private:
  uint32_t low_[kBins], high_[kBins];
  Amount of_warp_[kWarps];
};

struct Sum {
  EX_DEVICE Amount operator()(Amount a, Amount b) const { return a + b; }
};

struct Larger {
  EX_DEVICE Amount operator()(Amount a, Amount b) const { return max(a, b); }
};

// Every lane gets the result.
template <typename Combine>
EX_DEVICE Amount warp_reduce(Amount x, Combine&& combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    x = combine(x, shuffle_xor(x, distance));
  }
  return x;
}

// Every thread gets the result.
template <typename Combine>
EX_DEVICE Amount block_reduce(Amount x, Combine&& combine) {
  __shared__ Amount of_warp[kWarps];
  x = warp_reduce(x, combine);
  const int own_warp = warp_index();
  if (lane_index() == 0) of_warp[own_warp] = x;
  __syncthreads();
  x = of_warp[0];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) x = combine(x, of_warp[warp]);
  __syncthreads();
  return x;
}

}  // namespace ex::sampling
