// Attention for up to 16 rows of each sequence and KV head, on every tier. This is bound by memory: each warp
// streams its own tiles of keys with no block-wide barrier, and the warps' results are merged at the end.
//
// A warp has one buffer for keys and one for values (common/key_loop.cuh). With cp.async it refills each as soon as it
// has read it, so two tiles are in flight; without, the values load while the keys are multiplied, and back. For each
// work the block meets at __syncthreads: when warp 0 has chosen it, when warp 0 has loaded its queries, and before
// the merge. A cluster's blocks then meet before and after they read each other's results.
// Above head size 256, four warps take a quarter of the columns each, and add up each tile's scores between two
// meetings of the block at barrier 1.
#include "attention/common/heads.cuh"
#include "attention/common/key_loop.cuh"
#include "attention/common/partial.cuh"
#include "attention/decode/dealing.cuh"
#include "attention/decode/prefetch.cuh"
#include "attention/decode/schedule.cuh"
#include "ptx/sm90.cuh"

namespace ex::attention {

// A team of warps streams one run of tiles. It is a lone warp unless the head is sliced.
template <typename MmaType, typename Heads>
struct DecodeShape {
  using Mma = MmaType;
  using Cache = typename Heads::Cache;
  static constexpr int kHeadSize = Heads::kKeySize, kSlices = kHeadSize > 256 ? 4 : 1;
  static constexpr int kKeySize = kHeadSize / kSlices, kValueSize = kKeySize, kRowBlocks = 1, kSharingWarps = 1;
  static constexpr int kHeldBlocks = 0;
  using QueryTile = SharedTile<kKeySize>;
  // Turing's 64 KB hold two blocks of three warps, or one from head size 256 on.
  static constexpr int kTeams = kSlices > 1                            ? (Mma::kTier == 75 ? 1 : 2)
                                : Mma::kTier == 75                     ? 3
                                : Mma::kTier == 70 || kHeadSize == 256 ? 4
                                                                       : 8;
  static constexpr int kWarps = kTeams * kSlices, kBlocksPerSm = kSlices > 1 ? 1 : 2;
  // With cp.async an 8-bit cache stays so in shared memory, and twice the keys keep as many bytes in flight.
  static constexpr int kKeys = kHeadSize == 64 || (Cache::kBytes == 1 && Mma::kTier >= 80) ? 32 : 16;
  static constexpr int kKeyStep = kTeams * kKeys;
  using Schedule = BalancedSchedule<kWarps, kTeams, kKeys>;

  struct Shared {
    uint16_t queries[kSlices][kDecodeRows * kKeySize];
    union {
      uint16_t keys_and_values[2 * (kHeadSize == 64 ? 32 : 16) * kKeySize];
      float out[kDecodeRows * kValueSize];
    } warps[kWarps];
    RowWeight team_weights[kTeams][kDecodeRows];
    RowWeight block_weights[kDecodeRows];
    Work work;
    typename Schedule::State schedule;
    float4 scores[kSlices > 1 ? kWarps : 1][kSlices > 1 ? kKeys / 8 : 1][kSlices > 1 ? 32 : 1];

    // Swizzled, since a warp writes the same columns of several rows.
    EX_DEVICE float* out(int team, int row, int column) {
      const int slice = kSlices > 1 ? column / kValueSize : 0;
      return warps[team * kSlices + slice].out + row * kValueSize + ((column - slice * kValueSize) ^ row % 4 * 8);
    }
  };
  static_assert(sizeof(Shared) <= kMaxSharedBytes<Mma::kTier>, "too large for this tier's shared memory");

  static EX_DEVICE Shared& shared() {
    extern __shared__ __align__(128) char bytes[];
    return *reinterpret_cast<Shared*>(bytes);
  }

  static EX_DEVICE int slice() { return threadIdx.x / 32 % kSlices; }

  // Of all teams, since racecheck loses track of a block whose teams wait at different barriers.
  static EX_DEVICE void meet() { ptx::barrier_sync(1, kWarps * 32); }

  // For a team that has one tile fewer than the first.
  static EX_DEVICE void skip_slices() {
    meet();
    meet();
  }

  // All the team's warps add in one order, so that they weigh their columns alike.
  static EX_DEVICE void add_slices(float (&scores)[kKeys / 16][8]) {
    const int team = threadIdx.x / 32 / kSlices;
    const auto slot = [&](int slice, int i) { return &shared().scores[team * kSlices + slice][i][lane_index()]; };
    meet();  // the last tile's have been read
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const float* own = &scores[i / 2][i % 2 * 4];
      *slot(slice(), i) = {own[0], own[1], own[2], own[3]};
    }
    meet();
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      float* sum = &scores[i / 2][i % 2 * 4];
#pragma unroll
      for (int other = 0; other < kSlices; ++other) {
        const float4 part = *slot(other, i);
        const float parts[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) sum[j] = other == 0 ? parts[j] : sum[j] + parts[j];
      }
    }
  }
};

// Leaves each team's result in shared memory.
template <typename Shape>
EX_DEVICE void attend(const Params& params, const Work& work, typename Shape::Shared& shared) {
  using Mma = typename Shape::Mma;
  using Loop = KeyLoop<Shape>;
  const int warp = warp_index(), team = warp / Shape::kSlices, first_column = Shape::slice() * Shape::kValueSize;
  const typename Loop::QueryTile queries{ptx::shared_address(shared.queries[Shape::slice()])};
  Loop loop(params, work, ptx::shared_address(&shared.warps[warp]), work.key_begin + team * Shape::kKeys);
  loop.begin(queries, 0, team == 0);
  __syncthreads();
  loop.run(queries, 0);
  if constexpr (Shape::kSlices > 1 && Shape::kTeams == 2) {
    if (team == 1 && ceil_div(work.key_end - work.key_begin, Shape::kKeys) % 2 == 1) Shape::skip_slices();
  }
  __syncwarp();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const RowWeight weight = loop.softmax[0].weight(r);
    const int row = Mma::row(r);
    if (row >= work.rows) continue;
    if (first_column + Mma::column(0) == 0) shared.team_weights[team][row] = weight;
    // The swizzle repeats every 32 columns.
    const auto place = [&](int chunk, int column) {
      return shared.out(team, row, first_column + chunk * 8 % 32 + column) + chunk / 4 * 32;
    };
#pragma unroll
    for (int chunk = 0; chunk < Shape::kValueSize / 8; ++chunk) {
      const float* sums = &loop.out[0][chunk / 2][chunk % 2 * 4 + 2 * r];
      if constexpr (!Loop::kKeepsCodes) {
        *reinterpret_cast<float2*>(place(chunk, Mma::column(0))) = {sums[0], sums[1]};
      } else if (chunk % 2 == 0) {
        *reinterpret_cast<float4*>(place(chunk, 2 * Mma::column(0))) = {sums[0], sums[4], sums[1], sums[5]};
      }
    }
  }
}

// Calls body(row, column) for runs of four columns, from run `first` in steps of `step`.
template <typename Shape, typename Body>
EX_DEVICE void for_each_run(const Params& params, const Work& work, int first, int step, Body body) {
  constexpr int kRuns = Shape::kHeadSize / 4;
#pragma unroll 1
  for (unsigned run = first; run < work.rows * kRuns; run += step) {
    if (run % kRuns * 4 < params.value_size) body(run / kRuns, run % kRuns * 4);
  }
}

// In a cluster, the block's result replaces that of its team 0.
template <typename Shape>
EX_DEVICE void merge_teams(const Params& params, const DecodePlan& plan, const Work& work,
                           typename Shape::Shared& shared) {
  for_each_run<Shape>(params, work, threadIdx.x, Shape::kWarps * 32, [&](int row, int column) {
    const auto values = [&](int team) { return reinterpret_cast<float4*>(shared.out(team, row, column)); };
    const Partial merged = merge_all<Shape::kTeams>(
        0, Shape::kTeams, 1, [&](int team) { return Partial{shared.team_weights[team][row], *values(team)}; });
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
  ptx::cluster_sync();  // of the blocks that have not ended
  const int first_rank = blockIdx.x % kMaxCluster - work.piece;
  const int first = (warp_index() * work.pieces + work.piece) * 32 + lane_index();
  for_each_run<Shape>(params, work, first, work.pieces * Shape::kWarps * 32, [&](int row, int column) {
    const Partial merged = merge_all<kMaxCluster>(0, work.pieces, 1, [&](int piece) {
      auto& other = *static_cast<typename Shape::Shared*>(__cluster_map_shared_rank(&shared, first_rank + piece));
      return Partial{other.block_weights[row], *reinterpret_cast<float4*>(other.out(0, row, column))};
    });
    merged.finish<typename Shape::Mma::Element>(params, work, row, column);
  });
  ptx::cluster_sync_relaxed();  // a block's shared memory goes with it
#endif
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::kWarps * 32, Shape::kBlocksPerSm)
    decode_kernel(const __grid_constant__ Params params, const __grid_constant__ DecodePlan plan) {
  if constexpr (builds_tier(Shape::Mma::kTier)) {
    auto& shared = Shape::shared();
    if constexpr (EX_TIER == 90) {
      if (plan.prefetches) prefetch_latest_keys<Shape::Cache::kBytes>(params);
      __syncwarp();
    }
    ptx::begin_kernel();
    if (plan.cluster == 0) Shape::Schedule::begin(shared.schedule, params, plan);
    while (true) {
      if (EX_TIER == 90 && plan.dealing_sms) {
        if (warp_index() == 0) deal_work<Shape::kKeys, Shape::kKeyStep>(shared.work, params, plan.dealing_sms);
      } else if (threadIdx.x == 0 && plan.cluster == 0) {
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
      merge_teams<Shape>(params, plan, shared.work, shared);
      if (plan.cluster > 1 && shared.work.pieces > 1) merge_cluster<Shape>(params, shared.work, shared);
      if (plan.cluster > 0) return;
      __syncthreads();
    }
  } else {
    __trap();
  }
}

// What one block streams in about the time that balancing and merging take.
constexpr int64_t kShortPieceBytes = 256 << 10;

// Half the SMs can draw nearly all the bandwidth, unless they must also widen what they read.
static bool draws_bandwidth(const Params& params, const Device& device, int64_t blocks) {
  return (params.cache_dtype == DType::kFloat8 ? 10 : 20) * blocks >= 9 * device.sm_count;
}

// The blocks of a grid whose clusters are dealt on the GPU, or 0 where that would not pay: if no unit can be long, if
// the batch leaves no blocks to spare, or if a cluster for each KV head may be too little for one long sequence.
static int choose_dealt_blocks(const Params& params, const Device& device, int resident, int block_keys) {
  const int keys = most_visible_keys(params);
  if (device.tier != Tier::kSm90 || params.sequences == 1 || params.sequences > kMostDealtSequences) return 0;
  const int64_t units = int64_t{params.sequences} * params.kv_heads;
  const int room = resident * 10 / 11 / kMaxCluster * kMaxCluster;  // a cluster cannot span two groups of SMs
  if (keys <= 2 * block_keys || units + (kMaxCluster - 1) * int64_t{params.kv_heads} > room) return 0;
  const bool draws_enough = draws_bandwidth(params, device, params.kv_heads * kMaxCluster);
  const int64_t piece_bytes = int64_t{keys} / kMaxCluster * token_bytes(params);
  if (!draws_enough && piece_bytes > kShortPieceBytes * params.kv_heads) return 0;
  if (params.max_queries > 1 && piece_bytes > kShortPieceBytes) return 0;  // long ones gain more from an exact balance
  return std::min<int64_t>(room, units * kMaxCluster);
}

// A fixed number of blocks for each unit needs only one launch, but cannot move work between units. So it serves where
// the longest possible piece is short, or where the units are alike and fill the GPU. Returns 0 elsewhere.
static int choose_cluster(const Params& params, const Device& device, int block_keys) {
  constexpr int kGridLimit = 65535;
  if (params.sequences > kGridLimit || params.kv_heads > kGridLimit) return 0;
  const int64_t units = int64_t{params.sequences} * params.kv_heads;
  const int keys = most_visible_keys(params), most = device.tier == Tier::kSm90 ? kMaxCluster : 1;
  int cluster = 1;
  while (cluster < most && units * cluster * 2 <= device.sm_count && cluster * block_keys < keys) cluster *= 2;
  const int64_t piece_bytes = int64_t{keys} / cluster * token_bytes(params);
  if (!draws_bandwidth(params, device, units * cluster)) return piece_bytes <= kShortPieceBytes ? cluster : 0;
  return params.sequences == 1 || piece_bytes <= 2 * kShortPieceBytes ? cluster : 0;
}

template <typename Shape>
void launch_decode(const Params& params, const Stream& stream, const Allocate& allocate) {
  constexpr int kSharedBytes = sizeof(typename Shape::Shared);
  const Device& device = stream.device;
  const dim3 block(Shape::kWarps * 32);
  const int resident = resident_blocks(device, Shape::kBlocksPerSm, kSharedBytes);
  if (const int blocks = choose_dealt_blocks(params, device, resident, Shape::kKeyStep)) {
    return launch(decode_kernel<Shape>, {dim3(blocks), block, kSharedBytes, dim3(kMaxCluster)}, stream, params,
                  DecodePlan{kMaxCluster, {}, device.sm_count});
  }
  if (const int cluster = choose_cluster(params, device, Shape::kKeyStep)) {
    const dim3 grid(cluster, params.kv_heads, params.sequences);
    const int64_t blocks = int64_t{cluster} * params.kv_heads * params.sequences;
    const bool prefetches = params.pages.data && params.key_lengths && 2 * blocks <= device.sm_count;
    return launch(decode_kernel<Shape>, {grid, block, kSharedBytes, dim3(cluster)}, stream, params,
                  DecodePlan{cluster, {}, 0, prefetches});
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
    dispatch_heads(params, [&](auto heads) {
      launch_decode<DecodeShape<decltype(mma), decltype(heads)>>(params, stream, allocate);
    });
  });
}

}  // namespace ex::attention
