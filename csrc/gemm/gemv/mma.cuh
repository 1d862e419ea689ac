// 16 weight rows times 8 tokens, from registers that were loaded as they lie in memory.
//
// A sum over k may take its terms in any order, so a lane passes any 8 consecutive k of rows line() and line() + 8 and
// of token line(): whole 16-byte loads. The four lanes of a line pass different k, told apart by run().
#pragma once

#include "tile/mma.cuh"

namespace ex {

// finish() gives each lane rows row() and row() + 8 of tokens token() and token() + 1, in that order: x, y, z, w.
// Lane i + 16 has the same tokens as lane i, and rows 4 further on. With two chains, an instruction need not wait for
// the one before.
template <typename Mma, int kChains = 2>
struct GemvMma {
  float acc[kChains][4] = {};

  static EX_DEVICE int line() { return lane_index() / 4; }
  static EX_DEVICE int run() { return lane_index() % 4; }
  static EX_DEVICE int row() { return line(); }
  static EX_DEVICE int token() { return 2 * run(); }

  EX_DEVICE void step(uint4 low, uint4 high, uint4 x) {
    if constexpr (Mma::kTier == 75) {
      ptx::mma_m16n8k8(acc[0], low.x, high.x, x.x);
      ptx::mma_m16n8k8(acc[kChains - 1], low.y, high.y, x.y);
      ptx::mma_m16n8k8(acc[0], low.z, high.z, x.z);
      ptx::mma_m16n8k8(acc[kChains - 1], low.w, high.w, x.w);
    } else {
      ptx::mma_m16n8k16<typename Mma::Element>(acc[0], {low.x, high.x, low.y, high.y}, x.x, x.y);
      ptx::mma_m16n8k16<typename Mma::Element>(acc[kChains - 1], {low.z, high.z, low.w, high.w}, x.z, x.w);
    }
  }

  EX_DEVICE float4 finish() const {
    const auto total = [&](int i) { return kChains == 1 ? acc[0][i] : acc[0][i] + acc[kChains - 1][i]; };
    return {total(0), total(1), total(2), total(3)};
  }
};

// On Volta each quad pair is one run, and finish() adds the four up. The halves of the rows are always two chains.
template <int kChains>
struct GemvMma<Mma<70, __half>, kChains> {
  float acc[2][8] = {};

  static EX_DEVICE int line() { return lane_index() % 4 + lane_index() / 16 * 4; }
  static EX_DEVICE int run() { return lane_index() / 4 % 4; }
  static EX_DEVICE int row() { return lane_index() % 2 + run() % 2 * 2 + lane_index() / 16 * 4; }
  static EX_DEVICE int token() { return (lane_index() & 2) + run() / 2 * 4; }

  EX_DEVICE void step(uint4 low, uint4 high, uint4 x) {
    ptx::mma_m8n8k4<false>(acc[0], low.x, low.y, x.x, x.y);
    ptx::mma_m8n8k4<false>(acc[1], high.x, high.y, x.x, x.y);
    ptx::mma_m8n8k4<false>(acc[0], low.z, low.w, x.z, x.w);
    ptx::mma_m8n8k4<false>(acc[1], high.z, high.w, x.z, x.w);
  }

  EX_DEVICE float4 finish() const { return {total(acc[0]), total(acc[0] + 1), total(acc[1]), total(acc[1] + 1)}; }

 private:
  // Run q ends with the total of s[2q].
  static EX_DEVICE float total(const float* s) { return trade(trade(s[0], s[4], 8), trade(s[2], s[6], 8), 4); }

  // The lane without `bit` ends with both lanes' `first`, the one with it with both lanes' `second`.
  static EX_DEVICE float trade(float first, float second, int bit) {
    const bool set = lane_index() & bit;
    return (set ? second : first) + __shfl_xor_sync(kAllLanes, set ? first : second, bit);
  }
};

}  // namespace ex
