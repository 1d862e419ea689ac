// Latent attention for groups of 16 or 32 heads, on every tier.
//
// The eight warps split the columns. Each owns one value panel of the queries, of every tile and of the result, and one
// 16x16 block of each tile's last panel. It loads those itself, so a tile needs no barrier: by cp.async into a ring of
// stages, or else through registers, one tile ahead. A step makes 512 scores, of 32 keys or of 16:
//   each warp    multiplies its columns of the queries and keys, and stores these shares of the scores. __syncthreads.
//   each thread  adds the shares of two scores, and stores their weights and its head's decay. __syncthreads.
//   each warp    adds the weighted values to its panel of the result.
// The queries come as the tile before the first, and all but their last panel stay in registers.
#include <algorithm>

#include "attention/common/gather.cuh"
#include "attention/latent/rows.cuh"
#include "attention/latent/softmax.cuh"
#include "tile/mma.cuh"

namespace ex::latent {
namespace {

constexpr int kWarps = kValuePanels, kThreads = kWarps * 32, kMostStages = 4;
constexpr int kPanelBytes = kMmaKeys * 128, kTileBytes = kPanels * kPanelBytes;

// The stages follow it.
struct alignas(128) Shared {
  float shares[kWarps][2 * kThreads];
  uint16_t last_query_panel[kMostMmaHeads * 64];
  uint16_t weights[kMostMmaHeads * kMmaKeys];
  float decays[kMostMmaHeads], normalizers[kMostMmaHeads];
  Work work;
  Schedule schedule;
};
static_assert(sizeof(Shared) + kTileBytes <= kMaxSharedBytes<75>, "too large for Turing's shared memory");

struct Tile {
  uint32_t base;

  EX_DEVICE SharedTile<64> panel(int index) const { return {base + index * kPanelBytes}; }
};

// The corner of a warp's block of the last panel.
EX_DEVICE int own_block_row(int warp) { return warp / 4 * 16; }
EX_DEVICE int own_block_column(int warp) { return warp % 4 * 16; }

// The chunk of that block which this lane loads.
EX_DEVICE int last_row(int warp) { return own_block_row(warp) + lane_index() / 2; }
EX_DEVICE int last_chunk(int warp) { return own_block_column(warp) / 8 + lane_index() % 2; }

// One warp's columns of a work's queries, and then of its tiles of keys. Missing rows and columns are zero.
template <bool kAsync>
class TileStream {
  using Layout = attention::RowLayout<kMmaKeys, 64, 1>;

 public:
  EX_DEVICE TileStream(const Params& params, const Work& work, int first_head, uint32_t buffers, int stages)
      : params_(params), work_(work), buffers_(buffers), stages_(stages), warp_(warp_index()), key_(work.key_begin) {
    page_ = look_up_page(params, work, key_ + Layout::own_row());
    fetch(query_address(params, work, first_head + Layout::own_row()));
    if constexpr (kAsync) {
      ptx::commit_copies();
#pragma unroll 1
      for (stage_ = 1; stage_ < stages - 1; ++stage_) fetch_keys();
    }
  }

  // Gives up the tile before.
  EX_DEVICE Tile next() {
    __syncwarp();
    if constexpr (kAsync) {
      fetch_keys();
      stage_ = stage_ + 1 == stages_ ? 0 : stage_ + 1;
      wait_for_oldest();
    } else {
#pragma unroll
      for (int i = 0; i <= Layout::kChunks; ++i) ptx::store_shared(place(i), staged_[i]);
      fetch_keys();
    }
    __syncwarp();
    return tile();
  }

 private:
  EX_DEVICE Tile tile() const { return {buffers_ + stage_ * kTileBytes}; }

  // Of this lane's chunks, the last is in the last panel.
  EX_DEVICE uint32_t place(int i) const {
    return i < Layout::kChunks ? Layout::place(tile().panel(warp_), i)
                               : tile().panel(kValuePanels).chunk(last_row(warp_), last_chunk(warp_));
  }

  // Each lane gives the address of Layout::own_row().
  EX_DEVICE void fetch(char* own_address) {
    const auto move = [&](int i, char* address, bool valid) {
      if constexpr (kAsync) {
        ptx::copy_async(place(i), address, valid);
      } else {
        staged_[i] = ptx::load_streaming(address, valid);
      }
    };
    Layout::for_each_chunk(own_address ? own_address + warp_ * 128 : nullptr, params_.width - warp_ * 64, move);
    const int owner = last_row(warp_) % 4 * 8 + last_row(warp_) / 4, column = kMaxRank + last_chunk(warp_) * 8;
    char* row = reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_address), owner));
    move(Layout::kChunks, row + column * 2, row && column < params_.width);
  }

  EX_DEVICE void fetch_keys() {
    if (key_ < work_.key_end) {
      fetch(key_address(params_, work_, key_ + Layout::own_row(), page_));
      key_ += kMmaKeys;
      page_ = look_up_page(params_, work_, key_ + Layout::own_row());
    }
    if constexpr (kAsync) ptx::commit_copies();
  }

  template <int kStages = kMostStages>
  EX_DEVICE void wait_for_oldest() const {
    if (stages_ == kStages) return ptx::wait_for_copies<kStages - 1>();
    if constexpr (kStages > 2) wait_for_oldest<kStages - 1>();
  }

  const Params& params_;
  const Work& work_;
  const uint32_t buffers_;
  const int stages_, warp_;
  int stage_ = 0, key_;
  uint32_t page_;
  uint4 staged_[kAsync ? 1 : Layout::kChunks + 1];
};

// One work, by the whole block.
template <typename Mma, int kRowBlocks>
class Attention {
  static constexpr int kStepKeys = kMmaKeys / kRowBlocks, kHeadThreads = kStepKeys / 2;

 public:
  EX_DEVICE Attention(const Params& params, const Work& work, Shared& shared)
      : params_(params), work_(work), shared_(shared), warp_(warp_index()) {}

  EX_DEVICE void run(const Plan& plan, int stages) {
    const uint32_t buffers = ptx::shared_address(&shared_ + 1);
    TileStream<(Mma::kTier >= 80)> stream(params_, work_, first_head(), buffers, stages);
    hold_queries(stream.next());
#pragma unroll 1
    for (int key = work_.key_begin; key < work_.key_end; key += kMmaKeys) {
      const Tile tile = stream.next();
#pragma unroll 1
      for (int first = 0; first < kMmaKeys; first += kStepKeys) {
        share_scores(tile, first);
        __syncthreads();
        weigh_scores(work_.key_end - key - first);
        __syncthreads();
        add_values(tile, first);
      }
    }
    store(plan, Tile{buffers}.panel(warp_));
  }

 private:
  static EX_DEVICE int first_head() { return blockIdx.x * kMostMmaHeads; }
  static EX_DEVICE int own_head() { return threadIdx.x / kHeadThreads; }
  static EX_DEVICE int own_key() { return threadIdx.x % kHeadThreads * 2; }
  EX_DEVICE SharedTile<64> last_queries() const { return {ptx::shared_address(shared_.last_query_panel)}; }
  EX_DEVICE SharedTile<kMmaKeys> weights() const { return {ptx::shared_address(shared_.weights)}; }

  // Swizzled: half a warp stores to heads 0, 1, 2 and 3 at once, or on Volta to 0, 1, 4 and 5.
  EX_DEVICE float2& shares(int warp, int head, int key) const {
    const int high = (head / 2 ^ head / 4) & 1, swizzle = kStepKeys == 32 ? 2 * high + (head & 1) : high;
    return reinterpret_cast<float2&>(shared_.shares[warp][head * kStepKeys + (key ^ swizzle * 8)]);
  }

  EX_DEVICE void hold_queries(Tile tile) {
    const int row = last_row(warp_), chunk = last_chunk(warp_);
    ptx::store_shared(last_queries().chunk(row, chunk), ptx::load_shared(tile.panel(kValuePanels).chunk(row, chunk)));
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
#pragma unroll
      for (int d = 0; d < 4; ++d) queries_[m][d] = Mma::load_a(tile.panel(warp_), m * 16, d * 16);
    }
    __syncthreads();
  }

  EX_DEVICE void share_scores(Tile tile, int first) const {
    constexpr int kKeyBlocks = kStepKeys / 16;
    float acc[kKeyBlocks][kRowBlocks][8] = {};
#pragma unroll
    for (int i = 0; i < 4 * kKeyBlocks; ++i) {
      const int n = i % kKeyBlocks, d = i / kKeyBlocks;
      const auto keys = Mma::load_b(tile.panel(warp_), first + n * 16, d * 16);
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) Mma::step(acc[n][m], queries_[m][d], keys);
    }
#pragma unroll
    for (int n = 0; n < kKeyBlocks; ++n) {
      if (first + n * 16 == own_block_row(warp_)) {
        const int column = own_block_column(warp_);
        const auto keys = Mma::load_b(tile.panel(kValuePanels), first + n * 16, column);
#pragma unroll
        for (int m = 0; m < kRowBlocks; ++m) Mma::step(acc[n][m], Mma::load_a(last_queries(), m * 16, column), keys);
      }
#pragma unroll
      for (int i = 0; i < kRowBlocks * 8; i += 2) {
        const float* pair = &acc[n][i / 8][i % 8];
        shares(warp_, i / 8 * 16 + Mma::row(i / 2 % 2), n * 16 + Mma::column(i % 8)) = {pair[0], pair[1]};
      }
    }
  }

  // `keys` of the step's are real.
  EX_DEVICE void weigh_scores(int keys) {
    float2 products = shares(0, own_head(), own_key());
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      const float2 share = shares(warp, own_head(), own_key());
      products = {products.x + share.x, products.y + share.y};
    }
    const float low = own_key() < keys ? score_of(products.x, params_) : -INFINITY;
    const float high = own_key() + 1 < keys ? score_of(products.y, params_) : -INFINITY;
    float top = fmaxf(low, high);
#pragma unroll
    for (int distance = 1; distance < kHeadThreads; distance *= 2) {
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, distance));
    }
    const float decay = follow(mass_, top);
    if (own_key() == 0) shared_.decays[own_head()] = decay;
    const float low_weight = weigh(mass_, low), high_weight = weigh(mass_, high);
    ptx::store_shared(weights().chunk(own_head(), own_key() / 8) + own_key() % 8 * 2,
                      pack_pair<typename Mma::Element>(low_weight, high_weight));
  }

  EX_DEVICE void add_values(Tile tile, int first) {
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) scale_rows<Mma>(out_[m], shared_.decays + m * 16);
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 16) {
      typename Mma::A a[kRowBlocks];
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) a[m] = Mma::load_a(weights(), m * 16, key);
#pragma unroll
      for (int d = 0; d < 4; ++d) {
        const auto values = Mma::load_b_n_major(tile.panel(warp_), first + key, d * 16);
#pragma unroll
        for (int m = 0; m < kRowBlocks; ++m) Mma::step(out_[m][d], a[m], values);
      }
    }
  }

  EX_DEVICE void store(const Plan& plan, SharedTile<64> staging) {
    mass_.sum = warp_sum<kHeadThreads>(mass_.sum);
    if (own_key() == 0) {
      shared_.normalizers[own_head()] = normalizer_of(mass_);
      store_mass(params_, plan, work_, first_head() + own_head(), mass_);
    }
    __syncthreads();
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) scale_rows<Mma>(out_[m], shared_.normalizers + m * 16);
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) stage_panel<Mma>(out_[m], {staging.chunk(m * 16, 0)});
#pragma unroll 1
    for (int m = 0; m < kRowBlocks; ++m) {
      store_panel(params_, plan, work_, first_head() + m * 16, warp_, {staging.chunk(m * 16, 0)});
    }
  }

  const Params& params_;
  const Work work_;
  Shared& shared_;
  const int warp_;
  Mass mass_ = no_mass();  // the sum is this thread's share
  typename Mma::A queries_[kRowBlocks][4];
  float out_[kRowBlocks][4][8] = {};
};

template <typename Mma, int kRowBlocks>
__global__ void __launch_bounds__(kThreads, 1)
    latent_mma_kernel(const __grid_constant__ Params params, const __grid_constant__ Plan plan, int stages) {
  if constexpr (builds_tier(Mma::kTier)) {
    extern __shared__ __align__(128) char bytes[];
    auto& shared = *reinterpret_cast<Shared*>(bytes);
    if (warp_index() == 1) prefetch_indices(params, plan);
    ptx::begin_kernel();
    if (warp_index() == 0) shared.schedule.begin(params, plan);
    while (true) {
      if (threadIdx.x == 0) shared.work = shared.schedule.next(params, plan);
      __syncthreads();
      if (shared.work.sequence < 0) return;
      Attention<Mma, kRowBlocks>(params, shared.work, shared).run(plan, stages);
    }
  } else {
    __trap();
  }
}

}  // namespace

void launch_mma(const Params& params, const Plan& plan, const Stream& stream) {
  const Device& device = stream.device;
  const int room = (device.shared_bytes - static_cast<int>(sizeof(Shared))) / kTileBytes;
  const int stages = device.tier >= Tier::kSm80 ? std::clamp(room, 2, kMostStages) : 1;
  const LaunchShape shape{dim3(plan.groups, plan.parts.value), dim3(kThreads),
                          static_cast<int>(sizeof(Shared)) + stages * kTileBytes};
  dispatch_mma(device, params.dtype, [&](auto mma) {
    using Mma = decltype(mma);
    launch(params.heads <= 16 ? latent_mma_kernel<Mma, 1> : latent_mma_kernel<Mma, 2>, shape, stream, params, plan,
           stages);
  });
}

}  // namespace ex::latent
