// How each step's weights reach a lane's registers, and its tokens the block's shared memory.
#pragma once

#include "gemm/gemv/operands.cuh"
#include "gemm/scheduler.cuh"
#include "ptx/gather.cuh"

namespace ex {

// A lane's four weight rows are two pairs of neighbours, one for each matrix instruction. Their columns are
// consecutive, so that its results leave in one store. If gated, the second pair has the first's up rows.
struct LaneColumns {
  int first;
  bool gated;

  // `line` is the lane's in its warp's matrix instruction.
  EX_DEVICE LaneColumns(const Projection& w, int column_tile, int line)
      : first(column_tile * tile_columns(w) + (threadIdx.x / 32 * 8 + line) * (w.gating ? 2 : 4)), gated(w.gating) {}

  EX_DEVICE bool up(int row) const { return gated && row >= 2; }
  EX_DEVICE int column(int row) const { return first + (up(row) ? row - 2 : row); }
};

// A step has one run from each of a lane's rows. A row past the edge borrows the last row.
template <typename F>
class LaneWeights {
 public:
  using Step = WeightPart<F>[2];

  // `k` is where this lane's first run begins, which may be ahead of the row.
  EX_DEVICE LaneWeights(const Projection& w, int group, LaneColumns own, int k)
      : first_group_(group * w.scaling.groups), k_(k) {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const int column = min(own.column(row), w.columns - 1);
      codes_[row] =
          static_cast<const uint16_t*>(w.weights.data) + w.weights.offset(group, column, own.up(row)) + k / F::kPairs;
      if (row % 2 == 0) scale_rows_[row / 2] = column / 2 * 2 + (own.up(row) ? w.columns : 0);
    }
  }

  // Unless it is valid, they are zero.
  EX_DEVICE void fetch(Step& pairs, const Scaling& scaling, bool valid) {
    pairs[0] = pairs[1] = {};
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      uint4& run = pairs[row / 2].runs[row % 2];
      run = ptx::load_streaming(codes_[row], valid, run);
      codes_[row] = ptx::advanced(codes_[row], 32);
    }
    const unsigned group = first_group_ + (k_ >> F::group_shift(scaling));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint64_t index = uint64_t{group} * static_cast<unsigned>(scaling.pitch) + scale_rows_[i];
      const auto* scales = static_cast<const typename F::ScaleBits*>(scaling.scales);
      WeightPart<F>& pair = pairs[i];
      pair.scales = ptx::load_few<2 * F::kScaleBytes>(scales + index, valid, pair.scales);
      if (F::kHasZeros) pair.zeros = ptx::load_few<2>(scaling.zeros + index, valid && scaling.zeros, pair.zeros);
    }
    k_ += gemv_part_k(F::kFormat);
  }

 private:
  const uint16_t* codes_[4];
  unsigned scale_rows_[2];
  int first_group_, k_;
};

// A warp brings kLoads blocks of 8 tokens. Each lane loads the very chunks that its twins in the other warps multiply,
// and a stage keeps them in the order of the lanes, so nothing meets in a bank.
template <typename F, int kLoads>
class LaneTokens {
  static constexpr int kChunks = F::kPairs;  // of a run

 public:
  static constexpr int kChunkBytes = 32 * 16, kBlockBytes = kChunks * kChunkBytes;

  // This lane has `row` of the tile, and the same place in the next blocks. A row past the edge borrows the last row.
  EX_DEVICE LaneTokens(const GemmParams& p, const GemmTile& tile, int row, int k) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int own = tile.first_row + min(row + 8 * i, tile.rows - 1);
      sources_[i] = static_cast<const uint16_t*>(p.x) + (p.source_rows ? p.source_rows[own] : own) * p.x_stride + k;
    }
  }

  // Through L1, because the chunks of a run share sectors.
  EX_DEVICE void fetch(bool valid) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (int j = 0; j < kChunks; ++j) chunks_[i][j] = ptx::load_cached(sources_[i] + 8 * j, valid, chunks_[i][j]);
      sources_[i] = ptx::advanced(sources_[i], gemv_part_k(F::kFormat));
    }
  }

  EX_DEVICE void deposit(uint32_t address) const {
#pragma unroll
    for (int i = 0; i < kLoads * kChunks; ++i) {
      ptx::store_shared(address + i * kChunkBytes, chunks_[i / kChunks][i % kChunks]);
    }
  }

 private:
  const uint16_t* sources_[kLoads];
  uint4 chunks_[kLoads][kChunks] = {};
};

}  // namespace ex
