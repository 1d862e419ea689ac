// What the GEMVs of dense products share.
#pragma once

#include "gemm/gemv/kernel.cuh"
#include "ptx/sm90.cuh"

namespace ex {

struct DenseEntry : WholeGrid {
  static constexpr GemvRole kRole = GemvRole::kDense;
  int tokens;

  static EX_DEVICE int count() { return 1; }
  static EX_DEVICE int expert(int) { return 0; }
  EX_DEVICE int x_row(int, int token) const { return token < tokens ? token : -1; }
  EX_DEVICE int out_row(int, int token) const { return x_row(0, token); }
};

// The kernel ahead may be writing the weights, so until it ends they can only be brought into L2. A thread takes one
// row of its block's first items.
template <typename F, typename Entry>
EX_DEVICE void prefetch_first_items(const GemvParams& p, const Entry& entry) {
#if EX_TIER == 90
  const Projection& w = p.projection;
  const int team = threadIdx.x / kGemvWeightRows, in_tile = threadIdx.x % kGemvWeightRows;
  const int64_t column = int64_t{team * entry.blocks() + entry.block()} * p.tile_columns + in_tile;
  if (team >= p.teams || in_tile >= p.tile_columns || column >= w.columns || p.prefetch_k == 0) return;
  ptx::prefetch_bytes(static_cast<const uint16_t*>(w.weights.data) + w.weights.offset(0, column, false),
                      p.prefetch_k / 8 * F::kBits);
  if constexpr (F::kPacked) {
    const auto* scales = static_cast<const typename F::ScaleBits*>(w.scaling.scales) + (column - in_tile);
    const int groups = ceil_div(p.prefetch_k, 1 << w.scaling.shift);
    for (int group = in_tile; group < groups; group += kGemvWeightRows) {
      ptx::prefetch_l2(scales + int64_t{group} * w.scaling.pitch);
    }
  }
#endif
}

}  // namespace ex
