// How the threads of an mma.sync block bring each step's rows and weights from global to shared memory.
#pragma once

#include "formats/policy.cuh"
#include "gemm/scheduler.cuh"
#include "tile/shared_tile.cuh"

namespace ex {

// A thread's share of a tile is one chunk in each of kPasses rows. Sources say where those chunks lie.
template <int kTileRows, int kColumns, int kThreads>
struct CopyShare {
  using Tile = SharedTile<kColumns>;
  static constexpr int kRowsPerPass = kThreads / Tile::kChunks;
  static constexpr int kPasses = kTileRows / kRowsPerPass;
  static_assert(kTileRows % kRowsPerPass == 0 && kRowsPerPass % 8 == 0, "each pass must keep the swizzle of the first");

  static EX_DEVICE int row(int pass) { return threadIdx.x / Tile::kChunks + pass * kRowsPerPass; }
  static EX_DEVICE int column() { return threadIdx.x % Tile::kChunks * 8; }
  static EX_DEVICE uint32_t address(uint32_t base, int pass) {
    return Tile{base}.chunk(row(0), column() / 8) + pass * kRowsPerPass * Tile::kRowBytes;
  }
};

// The column that row `row` of a weight tile feeds. Gate and up alternate in blocks of 16, so a lane holds both.
struct WeightRow {
  int column;
  bool up;

  EX_DEVICE WeightRow(const Projection& projection, int column_tile, int row)
      : column(column_tile * tile_columns(projection) + (projection.gating ? row / 32 * 16 + row % 16 : row)),
        up(projection.gating && row / 16 % 2) {}
};

// Rows with k along them: activations, and [N][K] weights. Those past the edge read as zeros.
template <int kTileRows, int kTileK, int kThreads>
struct KMajorSource {
  using Share = CopyShare<kTileRows, kTileK, kThreads>;
  const uint16_t* rows[Share::kPasses];
  int valid_passes = 0;

  static EX_DEVICE KMajorSource activations(const GemmParams& p, const GemmTile& tile) {
    KMajorSource source;
#pragma unroll
    for (int pass = 0; pass < Share::kPasses; ++pass) {
      // Clamped, because behind a branch each load of an index would wait for the one before.
      const int row = tile.first_row + min(Share::row(pass), tile.rows - 1);
      source.rows[pass] =
          static_cast<const uint16_t*>(p.x) + (p.source_rows ? p.source_rows[row] : row) * p.x_stride + Share::column();
      source.valid_passes += Share::row(pass) < tile.rows;
    }
    return source;
  }

  static EX_DEVICE KMajorSource weights(const Projection& projection, const GemmTile& tile) {
    KMajorSource source;
#pragma unroll
    for (int pass = 0; pass < Share::kPasses; ++pass) {
      const WeightRow row(projection, tile.column_tile, Share::row(pass));
      source.rows[pass] = static_cast<const uint16_t*>(projection.weights.data) +
                          projection.weights.offset(tile.group, row.column, row.up) + Share::column();
      source.valid_passes += row.column < projection.columns;
    }
    return source;
  }

  EX_DEVICE bool valid(const Projection& projection, int pass, int k) const {
    return pass < (k + Share::column() < projection.size_k ? valid_passes : 0);
  }
  EX_DEVICE const void* chunk(const Projection&, int pass, int k) const { return rows[pass] + k; }
};

// [K][N] weights.
template <int kTileK, int kThreads>
struct NMajorSource {
  using Share = CopyShare<kTileK, kTileWeightRows, kThreads>;
  const uint16_t* column;

  static EX_DEVICE NMajorSource weights(const Projection& projection, const GemmTile& tile) {
    const int first = tile.column_tile * kTileWeightRows + Share::column();
    if (first >= projection.columns) return {nullptr};
    return {static_cast<const uint16_t*>(projection.weights.data) +
            projection.weights.offset(tile.group, first, false)};
  }

  EX_DEVICE bool valid(const Projection& projection, int pass, int k) const {
    return column && k + Share::row(pass) < projection.size_k;
  }
  EX_DEVICE const void* chunk(const Projection& projection, int pass, int k) const {
    return column + (k + Share::row(pass)) * projection.k_stride;
  }
};

// Copies through registers (fetch, later deposit) or, from sm80 on, directly (copy_async).
template <typename Source>
struct OperandCopy {
  using Share = typename Source::Share;
  Source source;
  uint4 staged[Share::kPasses] = {};

  static EX_DEVICE OperandCopy weights(const Projection& projection, const GemmTile& tile) {
    return {Source::weights(projection, tile)};
  }

  // What is not valid keeps its value, because zeroing a register would wait until its deposit has read it. So a row
  // past the edge stays zero, but chunks past K need clear_tail.
  EX_DEVICE void fetch(const Projection& projection, int k) {
#pragma unroll
    for (int pass = 0; pass < Share::kPasses; ++pass) {
      staged[pass] =
          ptx::load_streaming(source.chunk(projection, pass, k), source.valid(projection, pass, k), staged[pass]);
    }
  }

  EX_DEVICE void deposit(uint32_t tile) const {
#pragma unroll
    for (int pass = 0; pass < Share::kPasses; ++pass) ptx::store_shared(Share::address(tile, pass), staged[pass]);
  }

  EX_DEVICE void clear_tail(const Projection& projection, int k, uint32_t tile) const {
#pragma unroll
    for (int pass = 0; pass < Share::kPasses; ++pass) {
      if (!source.valid(projection, pass, k)) ptx::store_shared(Share::address(tile, pass), uint4{});
    }
  }

  EX_DEVICE void copy_async(const Projection& projection, int k, uint32_t tile) const {
#pragma unroll
    for (int pass = 0; pass < Share::kPasses; ++pass) {
      ptx::copy_async(Share::address(tile, pass), source.chunk(projection, pass, k), source.valid(projection, pass, k));
    }
  }
};

// Packed weights, on Volta: each thread fetches one row's codes, and unpacks them as it deposits. Past K they read as
// zeros. A row past the edge borrows the last row, which saves predicates.
template <typename T, typename F>
struct PackedCopy {
  static constexpr int kTileK = TallTile::kTileK, kRuns = kTileK / F::kRunK;

  const uint16_t* codes;
  int64_t first_scale;
  uint4 staged[kRuns];
  typename F::ScaleBits scale;
  uint32_t zero;

  static EX_DEVICE PackedCopy weights(const Projection& projection, const GemmTile& tile) {
    const WeightRow own(projection, tile.column_tile, threadIdx.x);
    const int column = min(own.column, projection.columns - 1);
    return {
        static_cast<const uint16_t*>(projection.weights.data) + projection.weights.offset(tile.group, column, own.up),
        int64_t{tile.group} * projection.scaling.groups * projection.scaling.pitch +
            (column + (own.up ? projection.columns : 0))};
  }

  EX_DEVICE void fetch(const Projection& projection, unsigned k) {
    const Scaling& scaling = projection.scaling;
    const bool within = k < projection.size_k;
    const uint64_t index = first_scale + uint64_t{k >> F::group_shift(scaling)} * static_cast<unsigned>(scaling.pitch);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) staged[run] = ptx::load_streaming(codes + k / F::kPairs + 8 * run, within);
    scale = within ? static_cast<const typename F::ScaleBits*>(scaling.scales)[index] : 0;
    zero = F::kHasZeros && within && scaling.zeros ? scaling.zeros[index] : F::kDefaultZero;
    constexpr int kAhead = 8 * F::kRunK;  // a step is too few bytes to keep memory busy
    if (k + kAhead < projection.size_k) ptx::prefetch_l2(codes + (k + kAhead) / F::kPairs);
  }

  EX_DEVICE void deposit(uint32_t tile) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint4 chunks[F::kPairs];
      unpack_run(typename F::template Unpacker<T>(scale, zero), staged[run], chunks);
#pragma unroll
      for (int j = 0; j < F::kPairs; ++j) {
        ptx::store_shared(SharedTile<kTileK>{tile}.chunk(threadIdx.x, F::kPairs * run + j), chunks[j]);
      }
    }
  }
};

}  // namespace ex
