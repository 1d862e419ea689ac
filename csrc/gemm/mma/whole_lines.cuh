// Turing's copy of 16-bit operands. A warp's load takes whole lines, for which L1 needs half the turns of half lines.
// The staged chunks then fill the registers, so an address is worked out anew for each load.
#pragma once

#include "gemm/mma/operands.cuh"
#include "ptx/gather.cuh"

namespace ex {

// The bytes from a thread's first weight row to that of each pass. As a kernel's argument they take no registers.
struct PassOffsets {
  int64_t bytes[8];

  explicit PassOffsets(const Projection& w) {
    for (int pass = 0; pass < 8; ++pass) {
      bytes[pass] = 2 * w.weights.offset(0, 16 * (w.gating ? pass / 2 : pass), w.gating && pass % 2);
    }
  }
};

// The steps end with K, so only the first can be ragged. kRowPasses of the eight are copied of the tile's rows.
template <int kRowPasses>
class WholeLineCopy {
  using Share = CopyShare<kTileWeightRows, WholeLineTile::kTileK, 128>;
  static_assert(Share::kPasses == 8 && WholeLineTile::kTileRows == kTileWeightRows);

 public:
  // Fetches the first step.
  EX_DEVICE WholeLineCopy(const GemmParams& p, const PassOffsets& offsets, const GemmTile& tile, int steps)
      : p_(p), offsets_(offsets) {
    const Projection& w = p.projection;
    const int k = w.size_k - steps * WholeLineTile::kTileK + Share::column();
    const WeightRow first(w, tile.column_tile, Share::row(0));
    weights_ = static_cast<const uint16_t*>(w.weights.data) + w.weights.offset(tile.group, first.column, false) + k;
    weight_passes_ = ceil_div(w.columns - first.column, 16) * (w.gating ? 2 : 1);
    x_ = static_cast<const uint16_t*>(p.x) + k;
    const int row = tile.first_row + min(Share::row(threadIdx.x % 8), tile.rows - 1);
    source_row_ = p.source_rows ? p.source_rows[row] : row;
    fetch_weights(k >= 0);
    fetch_rows(k >= 0);
  }

  EX_DEVICE void fetch_weights(bool valid) {
#pragma unroll
    for (int pass = 0; pass < 8; ++pass) {
      staged_weights_[pass] = ptx::load_streaming(reinterpret_cast<const char*>(weights_) + offsets_.bytes[pass],
                                                  valid && pass < weight_passes_);
    }
    weights_ = ptx::advanced(weights_, WholeLineTile::kTileK);
  }

  EX_DEVICE void fetch_rows(bool valid) {
#pragma unroll
    for (int pass = 0; pass < kRowPasses; ++pass) {
      staged_rows_[pass] = ptx::load_streaming(x_ + __shfl_sync(kAllLanes, source_row_, pass, 8) * p_.x_stride, valid);
    }
    x_ = ptx::advanced(x_, WholeLineTile::kTileK);
  }

  EX_DEVICE void deposit(uint32_t rows, uint32_t weights) const {
#pragma unroll
    for (int pass = 0; pass < 8; ++pass) ptx::store_shared(Share::address(weights, pass), staged_weights_[pass]);
#pragma unroll
    for (int pass = 0; pass < kRowPasses; ++pass) ptx::store_shared(Share::address(rows, pass), staged_rows_[pass]);
  }

 private:
  const GemmParams& p_;
  const PassOffsets& offsets_;
  const uint16_t *weights_, *x_;
  int weight_passes_;
  unsigned source_row_;  // each of a row's eight threads has that of one pass
  uint4 staged_weights_[8], staged_rows_[kRowPasses];
};

}  // namespace ex
