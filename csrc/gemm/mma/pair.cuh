// Turing's GEMM for tall groups of 16-bit [N][K] weights. L1's bandwidth is its limit, so a block is a pair of tall
// tiles that share their rows, with four warps each, and a stage has 64 k, so that every load takes whole lines.
//
// There is room for one stage. The next waits in registers, and a warp's fragments are loaded one slice of 8 k ahead of
// their products. Schedule, for the eight slices of a step:
//   multiply 0 to 5; barrier; store the next step; multiply 6; barrier; request the step after it; multiply 7.
#pragma once

#include "gemm/mma/kernel.cuh"
#include "ptx/gather.cuh"

namespace ex {

// A slice holds one chunk of each of the rows, and then of each tile's weight rows, so all addresses differ by
// constants. The padding puts the chunks of a line in different banks.
struct PairStage {
  static constexpr int kSlices = 8, kStepK = 8 * kSlices, kChunkBytes = 16;
  static constexpr int kSliceBytes = (TallTile::kTileRows + 2 * kTileWeightRows + 1) * kChunkBytes;
  static_assert(kSlices * kSliceBytes <= kPairSharedBytes);

  uint32_t base;

  EX_DEVICE uint32_t row(int index) const { return base + index * kChunkBytes; }
  EX_DEVICE uint32_t weight_row(int index) const {
    return row(TallTile::kTileRows + threadIdx.y * kTileWeightRows + index);
  }
};

// In one pass, a tile's threads copy 16 lines.
constexpr int kPassLines = 16, kWeightPasses = kTileWeightRows / kPassLines;

// The bytes from a thread's first weight row to that of each pass. As a kernel's argument they take no registers.
struct PassOffsets {
  int64_t bytes[kWeightPasses];

  explicit PassOffsets(const Projection& w) {
    for (int pass = 0; pass < kWeightPasses; ++pass) {
      bytes[pass] = 2 * w.weights.offset(0, kPassLines * (w.gating ? pass / 2 : pass), w.gating && pass % 2);
    }
  }
};

// Each tile's threads bring its weights, and half of each of kRowBlocks blocks of 32 rows. The steps end with K, so
// only the first can be ragged. A row past the edge borrows the last row, and weights past the edge stay zero.
template <int kRowBlocks>
class PairCopy {
 public:
  // Fetches the first step.
  EX_DEVICE PairCopy(const GemmParams& p, const PassOffsets& offsets, const GemmTile& tile, int steps)
      : offsets_(offsets) {
    const Projection& w = p.projection;
    const int k = w.size_k - steps * PairStage::kStepK + 8 * slice();
    const WeightRow first(w, tile.column_tile, line());
    weights_ = static_cast<const uint16_t*>(w.weights.data) + w.weights.offset(tile.group, first.column, false) + k;
    weight_passes_ = ceil_div(w.columns - first.column, kPassLines) * (w.gating ? 2 : 1);
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      const int row = tile.first_row + min(own_row(block), tile.rows - 1);
      rows_[block] = static_cast<const uint16_t*>(p.x) + (p.source_rows ? p.source_rows[row] : row) * p.x_stride + k;
    }
    fetch(k >= 0);
  }

  // Unless it is valid, the registers keep their values.
  EX_DEVICE void fetch(bool valid) {
    const int passes = valid ? weight_passes_ : 0;
#pragma unroll
    for (int pass = 0; pass < kWeightPasses; ++pass) {
      const char* const source = reinterpret_cast<const char*>(weights_) + offsets_.bytes[pass];
      staged_weights_[pass] = ptx::load_streaming(source, pass < passes, staged_weights_[pass]);
    }
    weights_ = ptx::advanced(weights_, PairStage::kStepK);
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      staged_rows_[block] = ptx::load_streaming(rows_[block], valid, staged_rows_[block]);
      rows_[block] = ptx::advanced(rows_[block], PairStage::kStepK);
    }
  }

  EX_DEVICE void deposit(PairStage stage) const {
    const PairStage own{stage.base + slice() * PairStage::kSliceBytes};
#pragma unroll
    for (int pass = 0; pass < kWeightPasses; ++pass) {
      ptx::store_shared(own.weight_row(line()) + pass * kPassLines * own.kChunkBytes, staged_weights_[pass]);
    }
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      ptx::store_shared(own.row(own_row(0)) + block * 2 * kPassLines * own.kChunkBytes, staged_rows_[block]);
    }
  }

 private:
  static EX_DEVICE int slice() { return threadIdx.x % PairStage::kSlices; }
  static EX_DEVICE int line() { return threadIdx.x / PairStage::kSlices; }
  static EX_DEVICE int own_row(int block) { return (2 * block + threadIdx.y) * kPassLines + line(); }

  const PassOffsets& offsets_;
  const uint16_t *weights_, *rows_[kRowBlocks];
  int weight_passes_;
  uint4 staged_weights_[kWeightPasses] = {}, staged_rows_[kRowBlocks] = {};
};

// A tile's warps, their accumulators and the epilogue are those of a block that has a tall tile to itself.
using PairedGemm = MmaGemm<Mma<75, __half>, TallTile, Plain, /*kNMajor=*/false>;

// A warp's operands of one slice: 16 rows from each of kRowBlocks blocks, and 64 weight rows.
template <int kRowBlocks>
class SliceFragments {
 public:
  EX_DEVICE SliceFragments(PairStage stage, int slice) {
    constexpr int kBytesOf32 = 32 * PairStage::kChunkBytes;
    const int lane = lane_index(), offset = slice * PairStage::kSliceBytes;
    const uint32_t rows = stage.row(PairedGemm::warp_row() + lane / 16 * PairedGemm::kRowStep + lane % 16);
    const uint32_t weights = stage.weight_row(PairedGemm::warp_column() + lane);
#pragma unroll
    for (int i = 0; i < ceil_div(kRowBlocks, 2); ++i)
      ptx::load_matrices<false>(rows_[i], rows + offset + 2 * i * kBytesOf32);
#pragma unroll
    for (int i = 0; i < 2; ++i) ptx::load_matrices<false>(weights_[i], weights + offset + i * kBytesOf32);
  }

  EX_DEVICE void multiply(PairedGemm::Accumulators& acc) const {
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
      const uint32_t* const a = rows_[m / 2] + m % 2 * 2;
#pragma unroll
      for (int n = 0; n < 8; ++n) ptx::mma_m16n8k8(acc[m][n / 2] + n % 2 * 4, a[0], a[1], weights_[n / 4][n % 4]);
    }
  }

 private:
  uint32_t rows_[ceil_div(kRowBlocks, 2)][4], weights_[2][4];
};

template <int kRowBlocks>
EX_DEVICE void multiply_pair(const GemmParams& p, const PassOffsets& offsets, const GemmTile& tile, PairStage stage,
                             PairedGemm::Accumulators& acc) {
  using Fragments = SliceFragments<kRowBlocks>;
  int steps = ceil_div(p.projection.size_k, PairStage::kStepK);
  PairCopy<kRowBlocks> copy(p, offsets, tile, steps);
  copy.deposit(stage);
  __syncthreads();
  Fragments current(stage, 0);
  copy.fetch(steps > 1);
#pragma unroll 1
  do {
    --steps;
#pragma unroll
    for (int slice = 1; slice < PairStage::kSlices - 1; ++slice) {
      const Fragments next(stage, slice);
      current.multiply(acc);
      current = next;
    }
    const Fragments last(stage, PairStage::kSlices - 1);
    __syncthreads();
    copy.deposit(stage);
    current.multiply(acc);
    __syncthreads();
    current = Fragments(stage, 0);
    copy.fetch(steps > 1);
    last.multiply(acc);
  } while (steps > 0);
}

// threadIdx.y tells the tiles apart. An odd count of them gains an empty one.
__global__ void __launch_bounds__(2 * PairedGemm::kThreads, 1)
    gemm_pair_kernel(const __grid_constant__ GemmParams p, const int column_pairs,
                     const __grid_constant__ PassOffsets offsets) {
#if EX_TIER == 75
  extern __shared__ __align__(128) uint8_t stages[];
  ptx::begin_kernel();
  GemmTile tile;
  if (!find_own_tile(p, PairedGemm::grid(column_pairs), tile)) return;
  tile.column_tile = 2 * tile.column_tile + threadIdx.y;
  PairedGemm::Accumulators acc = {};
  const ParkedTile parked(tile);
  const uint32_t shared = ptx::shared_address(stages);
  with_count<PairedGemm::kRowBlocks>(ceil_div(tile.rows, PairedGemm::kRowStep),
                                     [&](auto blocks) { multiply_pair<blocks()>(p, offsets, tile, {shared}, acc); });
  PairedGemm::finish(p, parked.tile(), shared + threadIdx.y * (kPairSharedBytes / 2), acc);
#else
  __trap();
#endif
}

}  // namespace ex
