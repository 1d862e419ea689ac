// The grouped GEMM on mma.sync: for 16-bit weights from Volta to Ampere, Volta's tall groups of packed ones, and routed
// [K][N] weights on Hopper. Four warps compute one tile.
//
// Every thread both loads and multiplies, and __syncthreads is the only barrier. Schedule, for each step along K:
//   with cp.async  wait for this step's copies; barrier; start those of two steps ahead, into the stage that was just
//                  read; multiply.
//   without        store this step's registers to shared memory; load the next step's into them; barrier; multiply.
//                  With a single stage, another barrier comes first.
#pragma once

#include "activation/overflow.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/mma/operands.cuh"
#include "tile/mma.cuh"

namespace ex {

// `Shape` is one of gemm/tiles.h, and F the format. kNMajor is for 16-bit [K][N] weights.
template <typename Mma, typename Shape, typename F, bool kNMajor>
struct MmaGemm {
  using T = typename Mma::Element;
  static constexpr int kThreads = 128;
  static constexpr int kTileK = Shape::kTileK;
  static constexpr int kRowStep = 16 * Shape::kRowWarps;  // warps take blocks of 16 rows in turn
  static constexpr int kRowBlocks = Shape::kTileRows / kRowStep;
  static constexpr int kColumnWarps = kThreads / 32 / Shape::kRowWarps;
  static constexpr int kColumnBlocks = kTileWeightRows / 16 / kColumnWarps;
  static constexpr int kRowTileBytes = Shape::kTileRows * kTileK * 2;
  static constexpr int kStageBytes = kMmaStageBytes<Shape>, kStages = mma_stages<Shape>(Mma::kTier);
  static constexpr bool kCopiesAsync = mma_copies_async(Mma::kTier), kSplitsK = Shape::kSplitsK;
  static constexpr int kSharedBytes = kStages * kStageBytes;
  static_assert(kSharedBytes >= Shape::kTileRows * kTileWeightRows * 2, "the epilogue reuses the stages");
  static_assert(!F::kPacked || kTileK == 32, "a step of packed weights has one scale");
  static_assert(kColumnBlocks % 2 == 0, "a warp needs the gate and the up block of its columns");

  using Activations = KMajorSource<Shape::kTileRows, kTileK, kThreads>;
  using Weights =
      std::conditional_t<kNMajor, NMajorSource<kTileK, kThreads>, KMajorSource<kTileWeightRows, kTileK, kThreads>>;
  using WeightCopy = std::conditional_t<F::kPacked, PackedCopy<T, F>, OperandCopy<Weights>>;
  using Accumulators = float[kRowBlocks][kColumnBlocks][8];

  // Made in the kernel, so that most of the walk's divisions are by constants.
  static EX_HOST_DEVICE TileGrid grid(int column_tiles) {
    return {Shape::kTileRows, kRowStep, column_tiles, /*band=*/8};
  }

  static EX_DEVICE int warp_row() { return threadIdx.x / 32 / kColumnWarps * 16; }
  static EX_DEVICE int warp_column() { return threadIdx.x / 32 % kColumnWarps * kColumnBlocks * 16; }

  // `n` counts from the warp's first column.
  static EX_DEVICE auto load_weights(uint32_t tile, int n, int k) {
    if constexpr (kNMajor) {
      return Mma::load_b_n_major(SharedTile<kTileWeightRows>{tile}, k, warp_column() + n);
    } else {
      return Mma::load_b(SharedTile<kTileK>{tile + warp_column() * kTileK * 2}, n, k);
    }
  }

  // A ragged tile multiplies only its first kActive blocks of rows.
  template <int kActive>
  static EX_DEVICE void multiply_stage(Accumulators& acc, uint32_t stage) {
#pragma unroll
    for (int k = 0; k < kTileK; k += 16) {
      typename Mma::A a[kActive];
#pragma unroll
      for (int m = 0; m < kActive; ++m) a[m] = Mma::load_a(SharedTile<kTileK>{stage}, warp_row() + m * kRowStep, k);
#pragma unroll
      for (int n = 0; n < kColumnBlocks; ++n) {
        const auto b = load_weights(stage + kRowTileBytes, 16 * n, k);
#pragma unroll
        for (int m = 0; m < kActive; ++m) Mma::step(acc[m][n], a[m], b);
      }
    }
  }

  static EX_DEVICE void multiply(const GemmParams& p, const GemmTile& tile, uint32_t shared, Accumulators& acc) {
    Projection projection = p.projection;
    int first = 0;
    if constexpr (kSplitsK) {
      const int split_k = round_up(ceil_div(projection.size_k, gridDim.y), kTileK);
      first = blockIdx.y * split_k;
      projection.size_k = first + min(projection.size_k - first, split_k);
    }
    OperandCopy<Activations> x{Activations::activations(p, tile)};
    WeightCopy w = WeightCopy::weights(p.projection, tile);
    const int row_blocks = ceil_div(tile.rows, kRowStep);
    const auto stage = [&](unsigned k) { return shared + k / kTileK % kStages * kStageBytes; };
    if constexpr (kCopiesAsync) {
      constexpr int kAhead = (kStages - 1) * kTileK;
      const auto start_copies = [&](int k) {
        x.copy_async(projection, k, stage(k));
        w.copy_async(projection, k, stage(k) + kRowTileBytes);
        ptx::commit_copies();
      };
#pragma unroll
      for (int k = 0; k < kAhead; k += kTileK) start_copies(first + k);
#pragma unroll 1
      for (int k = first; k < projection.size_k; k += kTileK) {
        ptx::wait_for_copies<kStages - 2>();
        __syncthreads();
        start_copies(k + kAhead);
        with_count<kRowBlocks>(row_blocks, [&](auto active) { multiply_stage<active()>(acc, stage(k)); });
      }
      ptx::wait_for_copies<0>();
    } else {
      x.fetch(projection, first);
      w.fetch(projection, first);
      with_count<kRowBlocks>(row_blocks, [&](auto active) {
#pragma unroll 1
        for (int k = first; k < projection.size_k; k += kTileK) {
          if constexpr (kStages == 1) __syncthreads();
          x.deposit(stage(k));
          w.deposit(stage(k) + kRowTileBytes);
          x.fetch(projection, k + kTileK);  // in flight during the matrix instructions
          w.fetch(projection, k + kTileK);
          if (__builtin_expect(k + kTileK > projection.size_k, 0)) {
            x.clear_tail(projection, k, stage(k));
            if constexpr (!F::kPacked) w.clear_tail(projection, k, stage(k) + kRowTileBytes);
          }
          __syncthreads();
          multiply_stage<active()>(acc, stage(k));
        }
      });
    }
  }

  // The first split of K adds the bias.
  static EX_DEVICE void scale_and_add_bias(const Projection& projection, const GemmTile& tile, Accumulators& acc) {
#pragma unroll
    for (int n = 0; n < kColumnBlocks; ++n) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const WeightRow row(projection, tile.column_tile, warp_column() + 16 * n + Mma::column(i));
        const float scale = load_global_scale<F>(projection, tile.group, row.column, row.up);
        const float bias = blockIdx.y == 0 ? load_bias<T>(projection, tile.group, row.column, row.up) : 0.0f;
#pragma unroll
        for (int m = 0; m < kRowBlocks; ++m) acc[m][n][i] = fmaf(acc[m][n][i], scale, bias);
      }
    }
  }

  // Calls body(row, column, pair) for a lane's neighbouring accumulators.
  template <typename Body>
  static EX_DEVICE void for_each_pair(const Accumulators& acc, Body body) {
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
#pragma unroll
      for (int j = 0; j < 4 * kColumnBlocks; ++j) {
        const int n = j / 4, i = j % 4 * 2;
        body(warp_row() + m * kRowStep + Mma::row(j % 2), warp_column() + 16 * n + Mma::column(i),
             float2{acc[m][n][i], acc[m][n][i + 1]});
      }
    }
  }

  static EX_DEVICE void store_partial(const GemmParams& p, const GemmTile& tile, const Accumulators& acc) {
    float* const split = p.partial_sums + (int64_t{blockIdx.y} * p.rows + tile.first_row) * p.out_stride;
    for_each_pair(acc, [&](int row, int column, float2 pair) {
      column += tile.column_tile * kTileWeightRows;
      if (row < tile.rows && column < p.out_stride)
        *reinterpret_cast<float2*>(split + row * p.out_stride + column) = pair;
    });
  }

  // Goes through shared memory, so that each row leaves in whole lines.
  template <Finish kFinish>
  static EX_DEVICE void store(const GemmParams& p, const GemmTile& tile, uint32_t shared, Accumulators& acc) {
    constexpr bool kGated = kFinish == Finish::kGating, kScaled = kFinish == Finish::kRowScale;
    constexpr int kColumns = kTileWeightRows / (kGated ? 2 : 1), kRowChunks = kColumns / 8;
    constexpr int kPassRows = kThreads / kRowChunks;
    const SharedTile<kColumns> staging{shared};
    const int own_row = threadIdx.x / kRowChunks, chunk = threadIdx.x % kRowChunks;
    // All loads start here, so that they overlap. Each of a row's threads looks up the target of one pass.
    float scales[kRowBlocks][2];
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      scales[i / 2][i % 2] = row_scale(p, tile, warp_row() + i / 2 * kRowStep + Mma::row(i % 2));
    }
    const int own_target = target_row(p, tile, Mma::staged_row(own_row + chunk * kPassRows));
    static_assert(Shape::kTileRows <= kThreads, "or there would be more passes than a row has threads");
    __syncthreads();
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
      const int first_row = warp_row() + m * kRowStep;
      if (first_row >= tile.rows) break;
      const auto stage_block = [&](float (&block)[8], int first_column) {
        uint32_t pairs[4];
        if constexpr (kFinish == Finish::kReluSquared) apply_relu_squared<8>(block);
        if constexpr (!kScaled) {
          pack_products<T>(block, pairs, [&](int i) { mark_escaped(p, tile, first_row + Mma::row(i / 2 % 2)); });
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (kScaled) pairs[i] = pack_pair<T>(block[2 * i] * scales[m][i % 2], block[2 * i + 1] * scales[m][i % 2]);
          const uint32_t place = staging.block_chunk(first_row, first_column, Mma::staged_row(Mma::row(i % 2)), i / 2);
          ptx::store_shared(place + Mma::column(0) * 2, pairs[i]);
        }
      };
#pragma unroll
      for (int n = 0; n < kColumnBlocks; n += 2) {
        const int column = warp_column() + 16 * n;
        if constexpr (kGated) {
          apply_gating<8>(p.projection.gating, acc[m][n], acc[m][n + 1]);
          stage_block(acc[m][n], column / 2);
        } else {
          stage_block(acc[m][n], column);
          stage_block(acc[m][n + 1], column + 16);
        }
      }
    }
    __syncthreads();
    constexpr int kBatch = 32 / kPassRows;  // passes whose loads overlap
#pragma unroll 1
    for (int first = 0; first * kPassRows < tile.rows; first += kBatch) {
      uint4 chunks[kBatch];
      int targets[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        chunks[i] = ptx::load_shared(staging.chunk(own_row, chunk) + (first + i) * kPassRows * staging.kRowBytes);
        targets[i] = __shfl_sync(kAllLanes, own_target, first + i, kRowChunks);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) store_chunk(p, targets[i], tile.column_tile * kColumns + chunk * 8, chunks[i]);
    }
  }

  static EX_DEVICE void finish(const GemmParams& p, const GemmTile& tile, uint32_t shared, Accumulators& acc) {
    if (F::kHasGlobalScales || p.projection.bias.data) scale_and_add_bias(p.projection, tile, acc);
    if (kSplitsK && gridDim.y > 1) return store_partial(p, tile, acc);
    if constexpr (kNMajor) {
      store<Finish::kRowScale>(p, tile, shared, acc);
    } else {
      with_finish(p.projection, [&](auto kind) { store<kind()>(p, tile, shared, acc); });
    }
  }
};

template <typename Mma, typename Shape, typename F, bool kNMajor>
__global__ void __launch_bounds__(128, Shape::kBlocksPerSm)
    gemm_mma_kernel(const __grid_constant__ GemmParams p, const int column_tiles) {
  if constexpr (builds_tier(Mma::kTier) && (kNMajor || EX_TIER != 90)) {
    using Gemm = MmaGemm<Mma, Shape, F, kNMajor>;
    extern __shared__ __align__(128) uint8_t stages[];
    if (p.counts) ptx::begin_kernel();
    GemmTile tile;
    if (!find_own_tile(p, Gemm::grid(column_tiles), tile)) return;
    ptx::begin_kernel();  // a dense GEMM's tile is found ahead of this, and each block has one
    typename Gemm::Accumulators acc = {};
    const ParkedTile parked(tile);
    Gemm::multiply(p, tile, ptx::shared_address(stages), acc);
    Gemm::finish(p, parked.tile(), ptx::shared_address(stages), acc);
  } else {
    __trap();
  }
}

}  // namespace ex
