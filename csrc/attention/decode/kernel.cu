// Attention for up to 16 rows of each sequence and KV head, on every tier. This is bound by memory: each warp
// streams its own tiles of keys with no block-wide barrier, and the warps' results are merged at the end.
//
// A warp has one buffer for keys and one for values (common/key_loop.cuh). With cp.async it refills each as soon as it
// has read it, so two tiles are in flight; without, the values load while the keys are multiplied, and back. For each
// work the block meets at __syncthreads: when thread 0 has chosen it, when warp 0 has loaded its queries, and before
// the merge. A cluster's blocks then meet before and after they read each other's results.
#include "attention/common/key_loop.cuh"
#include "attention/common/partial.cuh"
#include "attention/decode/schedule.cuh"
#include "ptx/sm90.cuh"

namespace ex::attention {

constexpr int kMaxCluster = 8;

template <typename MmaType, int kSize>
struct DecodeShape {
  using Mma = MmaType;
  static constexpr int kHeadSize = kSize, kRowBlocks = 1, kSharingWarps = 1;
  static constexpr bool kHoldsQueries = false;
  // Turing's 64 KB hold two blocks of three warps, or one at the largest head size.
  static constexpr int kWarps = Mma::kTier == 75 ? 3 : Mma::kTier == 70 || kSize == 256 ? 4 : 8;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kKeys = kSize == 64 ? 32 : 16, kKeyStep = kWarps * kKeys;
  using Schedule = BalancedSchedule<kWarps, kKeys>;

  struct Shared {
    uint16_t queries[kDecodeRows * kSize];
    union {
      uint16_t keys_and_values[2 * kKeys * kSize];
      float out[kDecodeRows * kSize];
    } warps[kWarps];
    RowWeight warp_weights[kWarps][kDecodeRows];
    RowWeight block_weights[kDecodeRows];
    Work work;
    typename Schedule::State schedule;

    // Swizzled, since a warp writes the same columns of several rows.
    EX_DEVICE float* out(int warp, int row, int column) {
      return warps[warp].out + row * kSize + (column ^ row % 4 * 8);
    }
  };
  static_assert(sizeof(Shared) <= (Mma::kTier == 75 ? 64 : 96) << 10, "too large for this tier's shared memory");
};

// Leaves each warp's result in shared memory.
template <typename Shape>
EX_DEVICE void attend(const Params& params, const Work& work, typename Shape::Shared& shared) {
  using Mma = typename Shape::Mma;
  using Loop = KeyLoop<Shape>;
  const int warp = warp_index();
  const typename Loop::Tile queries{ptx::shared_address(shared.queries)};
  Loop loop(params, work, ptx::shared_address(&shared.warps[warp]), work.key_begin + warp * Shape::kKeys);
  loop.begin(queries, 0, warp == 0);
  __syncthreads();
  loop.run(queries, 0);
  __syncwarp();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const RowWeight weight = loop.softmax[0].weight(r);
    const int row = Mma::row(r);
    if (row >= work.rows) continue;
    if (Mma::column(0) == 0) shared.warp_weights[warp][row] = weight;
#pragma unroll
    for (int chunk = 0; chunk < Shape::kHeadSize / 8; ++chunk) {
      const float* pair = &loop.out[0][chunk / 2][chunk % 2 * 4 + 2 * r];
      *reinterpret_cast<float2*>(shared.out(warp, row, chunk * 8 % 32 + Mma::column(0)) + chunk / 4 * 32) = {pair[0],
                                                                                                             pair[1]};
    }
  }
}

// Calls body(row, column) for runs of four columns, from run `first` in steps of `step`.
template <typename Shape, typename Body>
EX_DEVICE void for_each_run(const Params& params, const Work& work, int first, int step, Body body) {
  constexpr int kRuns = Shape::kHeadSize / 4;
#pragma unroll 1
  for (unsigned run = first; run < work.rows * kRuns; run += step) {
    if (run % kRuns * 4 < params.head_size) body(run / kRuns, run % kRuns * 4);
  }
}

// In a cluster, the block's result replaces that of its warp 0.
template <typename Shape>
EX_DEVICE void merge_warps(const Params& params, const DecodePlan& plan, const Work& work,
                           typename Shape::Shared& shared) {
  for_each_run<Shape>(params, work, threadIdx.x, Shape::kWarps * 32, [&](int row, int column) {
    const auto values = [&](int warp) { return reinterpret_cast<float4*>(shared.out(warp, row, column)); };
    const Partial merged = merge_all<Shape::kWarps>(
        0, Shape::kWarps, 1, [&](int warp) { return Partial{shared.warp_weights[warp][row], *values(warp)}; });
    if (work.pieces == 1) {
      merged.finish<typename Shape::Mma::Element>(params, work, row, column);
    } else if (plan.cluster == 0) {
      merged.store(params, plan.list.partials, work.partial, row, column);
    } else {
      *values(0) = merged.values;
      if (column == 0) shared.block_weights[row] = merged.weight;
    }
  });
}

template <typename Shape>
EX_DEVICE void merge_cluster(const Params& params, const Work& work, typename Shape::Shared& shared) {
#if EX_TIER == 90
  ptx::cluster_sync();
  const int first = (warp_index() * work.pieces + blockIdx.x) * 32 + lane_index();
  for_each_run<Shape>(params, work, first, work.pieces * Shape::kWarps * 32, [&](int row, int column) {
    const Partial merged = merge_all<kMaxCluster>(0, work.pieces, 1, [&](int rank) {
      auto& other = *static_cast<typename Shape::Shared*>(__cluster_map_shared_rank(&shared, rank));
      return Partial{other.block_weights[row], *reinterpret_cast<float4*>(other.out(0, row, column))};
    });
    merged.finish<typename Shape::Mma::Element>(params, work, row, column);
  });
  ptx::cluster_sync();  // a block's shared memory goes with it
#endif
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::kWarps * 32, Shape::kBlocksPerSm)
    decode_kernel(const __grid_constant__ Params params, const __grid_constant__ DecodePlan plan) {
  if constexpr (builds_tier(Shape::Mma::kTier)) {
    extern __shared__ __align__(128) char bytes[];
    auto& shared = *reinterpret_cast<typename Shape::Shared*>(bytes);
    ptx::begin_kernel();
    if (plan.cluster == 0) Shape::Schedule::begin(shared.schedule, params, plan);
    while (true) {
      if (threadIdx.x == 0 && plan.cluster == 0) {
        shared.work = Shape::Schedule::next(shared.schedule, params, plan);
      } else if (threadIdx.x == 0) {
        Work work = make_work(params, blockIdx.z, blockIdx.y, 0, kDecodeRows);
        keep_piece(work, blockIdx.x, plan.cluster, Shape::kKeys);
        shared.work = work;
      }
      __syncthreads();
      if (shared.work.rows == 0) return;
      attend<Shape>(params, shared.work, shared);
      __syncthreads();
      merge_warps<Shape>(params, plan, shared.work, shared);
      if (plan.cluster > 1) merge_cluster<Shape>(params, shared.work, shared);
      if (plan.cluster > 0) return;
      __syncthreads();
    }
  } else {
    __trap();
  }
}

// A fixed number of blocks for each unit needs only one launch, but cannot move work between units. So it serves where
// the longest possible piece is short, or where the units are alike and fill the GPU. Returns 0 elsewhere.
static int choose_cluster(const Params& params, const Device& device, int block_keys) {
  // What one block streams in about the time that balancing and merging take.
  constexpr int64_t kShortPieceBytes = 256 << 10;
  constexpr int kGridLimit = 65535;
  if (params.sequences > kGridLimit || params.kv_heads > kGridLimit) return 0;
  const int64_t units = int64_t{params.sequences} * params.kv_heads;
  const int keys = most_visible_keys(params), most = device.tier == Tier::kSm90 ? kMaxCluster : 1;
  int cluster = 1;
  while (cluster < most && units * cluster * 2 <= device.sm_count && cluster * block_keys < keys) cluster *= 2;
  const int64_t piece_bytes = int64_t{keys} / cluster * params.head_size * 4;
  // Half the SMs can draw nearly all the bandwidth.
  if (20 * units * cluster < 9 * device.sm_count) return piece_bytes <= kShortPieceBytes ? cluster : 0;
  return params.sequences == 1 || piece_bytes <= 2 * kShortPieceBytes ? cluster : 0;
}

template <typename Shape>
void launch_decode(const Params& params, const Stream& stream, const Allocate& allocate) {
  constexpr int kSharedBytes = sizeof(typename Shape::Shared);
  const Device& device = stream.device;
  const dim3 block(Shape::kWarps * 32);
  if (const int cluster = choose_cluster(params, device, Shape::kKeyStep)) {
    const dim3 grid(cluster, params.kv_heads, params.sequences);
    return launch(decode_kernel<Shape>, {grid, block, kSharedBytes, dim3(cluster)}, stream, params,
                  DecodePlan{cluster, {}});
  }
  // With cp.async one block keeps an SM's loads in flight; a second pays only by covering the gaps between units.
  const int units = params.sequences * params.kv_heads;
  const int blocks_per_sm = Shape::Mma::kTier >= 80 && units <= device.sm_count ? 1 : Shape::kBlocksPerSm;
  const int blocks = resident_blocks(device, blocks_per_sm, kSharedBytes);
  const int rows = params.max_queries * params.group.value;
  const WorkList list = allocate_works(params, std::min(units, blocks), 2 * blocks, rows, allocate);
  launch(decode_kernel<Shape>, {dim3(blocks), block, kSharedBytes}, stream, params, DecodePlan{0, list});
  const int usual_pieces = std::min(blocks / params.kv_heads, 2 * blocks / list.count) + 1;
  merge_pieces(params, {list.works, list.count, 1, blocks, usual_pieces, list.partials}, stream);
}

void run_decode(const Params& params, const Stream& stream, const Allocate& allocate) {
  dispatch_mma(stream.device, params.dtype, [&](auto mma) {
    dispatch_head_size(params.head_size,
                       [&](auto size) { launch_decode<DecodeShape<decltype(mma), size()>>(params, stream, allocate); });
  });
}

}  // namespace ex::attention
