// Finds the sequences of a prefill that would keep a few blocks busy after the rest have ended, such as a decode row on
// a long context beside a prompt. Their works are cut into pieces, which form the front of the list.
#pragma once

#include "attention/common/work.cuh"

namespace ex::attention {

template <int kThreads>
class LongSequences {
 public:
  static constexpr int kMostSequences = 2048;
  static constexpr int kFrontPerBlock = 4;  // a piece is about this fraction of a block's share, or more
  static constexpr int kLeastKeys = 256;

  // By the whole block. The front has at most `capacity` entries.
  EX_DEVICE void find(const Params& params, int tile_rows, int capacity) {
    const int each = ceil_div(params.sequences, kThreads);
    const int first = min(static_cast<int>(threadIdx.x) * each, params.sequences);
    const int end = min(first + each, params.sequences);
    float cost = 0;
    for (int sequence = first; sequence < end; ++sequence) {
      const Work whole = make_work(params, sequence, 0, 0, INT_MAX);
      ends_[sequence] = ceil_div(whole.rows, tile_rows);
      keys_[sequence] =
          min(int64_t{whole.key_end - whole.key_begin}, int64_t{params.window_left} + tile_rows + params.window_right);
      cost += static_cast<float>(ends_[sequence]) * keys_[sequence];
    }
    const float unit = fmaxf(sum_over_block(cost).total * params.kv_heads / capacity, kLeastKeys);

    // Counts are exact as floats wherever they are small enough to be used.
    float entries = 0;
    for (int sequence = first; sequence < end; ++sequence) {
      // Whole tiles of rows pay more for their partial results, and gain nothing from going first in one piece.
      const int tiles = ends_[sequence];
      const int pieces = keys_[sequence] / (tiles == 1 ? unit : 2 * fmaxf(unit, 2 * kLeastKeys));
      if (tiles == 1 || pieces > 1) entries += static_cast<float>(tiles) * params.kv_heads * pieces;
      ends_[sequence] = fminf(entries, capacity + 1);
    }
    const Sums sums = sum_over_block(entries);
    for (int sequence = first; sequence < end; ++sequence) {
      ends_[sequence] = sums.total <= capacity ? ends_[sequence] + static_cast<int>(sums.before) : 0;
    }
    __syncthreads();
  }

  // Where a sequence's entries are in the front. A sequence that is not long has none.
  EX_DEVICE int start(int sequence) const { return sequence > 0 ? ends_[sequence - 1] : 0; }
  EX_DEVICE int entries(int sequence) const { return ends_[sequence] - start(sequence); }

 private:
  struct Sums {
    float before, total;
  };

  EX_DEVICE Sums sum_over_block(float own) {
    const float through = warp_inclusive_sum(own);
    __syncthreads();
    if (lane_index() == 31) warp_sums_[threadIdx.x / 32] = through;
    __syncthreads();
    Sums sums{through - own, 0};
#pragma unroll
    for (int warp = 0; warp < kThreads / 32; ++warp) {
      if (warp < threadIdx.x / 32) sums.before += warp_sums_[warp];
      sums.total += warp_sums_[warp];
    }
    return sums;
  }

  int ends_[kMostSequences];  // of each one's entries; its tiles of rows until those are known
  int keys_[kMostSequences];  // the most that one of its tiles sees
  float warp_sums_[kThreads / 32];
};

}  // namespace ex::attention
