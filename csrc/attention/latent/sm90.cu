// Latent attention for groups of 64 heads, on Hopper. The queries and the result fill the registers of three
// warpgroups, which leaves shared memory to a ring of three tiles of 64 keys.
//
// A stage has two barriers, `full` and `scored`. The queries pass through the ring as the tile before the first.
//   scorer      waits on `full` of tile n, starts its scores, and only then arrives on `scored` of tile n - 1: so that
//               tile's values are multiplied during this one's softmax. Behind kScorerBarrier it stores the weights
//               over the tile's last panel, which holds no values.
//   two adders  each wait on `scored`, and add the weighted values to their half of the columns. Behind kAdderBarrier
//               they load tile n + 3 into the stage: by TMA if it is whole and within one page, else by cp.async.
// All meet at kBlockBarrier before each work.
#include "attention/latent/rows.cuh"
#include "attention/latent/softmax.cuh"
#include "ptx/sm90.cuh"
#include "ptx/wgmma.cuh"
#include "runtime/tensor_map.h"
#include "tile/mma.cuh"

namespace ex::latent {
namespace {

constexpr int kStages = 3, kPanelBytes = kSm90Keys * 128, kTileBytes = kPanels * kPanelBytes;
constexpr int kAdderThreads = 256, kScorerThreads = 128, kThreads = kAdderThreads + kScorerThreads;

struct CacheMap {
  CUtensorMap map;
  bool used;
};

struct Shared {
  char tiles[kStages][kTileBytes];
  // The scorer has no registers left for the queries' last panel, nor for the 16 columns before it.
  char last_query_panel[kPanelBytes];
  union {
    char odd_query_block[2][kSm90Heads][16];
    float normalizers[kSm90Heads];  // once the last scores are done
  };
  float decays[kStages][kSm90Heads];
  uint64_t full[kStages], scored[kStages];
  Work works[2];  // the next is chosen while this one's first tiles arrive
  Schedule schedule;
};
static_assert(sizeof(Shared) <= kMaxSharedBytes<90>, "too large for Hopper's shared memory");

#if EX_TIER == 90

constexpr int kLastPanelAt = kValuePanels * kPanelBytes;
// Beside the operands of wgmma, ptxas wants 26 registers.
constexpr int kAdderRegisters = 160, kScorerRegisters = 184;
constexpr int kBlockBarrier = 1, kAdderBarrier = 2, kScorerBarrier = 3;

EX_DEVICE Shared& shared() {
  extern __shared__ __align__(1024) char latent_shared[];
  return *reinterpret_cast<Shared*>(latent_shared);
}

// A place in the ring. Both sides pass every tile, so they agree on it.
struct Position {
  int stage = 0;
  uint32_t phase = 0;

  // The shuffle keeps what is derived from it in uniform registers.
  EX_DEVICE uint32_t tile() const { return __shfl_sync(kAllLanes, ptx::shared_address(shared().tiles[stage]), 0); }
  EX_DEVICE uint32_t full() const { return ptx::shared_address(&shared().full[stage]); }
  EX_DEVICE uint32_t scored() const { return ptx::shared_address(&shared().scored[stage]); }
  EX_DEVICE Position next() const { return stage + 1 == kStages ? Position{0, phase ^ 1} : Position{stage + 1, phase}; }
};

// An address within a tile never carries out of its field of the descriptor.
EX_DEVICE uint64_t advance(uint64_t descriptor, uint32_t bytes) {
  return descriptor >> 32 << 32 | static_cast<uint32_t>(descriptor) + bytes / 16;
}

// This warp's first row of its warpgroup's 64.
EX_DEVICE int first_row() { return threadIdx.x / 32 % 4 * 16; }
EX_DEVICE int first_head() { return blockIdx.x * kSm90Heads; }

// An empty sequence still has a tile, which is all masked.
EX_DEVICE int count_tiles(const Work& work) {
  return __shfl_sync(kAllLanes, max(ceil_div(work.key_end - work.key_begin, kSm90Keys), 1), 0);
}

template <typename T>
class Scorer {
  using WarpMma = Mma<80, T>;                               // a warp's part of a wgmma is laid out like its 16x16 steps
  static constexpr int kHeldBlocks = kValuePanels * 4 - 1;  // of 16 columns

 public:
  EX_DEVICE Scorer(const Params& params, const Plan& plan) : params_(params), plan_(plan) {}

  EX_DEVICE void run(const Work& work) {
    hold_queries();
    masses_[0] = masses_[1] = no_mass();
    const int tiles = count_tiles(work);
    int keys = work.key_end - work.key_begin;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, keys -= kSm90Keys) {
      const uint32_t previous = position_.scored();
      position_ = position_.next();
      start_scores();
      if (tile > 0) ptx::mbarrier_arrive(previous);
      ptx::wgmma_wait<0>();
      ptx::pin_accumulators<kSm90Keys / 2>(scores_[0]);
      weigh_scores(keys);
      store_weights();
    }
    store_masses(work);
    ptx::mbarrier_arrive(position_.scored());
    position_ = position_.next();
  }

 private:
  EX_DEVICE void hold_queries() {
    ptx::mbarrier_wait(position_.full(), position_.phase);
    const uint32_t rows = position_.tile() + first_row() * 128;
    const auto load = [&](int d) { return WarpMma::load_a(SharedTile<64>{rows + d / 4 * kPanelBytes}, 0, d % 4 * 16); };
    const char* own_row = shared().odd_query_block[lane_index() / 16][first_row() + lane_index() % 16];
    ptx::store_matrices<false>(ptx::shared_address(own_row), load(kHeldBlocks).r);
#pragma unroll
    for (int d = 0; d < kHeldBlocks; ++d) queries_[d] = load(d);
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive(position_.scored());
    ptx::barrier_sync(kScorerBarrier, kScorerThreads);
  }

  EX_DEVICE void start_scores() {
    const uint64_t keys = ptx::wgmma_descriptor(position_.tile());
    const uint64_t odd_queries = ptx::wgmma_block_descriptor(ptx::shared_address(shared().odd_query_block));
    const uint64_t last_queries = ptx::wgmma_descriptor(ptx::shared_address(shared().last_query_panel));
    ptx::mbarrier_wait(position_.full(), position_.phase);
    ptx::fence_async_proxy();
    ptx::wgmma_fence();
    using Product = ptx::Wgmma<kSm90Keys>;
    const auto b = [&](int d) { return advance(keys, d / 4 * kPanelBytes + d % 4 * 32); };
#pragma unroll
    for (int d = 0; d < kHeldBlocks; ++d) Product::from_registers<T>(scores_[0], queries_[d].r, b(d), d > 0);
    Product::from_shared<T>(scores_[0], odd_queries, b(kHeldBlocks), true);
#pragma unroll
    for (int d = 0; d < 4; ++d) {
      Product::from_shared<T>(scores_[0], advance(last_queries, d * 32), b(kValuePanels * 4 + d), true);
    }
    ptx::wgmma_commit();
  }

  // Calls body(column, score) for this lane's scores in its row r. The column is less that of its first.
  template <typename Body>
  EX_DEVICE void for_each_score(int r, Body body) {
#pragma unroll
    for (int i = 0; i < kSm90Keys / 4; ++i) body(i / 2 * 8 + i % 2, scores_[i / 4][i / 2 % 2 * 4 + 2 * r + i % 2]);
  }

  // `keys` of the tile's are real.
  EX_DEVICE void weigh_scores(int keys) {
#pragma unroll
    for (int r = 0; r < 2; ++r) for_each_score(r, [&](int, float& score) { score = score_of(score, params_); });
    if (keys < kSm90Keys) {
      const int end = keys - WarpMma::column(0);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        for_each_score(r, [&](int column, float& score) { score = column < end ? score : -INFINITY; });
      }
    }
    float decays[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float tops[2] = {-INFINITY, -INFINITY};  // two chains, because no other warp hides this one's latency
      for_each_score(r, [&](int column, float score) { tops[column % 2] = fmaxf(tops[column % 2], score); });
      const float top = WarpMma::across_row(fmaxf(tops[0], tops[1]), [](float a, float b) { return fmaxf(a, b); });
      decays[r] = follow(masses_[r], top);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      for_each_score(r, [&](int, float& score) { score = weigh(masses_[r], score); });
      if (WarpMma::column(0) == 0) shared().decays[position_.stage][first_row() + WarpMma::row(r)] = decays[r];
    }
  }

  EX_DEVICE void store_weights() const {
    const SharedTile<64> weights{position_.tile() + kLastPanelAt};
    ptx::barrier_sync(kScorerBarrier, kScorerThreads);  // each warp's products have read all of the panel
#pragma unroll
    for (int n = 0; n < kSm90Keys / 16; ++n) {
      ptx::store_matrices<false>(weights.block_chunk(first_row(), n * 16, lane_index() % 16, lane_index() / 16),
                                 WarpMma::accumulators_to_a(scores_[n]).r);
    }
    ptx::fence_async_proxy();
  }

  EX_DEVICE void store_masses(const Work& work) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row() + WarpMma::row(r);
      masses_[r].sum = WarpMma::across_row(masses_[r].sum, [](float a, float b) { return a + b; });
      if (WarpMma::column(0) == 0) {
        shared().normalizers[row] = normalizer_of(masses_[r]);
        store_mass(params_, plan_, work, first_head() + row, masses_[r]);
      }
    }
    __syncwarp();
  }

  const Params& params_;
  const Plan& plan_;
  Position position_;
  Mass masses_[2];  // the sums are this lane's shares
  typename WarpMma::A queries_[kHeldBlocks];
  float scores_[kSm90Keys / 16][8];
};

template <typename T>
class Adder {
  using WarpMma = Mma<80, T>;
  static constexpr int kOwnPanels = kValuePanels / 2;

 public:
  EX_DEVICE Adder(const Params& params, const Plan& plan, const CacheMap& cache)
      : params_(params), plan_(plan), cache_(cache), first_panel_(warp_index() / 4 * kOwnPanels) {}

  EX_DEVICE void choose(Work& work) const {
    if (threadIdx.x == 0) work = shared().schedule.next(params_, plan_);
    __syncwarp();
  }

  EX_DEVICE void run(const Work& work, Work& next) {
    const int tiles = count_tiles(work);
    start_loads(work, tiles);
    choose(next);
    float out[kOwnPanels * 4][8] = {};
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      position_ = position_.next();
      const uint32_t page = look_up(work, tile + kStages);
      add_values(out);
      ptx::barrier_sync(kAdderBarrier, kAdderThreads);
      if (tile + kStages < tiles) load_keys(position_, work, tile + kStages, page);
    }
    scale_rows<WarpMma>(out, shared().normalizers + first_row());
    const uint32_t staging = position_.tile() + first_panel_ * kPanelBytes + first_row() * 128;
#pragma unroll
    for (int i = 0; i < kOwnPanels; ++i) stage_panel<WarpMma>(out + 4 * i, {staging + i * kPanelBytes});
#pragma unroll 1
    for (int i = 0; i < kOwnPanels; ++i) {
      store_panel(params_, plan_, work, first_head() + first_row(), first_panel_ + i, {staging + i * kPanelBytes});
    }
    ptx::fence_async_proxy();  // TMA may write there next
    position_ = position_.next();
  }

 private:
  // A warp gathers eight rows, four in each pass. A lane works out the address of one.
  static EX_DEVICE int row_in_pass(int pass) { return threadIdx.x / 32 * 8 + pass * 4 + lane_index() / 8; }
  static EX_DEVICE int own_row() { return row_in_pass(threadIdx.x % 2); }

  static EX_DEVICE int own_key(const Work& work, int tile) { return work.key_begin + tile * kSm90Keys + own_row(); }

  EX_DEVICE uint32_t look_up(const Work& work, int tile) const {
    return look_up_page(params_, work, own_key(work, tile));
  }

  // The last of the first tiles takes the queries' stage.
  EX_DEVICE void start_loads(const Work& work, int tiles) const {
    uint32_t page = look_up(work, 0);
    gather(position_, query_address(params_, work, first_head() + own_row()),
           ptx::shared_address(shared().last_query_panel));
    Position target = position_;
#pragma unroll 1
    for (int tile = 0; tile < kStages; ++tile) {
      const uint32_t next_page = look_up(work, tile + 1);
      target = target.next();
      if (tile == kStages - 1) ptx::mbarrier_wait(position_.scored(), position_.phase);
      if (tile < tiles) load_keys(target, work, tile, page);
      page = next_page;
    }
  }

  // Rows past the sequence's end may hold NaN, so TMA must not bring them.
  EX_DEVICE void load_keys(Position target, const Work& work, int tile, uint32_t page) const {
    const int key = own_key(work, tile);
    const uint32_t buffer = target.tile();
    if (!cache_.used || work.key_begin + (tile + 1) * kSm90Keys > work.key_end) {
      return gather(target, key_address(params_, work, key, page), buffer + kLastPanelAt);
    }
    if (threadIdx.x == 0) {
      ptx::mbarrier_arrive_expecting(target.full(), kTileBytes);
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::copy_box(buffer + panel * kPanelBytes, cache_.map, target.full(), panel * 64,
                      params_.pages.page_size.remainder(key), min(page, params_.pages.last_page));
      }
    } else {
      ptx::mbarrier_arrive(target.full());
    }
    __syncwarp();
  }

  EX_DEVICE void gather(Position target, char* own_address, uint32_t last_panel) const {
    const uint32_t buffer = target.tile();
    const int chunk = lane_index() % 8;
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      char* row = reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_address), pass, 8));
      const uint32_t place = SharedTile<64>{0}.chunk(row_in_pass(pass), chunk);
      const int columns = row ? params_.width - chunk * 8 : 0;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::copy_async(place + (panel < kValuePanels ? buffer + panel * kPanelBytes : last_panel),
                        row + chunk * 16 + panel * 128, panel * 64 < columns);
      }
    }
    ptx::mbarrier_arrive_after_copies(target.full());
  }

  EX_DEVICE void add_values(float (&out)[kOwnPanels * 4][8]) const {
    const uint64_t weights = ptx::wgmma_descriptor(position_.tile() + kLastPanelAt);
    const uint64_t values = ptx::wgmma_descriptor(position_.tile() + first_panel_ * kPanelBytes, kPanelBytes);
    ptx::mbarrier_wait(position_.full(), position_.phase);
    ptx::mbarrier_wait(position_.scored(), position_.phase);
    scale_rows<WarpMma>(out, shared().decays[position_.stage] + first_row());
    ptx::pin_accumulators<kOwnPanels * 32>(out[0]);
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < kSm90Keys / 16; ++n) {
      ptx::Wgmma<kOwnPanels * 64>::from_shared<T, false, true>(out[0], advance(weights, n * 32),
                                                               advance(values, n * 16 * 128), true);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin_accumulators<kOwnPanels * 32>(out[0]);
  }

  const Params& params_;
  const Plan& plan_;
  const CacheMap& cache_;
  const int first_panel_;
  Position position_;
};

// Calls body(work, the place for the next).
template <typename Body>
EX_DEVICE void for_each_work(Body body) {
  for (int n = 0;; n ^= 1) {
    ptx::barrier_sync(kBlockBarrier, kThreads);
    if (__shfl_sync(kAllLanes, shared().works[n].sequence, 0) < 0) return;
    body(shared().works[n], shared().works[n ^ 1]);
  }
}

#endif

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    latent_sm90_kernel(const __grid_constant__ Params params, const __grid_constant__ Plan plan,
                       const __grid_constant__ CacheMap cache) {
#if EX_TIER == 90
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::mbarrier_init(Position{stage}.full(), kAdderThreads);
      ptx::mbarrier_init(Position{stage}.scored(), kScorerThreads);
    }
    ptx::fence_mbarrier_init();
    if (cache.used) ptx::prefetch_tensor_map(cache.map);
  }
  if (warp_index() == 1) prefetch_indices(params, plan);
  __syncthreads();
  ptx::begin_kernel();
  if (warp_index() < kAdderThreads / 32) {
    ptx::shrink_registers<kAdderRegisters>();
    Adder<T> adder(params, plan, cache);
    if (warp_index() == 0) shared().schedule.begin(params, plan);
    adder.choose(shared().works[0]);
    for_each_work([&](const Work& work, Work& next) { adder.run(work, next); });
  } else {
    ptx::grow_registers<kScorerRegisters>();
    Scorer<T> scorer(params, plan);
    for_each_work([&](const Work& work, Work&) { scorer.run(work); });
  }
#else
  __trap();
#endif
}

CacheMap map_cache(const Params& params, const Device& device) {
  const RowsView& cache = params.cache;
  const int page_size = params.pages.page_size.value;
  const int64_t pages = int64_t{params.pages.last_page} + 1;
  const auto suits = [](int64_t stride) { return stride > 0 && stride < int64_t{1} << 40; };
  const bool tiles_stay_in_pages = page_size % kSm90Keys == 0 || params.max_keys <= page_size;
  if (params.max_keys < kSm90Keys || !tiles_stay_in_pages || pages > INT32_MAX || params.width < 64 ||
      !suits(cache.row_stride) || !suits(cache.outer_stride)) {
    return {};
  }
  return {
      make_tensor_map(
          device, cache.data,
          {{params.width, 1, 64}, {page_size, cache.row_stride / 2, kSm90Keys}, {pages, cache.outer_stride / 2, 1}}),
      true};
}

}  // namespace

void launch_sm90(const Params& params, const Plan& plan, const Stream& stream) {
  const LaunchShape shape{dim3(plan.groups, plan.parts.value), dim3(kThreads), sizeof(Shared)};
  const CacheMap cache = map_cache(params, stream.device);
  dispatch_half(params.dtype,
                [&](auto zero) { launch(latent_sm90_kernel<decltype(zero)>, shape, stream, params, plan, cache); });
}

}  // namespace ex::latent
