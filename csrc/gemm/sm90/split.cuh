// Hopper's dense GEMM for products with too few tiles to fill the SMs. A block takes one tile over a part of K, and the
// blocks of a tile form a cluster. As in kernel.cuh, the rows are wgmma's N.
//
// TMA fills a line past a tensor's edge much more slowly than it copies one, so tiles keep inside: the rows are dealt
// evenly, and the last tile of columns overlaps the one before.
//
// One or two consumer warpgroups have 64 weight rows each, and the last warp is the producer. Schedule:
//   producer  may bring its weights into L2, and waits for the kernel ahead. For each stage it then waits on `empty`,
//             and starts the TMA copies, which arrive on `full`.
//   consumer  waits on `full`, multiplies and releases. After the last stage all warps meet at named barrier 1, and it
//             puts its accumulators where the stages were.
//   all       meet at the cluster's barrier, add up their share of all blocks' accumulators, and meet again.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/sm90/packed_products.cuh"

namespace ex {

constexpr int kSplitThreads = 2 * kWarpgroup + 32;

struct SplitSchedule {
  int stages;
  int split_k;  // of each block, in whole stages
  int prefetch_k;
  int consumers;  // two for packed weights
  Divisor row_tiles;
  int tile_rows, box_rows;  // what a stage holds beyond them is multiplied, and dropped
  int last_column;          // at which a tile begins
};

template <typename T, typename F, bool kNMajor, int kTileRows>
class SplitGemm {
  static constexpr int kStageK = sm90_stage_k(F::kFormat), kRowBytes = kTileRows * kStageK * 2;
  static constexpr int kBlockBytes = 64 * kLineBytes;  // of a consumer's 16-bit weights
  static constexpr int kBoxRows = split_box_rows(kTileRows);
  static constexpr bool kUsesMma = F::kPacked && kTileRows <= kShortPackedMaxRows;

  struct Stages {
    uint32_t shared;
    int count, head_bytes;

    EX_DEVICE int stages() const { return count; }
    static EX_DEVICE int cluster() { return 1; }  // no stage is shared
    static EX_DEVICE int panel_bytes() { return kTileRows * kLineBytes; }
    EX_DEVICE int offset(int stage) const { return kSplitStagesOffset + stage * (head_bytes + kRowBytes); }
    EX_DEVICE uint32_t buffer(int stage) const { return shared + offset(stage); }
    EX_DEVICE uint32_t full(int stage) const { return shared + 8 * stage; }
    EX_DEVICE uint32_t empty(int stage) const { return full(kMaxStages + stage); }
  };
  using Ring = StageRing<Stages>;
  using Accumulators = float[1][kTileRows / 2];

 public:
  EX_DEVICE SplitGemm(const GemmParams& p, const SplitSchedule& schedule, const Sm90Maps& maps, uint8_t* shared)
      : p_(p),
        schedule_(schedule),
        maps_(maps),
        shared_(shared),
        ring_{{ptx::shared_address(shared), schedule.stages,
               F::kPacked ? PackedStage<F, 1>::kHeadBytes : consumers() * kBlockBytes}},
        first_row_(schedule.row_tiles.remainder(blockIdx.x) * schedule.tile_rows),
        first_column_(min(first_own_column(), schedule.last_column)),
        first_k_(blockIdx.y * schedule.split_k),
        size_k_(min(schedule.split_k, p.projection.size_k - first_k_)) {}

  EX_DEVICE void run() {
    if (threadIdx.x == 0) {
      ptx::prefetch_tensor_map(maps_.weights);
      ptx::prefetch_tensor_map(maps_.rows);
      ring_.init(1, kUsesMma ? 2 * kWarpgroup : 4 * consumers());
      ptx::fence_mbarrier_init();
    }
    __syncthreads();
    warp_index() == 4 * consumers() ? produce() : consume();
    gridDim.y > 1 ? ptx::cluster_sync() : __syncthreads();
    store();
    if (gridDim.y > 1) ptx::cluster_sync_relaxed();  // a block's shared memory goes with it
  }

 private:
  EX_DEVICE int consumers() const { return F::kPacked ? 2 : schedule_.consumers; }

  // With the producer, since racecheck loses track of a block whose warps wait at different barriers.
  EX_DEVICE void end_stages() const { ptx::barrier_sync(1, blockDim.x); }

  EX_DEVICE int first_own_column() const { return schedule_.row_tiles.quotient(blockIdx.x) * 64 * consumers(); }

  EX_DEVICE void prefetch_weights(int k) const {
    ptx::prefetch_box(maps_.weights, k / F::kPairs, first_column_, 0, 0);
    ptx::prefetch_box(maps_.scales, first_column_, 0, k >> p_.projection.scaling.shift, 0);
  }

  EX_DEVICE void copy_stage(int k) const {
    const uint32_t address = ring_.address(), barrier = ring_.full_barrier();
    const int row_bytes = schedule_.box_rows * (kRowBytes / kBoxRows);
    if constexpr (F::kPacked) {
      PackedStage<F, 1>::copy(p_.projection.scaling, maps_, address, barrier, 0, first_column_, k, row_bytes);
    } else if constexpr (kNMajor) {
      ptx::mbarrier_arrive_expecting(barrier, ring_.head_bytes + row_bytes);
      for (int block = 0; block < consumers(); ++block) {
        ptx::copy_box(address + block * kBlockBytes, maps_.weights, barrier, first_column_ + 64 * block, k, 0, 0);
      }
    } else {
      ptx::mbarrier_arrive_expecting(barrier, ring_.head_bytes + row_bytes);
      ptx::copy_box(address, maps_.weights, barrier, k, first_column_, 0, 0);
    }
#pragma unroll
    for (int line = 0; line < kStageK / kPanelK * kTileRows; line += kBoxRows) {
      ptx::copy_box(address + ring_.head_bytes + line * kLineBytes, maps_.rows, barrier, k + line / kTileRows * kPanelK,
                    first_row_ + line % kTileRows);
    }
  }

  EX_DEVICE void produce() {
    if (ptx::elect_lane()) {
      const int early_k = F::kPacked ? min(size_k_, schedule_.prefetch_k) : 0;
#pragma unroll 1
      for (int k = 0; k < early_k; k += kStageK) prefetch_weights(first_k_ + k);
      ptx::wait_for_inputs();
#pragma unroll 1
      for (int k = 0; k < size_k_; k += kStageK, ring_.advance()) {
        ring_.wait_until_empty();
        copy_stage(first_k_ + k);
      }
    }
    __syncwarp();
    ptx::begin_kernel();
    end_stages();
  }

  EX_DEVICE void multiply_plain(Accumulators& acc, int consumer) {
    constexpr int kWeightAdvance = (kNMajor ? 16 * kLineBytes : 32) / 16;  // descriptors count in 16 bytes
    int previous = -1;
#pragma unroll 1
    for (int k = 0; k < size_k_; k += kStageK, ring_.advance()) {
      ring_.wait_until_full();
      const uint64_t weights =
          ptx::wgmma_descriptor(ring_.address() + consumer * kBlockBytes, kNMajor ? kBlockBytes : 16);
      const uint64_t rows = ptx::wgmma_descriptor(ring_.address() + ring_.head_bytes);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kPanelK / 16; ++step) {
#pragma unroll
        for (int row = 0; row < kTileRows; row += kBoxRows) {
          ptx::Wgmma<kBoxRows>::template from_shared<T, kNMajor>(acc[0] + row / 2, weights + step * kWeightAdvance,
                                                                 rows + row * kLineBytes / 16 + 2 * step,
                                                                 k > 0 || step > 0);
        }
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (previous >= 0) ring_.release(previous);
      previous = ring_.stage;
    }
    ptx::wgmma_wait<0>();
  }

  EX_DEVICE void consume() {
    const Projection& w = p_.projection;
    const int consumer = warp_index() / 4, own_column = threadIdx.x / 32 * 16 + lane_index() / 4;
    ptx::begin_kernel();
    float scales[2], biases[2];  // loaded here, so that the products hide it
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scales[i] = load_global_scale<F>(w, 0, first_column_ + own_column + 8 * i, false);
      biases[i] = blockIdx.y == 0 ? load_bias<T>(w, 0, first_column_ + own_column + 8 * i, false) : 0.0f;
    }
    Accumulators acc = {};
    if constexpr (F::kPacked) {
      PackedProducts<T, F, 1, Ring> products{w.scaling, {64 * consumer, 0}, ring_, shared_, size_k_};
      if constexpr (kUsesMma) {
        products.template by_mma<kTileRows>(acc);
      } else {
        products.template by_wgmma<kTileRows>(acc, false);
      }
    } else {
      multiply_plain(acc, consumer);
    }
    ptx::pin_accumulators<kTileRows / 2>(acc[0]);
    end_stages();
    float* const own = staged() + lane_index() % 4 * 2 * kSplitRowFloats + own_column;
#pragma unroll
    for (int i = 0; i < kTileRows / 2; ++i) {
      const int half = i / 2 % 2;
      own[(i / 4 * 8 + i % 2) * kSplitRowFloats + 8 * half] = fmaf(acc[0][i], scales[half], biases[half]);
    }
  }

  EX_DEVICE float* staged() const { return reinterpret_cast<float*>(shared_ + kSplitStagesOffset); }

  // A thread takes four columns of some rows, and adds the splits in a fixed order.
  template <int kMostSplits, int kBatch>
  EX_DEVICE void store_rows() const {
    const int row_shift = 3 + consumers(), in_tile = 4 * (threadIdx.x & ((1 << row_shift) - 1));
    const int rows = min(schedule_.tile_rows, p_.rows - first_row_), column = first_column_ + in_tile;
    const int stride = gridDim.y * (blockDim.x >> row_shift);
    if (column < first_own_column() || column >= round_up(p_.projection.columns, 8)) return;
#pragma unroll 1
    for (int first = (threadIdx.x >> row_shift) * gridDim.y + blockIdx.y; first < rows; first += kBatch * stride) {
      float4 parts[kBatch][kMostSplits] = {};
#pragma unroll
      for (int i = 0; i < kBatch * kMostSplits; ++i) {
        const int row = first + i / kMostSplits * stride, split = i % kMostSplits;
        if (row >= rows || split >= gridDim.y) continue;
        float* const local = staged() + row * kSplitRowFloats + in_tile;
        parts[i / kMostSplits][split] = kMostSplits == 1 || split == blockIdx.y
                                            ? *reinterpret_cast<float4*>(local)
                                            : ptx::load_from_block(ptx::shared_address(local), split);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * stride;
        float4 sum = parts[i][0];
#pragma unroll
        for (int split = 1; split < kMostSplits; ++split) {
          const float4 part = parts[i][split];
          sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        if (row >= rows) break;
        *reinterpret_cast<uint2*>(static_cast<T*>(p_.out) + (first_row_ + row) * p_.out_stride + column) = {
            pack_pair<T>(sum.x, sum.y), pack_pair<T>(sum.z, sum.w)};
      }
    }
  }

  EX_DEVICE void store() const {
    gridDim.y == 1   ? store_rows<1, 8>()
    : gridDim.y == 2 ? store_rows<2, 8>()
    : gridDim.y <= 4 ? store_rows<4, 4>()
                     : store_rows<kMaxSplits, 2>();
  }

  const GemmParams& p_;
  const SplitSchedule& schedule_;
  const Sm90Maps& maps_;
  uint8_t* const shared_;
  Ring ring_;
  const int first_row_, first_column_, first_k_, size_k_;
};

template <typename T, typename F, bool kNMajor, int kTileRows>
__global__ void __launch_bounds__(kSplitThreads, split_blocks_per_sm(F::kFormat, kTileRows))
    gemm_split_kernel(const __grid_constant__ GemmParams p, const __grid_constant__ SplitSchedule schedule,
                      const __grid_constant__ Sm90Maps maps) {
#if EX_TIER == 90
  extern __shared__ __align__(1024) uint8_t swizzled[];
  SplitGemm<T, F, kNMajor, kTileRows>(p, schedule, maps, swizzled).run();
#else
  __trap();
#endif
}

}  // namespace ex
