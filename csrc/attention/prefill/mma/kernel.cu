// Prefill for Volta, Turing and Ampere: one block for each work, whose warps share the tiles of keys.
//
// There is one buffer for keys and one for values, and every thread loads (common/key_loop.cuh). Schedule, for a tile:
//   wait for the keys; __syncthreads; start the values' load; multiply by the keys;
//   wait for the values; __syncthreads; start the next keys' load; softmax; multiply by the values.
// At head size 128 Turing also has a tall tile for long prompts, with another schedule (staggered_loop.cuh).
#include "attention/common/heads.cuh"
#include "attention/common/key_loop.cuh"
#include "attention/common/partial.cuh"
#include "attention/prefill/mma/staggered_loop.cuh"

namespace ex::attention {

struct Tiling {
  int warps;  // of each slice
  int warp_rows, keys, blocks_per_sm;
  int held_blocks;
};

constexpr Tiling tiling_for(int tier, int key_size, bool tall) {
  if (tier == 70) {
    if (key_size == 64) return {4, 32, 64, 2, 0};
    if (key_size == 128) return {4, 32, 32, 2, 0};
    if (key_size == 192) return {8, 16, 64, 1, 0};
    if (key_size == 256) return {8, 16, 32, 1, 0};
    return {4, 16, 16, 1, 0};
  }
  if (tier == 75) {
    if (key_size == 64) return {4, 32, 64, 2, 8};
    if (key_size == 128) return tall ? Tiling{8, 32, 32, 1, 4} : Tiling{8, 16, 64, 1, 8};
    if (key_size == 192) return {4, 16, 64, 1, 0};
    if (key_size == 256) return {4, 16, 32, 1, 0};
    return {2, 16, 16, 1, 0};
  }
  if (key_size == 64) return {4, 32, 128, 2, 0};
  if (key_size == 128) return {4, 32, 64, 2, 0};
  if (key_size == 192) return {4, 32, 32, 2, 0};
  if (key_size == 256) return {4, 16, 64, 2, 0};
  return {4, 16, 16, 1, 0};
}

template <typename MmaType, typename Heads, bool kTall = false>
struct PrefillShape {
  using Mma = MmaType;
  using Cache = typename Heads::Cache;
  static constexpr Tiling kTiling = tiling_for(Mma::kTier, Heads::kKeySize, kTall);
  static constexpr int kSlices = ceil_div(Heads::kValueSize, 256);
  static constexpr int kKeySize = Heads::kKeySize / kSlices, kValueSize = Heads::kValueSize / kSlices;
  static constexpr int kSharingWarps = kTiling.warps, kBlocksPerSm = kTiling.blocks_per_sm;
  static constexpr int kThreads = kSlices * kSharingWarps * 32;
  static constexpr int kWarpRows = kTiling.warp_rows, kRowBlocks = kWarpRows / 16, kRows = kSharingWarps * kWarpRows;
  static constexpr int kKeys = kTiling.keys, kKeyStep = kKeys;
  static constexpr int kHeldBlocks = kTiling.held_blocks;
  // Queries that would fill shared memory leave their last quarter, once it is held, to the keys and values.
  static constexpr bool kLendsQuarter = kRows * kKeySize * 2 == kMaxSharedBytes<Mma::kTier>;
  using QueryTile = std::conditional_t<kLendsQuarter, QuarteredTile<kRows * 64>, SharedTile<kKeySize>>;
  static constexpr int kQueryBytes = kRows * kKeySize * 2 / 4 * (kLendsQuarter ? 3 : 4);
  static constexpr int kSliceBytes = kQueryBytes + kKeys * (kKeySize + kValueSize) * 2;
  static constexpr int kSharedBytes = kSlices * kSliceBytes;
  static_assert(kSharedBytes <= kMaxSharedBytes<Mma::kTier>, "too large for this tier's shared memory");

  static EX_DEVICE int slice() { return kSlices == 1 ? 0 : threadIdx.x / (kSharingWarps * 32); }
};

// Through the warp's part of the query tile, so that the stores are 16 bytes wide.
template <typename Shape>
EX_DEVICE void store_rows(KeyLoop<Shape>& loop, const Params& params, const Work& work, int first_row,
                          typename Shape::QueryTile tile) {
  using Mma = typename Shape::Mma;
  using Layout = RowLayout<Shape::kWarpRows, Shape::kValueSize, 1>;
  const int column = Shape::slice() * Shape::kValueSize;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2 * Shape::kRowBlocks; ++i) {
    const int m = i / 2, r = i % 2, row = m * 16 + Mma::row(r);
    const RowWeight weight = loop.softmax[m].weight(r);
    const float scale = normalizer(params, work, first_row + row, weight);
#pragma unroll
    for (int chunk = 0; chunk < Shape::kValueSize / 8; ++chunk) {
      const float* pair = &loop.out[m][chunk / 2][chunk % 2 * 4 + 2 * r];
      ptx::store_shared(tile.chunk(Mma::staged_row(row), chunk) + Mma::column(0) * 2,
                        pack_pair<typename Mma::Element>(pair[0] * scale, pair[1] * scale));
    }
    if (column + Mma::column(0) == 0) store_log_sum(params, work, first_row + row, weight);
  }
  __syncwarp();
  char* own_address =
      row_address(params, params.out.from_byte(column * 2), work, first_row + Mma::staged_row(Layout::own_row()));
  Layout::for_each_chunk(own_address, params.value_size - column, [&](int i, char* address, bool valid) {
    const uint4 values = ptx::load_shared(Layout::place(tile, i));
    if (valid) __stwb(reinterpret_cast<uint4*>(address), values);
  });
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm)
    prefill_kernel(const __grid_constant__ Params params, const __grid_constant__ WorkList list) {
  // Hopper has its own kernel.
  if constexpr (EX_TIER == Shape::Mma::kTier) {
    using Loop = std::conditional_t<Shape::kLendsQuarter, StaggeredKeyLoop<Shape>, KeyLoop<Shape>>;
    extern __shared__ __align__(128) char shared[];
    ptx::begin_kernel();
    const Work work = list.works[blockIdx.x];
    if (work.rows == 0) return;

    const int first_row = (warp_index() - Shape::slice() * Shape::kSharingWarps) * Shape::kWarpRows;
    const uint32_t buffers = ptx::shared_address(shared) + Shape::slice() * Shape::kSliceBytes;
    const typename Loop::QueryTile queries{buffers + first_row * Loop::QueryTile::kRowBytes};
    Loop loop(params, work, buffers + Shape::kQueryBytes, work.key_begin);
    loop.begin(queries, first_row, true);
    __syncwarp();
    loop.run(queries, first_row);

    const Work& reread = list.works[blockIdx.x];  // so that no register holds it through the loop
    if (reread.pieces == 1) return store_rows(loop, params, reread, first_row, queries);
#pragma unroll
    for (int m = 0; m < Shape::kRowBlocks; ++m) {
      store_partial_rows(loop.out[m], loop.softmax[m], params, list.partials, reread, first_row + m * 16,
                         Shape::slice() * Shape::kValueSize);
    }
  } else {
    __trap();
  }
}

template <typename Shape>
void launch_prefill(const Params& params, const Stream& stream, const Allocate& allocate) {
  const int resident = resident_blocks(stream.device, Shape::kBlocksPerSm, Shape::kSharedBytes);
  const WorkList list = plan_prefill(params, {Shape::kRows, Shape::kKeys, resident}, stream, allocate);
  launch(prefill_kernel<Shape>, {dim3(list.count), dim3(Shape::kThreads), Shape::kSharedBytes}, stream, params, list);
  finish_prefill(params, list, stream);
}

// A sequence's last tall tile multiplies its empty rows too, and few tiles of keys for each SM divide unevenly.
bool repays_tall_tiles(const Params& params, int tile_rows, const Device& device) {
  constexpr double kLeastTilesOfSequence = 4, kLeastKeysOfSm = 3072;
  const double tiles = static_cast<double>(params.total_queries) * params.group.value / tile_rows;
  return tiles >= kLeastTilesOfSequence * params.sequences &&
         tiles * params.kv_heads * most_visible_keys(params) >= kLeastKeysOfSm * device.sm_count;
}

void run_prefill_mma(const Params& params, const Stream& stream, const Allocate& allocate) {
  dispatch_mma(stream.device, params.dtype, [&](auto mma) {
    dispatch_prefill_heads(params, [&](auto heads) {
      using Mma = decltype(mma);
      using Heads = decltype(heads);
      if constexpr (Mma::kTier == 75 && Heads::kKeySize == 128) {
        using Tall = PrefillShape<Mma, Heads, /*kTall=*/true>;
        if (repays_tall_tiles(params, Tall::kRows, stream.device))
          return launch_prefill<Tall>(params, stream, allocate);
      }
      launch_prefill<PrefillShape<Mma, Heads>>(params, stream, allocate);
    });
  });
}

}  // namespace ex::attention
