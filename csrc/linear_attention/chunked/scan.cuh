// Walks a sequence's chunks with 64 columns of one head's state in the accumulators of four warps; layout.cuh has the
// algebra. The state never leaves them, so a chunk costs five products and no round trip through memory.
//
// Blocks are persistent, and claim works from a counter. Schedule of chunk n, whose operands fill a stage:
//   sm90        A second warpgroup moves the data. It waits for its copies of chunk n, and meets the first at the
//               block's barrier. Then it stores the outputs of chunk n - 1 and copies chunk n + 2 into that stage,
//               while the first computes.
//   sm80        The same with two stages, and the same warps in both roles.
//   sm70, sm75  One stage. Barrier; store the outputs of chunk n - 1; write chunk n from registers; barrier; load chunk
//               n + 1 into those registers, if the state leaves room for it; compute.
#pragma once

#include "core/vector.cuh"
#include "linear_attention/chunked/products.cuh"
#include "ptx/sm90.cuh"

namespace ex::linear_attention {

template <typename Shape>
struct ScanShape {
  static constexpr int kStages = Shape::kTier == 90 ? 3 : Shape::kTier == 80 ? 2 : 1;
  static constexpr int kThreads = Shape::kTier == 90 ? 2 * kScanThreads : kScanThreads;
  static constexpr int kSharedBytes = kStages * Stage<Shape>::kBytes;
};

// A warp's 16 columns of the state, transposed.
template <typename Shape>
class StateColumns {
  using T = typename Shape::Element;
  using WarpMma = typename Shape::WarpMma;
  using Products = ChunkProducts<Shape>;
  static constexpr int kBlocks = Shape::kTokenBlocks;

 public:
  EX_DEVICE StateColumns(const DeltaRuleParams& p, const ScanWork& work)
      : p_(p), work_(work), own_columns_(warp_index() * 16) {}

  EX_DEVICE void load() {
    for_each_element([](float& own, const float* stored, bool valid) { own = valid ? *stored : 0.0f; });
  }

  EX_DEVICE void store() {
    for_each_element([](float own, float* stored, bool valid) {
      if (valid) *stored = own;
    });
  }

  // Leaves the chunk's outputs in the place of its values. On Hopper most arithmetic runs beside a product.
  EX_DEVICE void advance(const Stage<Shape>& stage) {
    typename Products::Accumulators recalled, deltas, outputs;
    typename Products::Operand errors, narrow_deltas, decayed_deltas;
    uint32_t values[kBlocks][4];
    const auto load_values = [&] {
#pragma unroll
      for (int n = 0; n < kBlocks; ++n) stage.load_values(values[n], 16 * n, own_columns_);
    };

    if constexpr (Shape::kTier == 90) load_values();  // ptxas drains wgmma before an ldmatrix
    Products::read_state(recalled, outputs, state_, stage);
    if constexpr (Shape::kTier != 90) load_values();
    const Factors key_reads(stage, &TokenFactors::key_reads);

    Products::template finish<1>(recalled);
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      const auto value = bit_cast<Vector<T, 8>>(uint4{values[n][0], values[n][1], values[n][2], values[n][3]});
      errors[n] = narrowed([&](int i) { return value[i] - recalled[n][i] * key_reads(n, i); });
    }
    Products::solve(deltas, errors, stage);
    const Factors query_reads(stage, &TokenFactors::query_reads), key_writes(stage, &TokenFactors::key_writes);

    Products::template finish<1>(outputs);
#pragma unroll
    for (int i = 0; i < kBlocks * 8; ++i) outputs[i / 8][i % 8] *= query_reads(i / 8, i % 8);
    const float decay = stage.factors(0).chunk_decay;
#pragma unroll
    for (int i = 0; i < Shape::kKeyBlocks * 8; ++i) state_[i / 8][i % 8] *= decay;

    Products::template finish<0>(deltas);
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) narrow_deltas[n] = WarpMma::accumulators_to_a(deltas[n]);
    Products::add_to_outputs(outputs, narrow_deltas, stage);
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      decayed_deltas[n] = narrowed([&](int i) { return deltas[n][i] * key_writes(n, i); });
    }
    Products::add_to_state(state_, decayed_deltas, stage);

    Products::template finish<1>(outputs);
    __syncwarp();  // other lanes have read the values that these replace
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = pack_pair<T>(outputs[n][2 * i] * p_.scale, outputs[n][2 * i + 1] * p_.scale);
      stage.store_outputs(pairs, 16 * n, own_columns_);
    }
    Products::template finish<0>(state_);
  }

 private:
  // One factor of each token that this lane has accumulators for, loaded ahead of the wait for those.
  struct Factors {
    EX_DEVICE Factors(const Stage<Shape>& stage, float TokenFactors::* which) {
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        own[i] = stage.factors(i / 4 * 16 + WarpMma::column(i / 2 % 2 * 4 + i % 2)).*which;
      }
    }
    EX_DEVICE float operator()(int block, int i) const { return own[4 * block + i / 4 * 2 + i % 2]; }
    float own[4 * kBlocks];
  };

  template <typename Value>
  static EX_DEVICE typename WarpMma::A narrowed(Value&& value) {
    float block[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) block[i] = value(i);
    return WarpMma::accumulators_to_a(block);
  }

  template <typename Visit>
  EX_DEVICE void for_each_element(Visit&& visit) {
    const int first_column = work_.first_column + own_columns_;
    const int rows = first_column < p_.value_size ? p_.key_size : 0;
    // The shuffle keeps the compiler from holding all the addresses in registers between the load and the store.
    const int64_t stride = __shfl_sync(kAllLanes, p_.state.inner_stride, 0);
    float* corner = p_.state.head<float>(work_.span.slot, work_.head, WarpMma::column(0)) + first_column;
#pragma unroll
    for (int k = 0; k < Shape::kKeyBlocks; ++k, corner += 16 * stride) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        visit(state_[k][i], corner + (i / 4 * 8 + i % 2) * stride + WarpMma::row(i / 2 % 2), 16 * k < rows);
      }
    }
  }

  const DeltaRuleParams& p_;
  const ScanWork& work_;
  const int own_columns_;
  typename Products::State state_;
};

// The threads of one role, or of both.
template <typename Shape, bool kMoves, bool kComputes>
class Scanner {
  using Mover = ChunkMover<Shape>;
  static constexpr int kTokens = Shape::kTokens, kStages = ScanShape<Shape>::kStages;

 public:
  EX_DEVICE Scanner(const DeltaRuleParams& p, const ChunkScratch& scratch, char* shared)
      : p_(p), scratch_(scratch), shared_(shared) {}

  EX_DEVICE void run() {
    const int slices = ceil_div(p_.value_size, kScanColumns), per_sequence = p_.value_heads * slices;
    const int works = scratch_.max_sequences * per_sequence;
    for (int number = blockIdx.x; number < works; number = claim()) {
      const int part = number % per_sequence;
      const ScanWork work{scratch_.sequences[number / per_sequence], part / slices, part % slices * kScanColumns};
      const int chunks = __shfl_sync(kAllLanes, ceil_div(work.span.length(), kTokens), 0);
      if (chunks == 0) return;
      const Mover mover(p_, scratch_, work);
      StateColumns<Shape> state(p_, work);
      if constexpr (kComputes) state.load();
      if constexpr (kStages > 1) {
        scan_with_copies(mover, state, work.span.begin, chunks);
      } else {
        scan_through_registers(mover, state, work.span.begin, chunks);
      }
      barrier();
      if constexpr (kMoves) mover.store_outputs(stage(chunks - 1), work.span.begin + (chunks - 1) * kTokens);
      if constexpr (kComputes) state.store();
      if (works <= gridDim.x) return;
    }
  }

 private:
  static EX_DEVICE void barrier() { ptx::barrier_sync(1, ScanShape<Shape>::kThreads); }

  EX_DEVICE Stage<Shape> stage(uint32_t chunk) const {
    return {shared_ + chunk % kStages * Stage<Shape>::kBytes, p_.key_size};
  }

  // The number passes through the first tile of keys, which is idle between works.
  EX_DEVICE int claim() const {
    const uint32_t mailbox = stage(0).keys(0).base;
    if (kMoves && threadIdx.x % kScanThreads == 0) {
      ptx::store_shared(mailbox, gridDim.x + ptx::count_up(scratch_.claimed));
    }
    barrier();
    const int number = __shfl_sync(kAllLanes, ptx::load_shared_word(mailbox), 0);
    barrier();
    return number;
  }

  EX_DEVICE void scan_with_copies(const Mover& mover, StateColumns<Shape>& state, int begin, int chunks) const {
    // The first turns only fill the ring.
#pragma unroll 1
    for (int chunk = kMoves ? 1 - kStages : 0; chunk < chunks; ++chunk) {
      if (chunk >= 0) {
        if constexpr (kMoves) ptx::wait_for_copies<kStages - 2>();
        barrier();
      }
      if constexpr (kMoves) {
        if (chunk > 0) mover.store_outputs(stage(chunk - 1), begin + (chunk - 1) * kTokens);
        if (const int ahead = chunk + kStages - 1; ahead < chunks) {
          mover.for_each_piece(
              stage(ahead), begin + ahead * kTokens,
              [](int, uint32_t address, const void* source, bool valid) { ptx::copy_async(address, source, valid); });
        }
        ptx::commit_copies();
      }
      if constexpr (kComputes) {
        if constexpr (Shape::kTier == 90) ptx::fence_async_proxy();
        if (chunk >= 0) state.advance(stage(chunk));
      }
    }
  }

  EX_DEVICE void scan_through_registers(const Mover& mover, StateColumns<Shape>& state, int begin, int chunks) const {
    constexpr bool kFetchesAhead = Shape::kKeySize <= 128;
    constexpr int kHeld = kFetchesAhead ? Mover::kPieces : 8;
    uint4 held[kHeld] = {};
    const auto fetch = [&](int chunk, int batch) {
      mover.for_each_piece(stage(0), begin + chunk * kTokens, [&](int i, uint32_t, const void* source, bool valid) {
        if (i / kHeld == batch) held[i % kHeld] = ptx::load_streaming(source, valid);
      });
    };
    if constexpr (kFetchesAhead) fetch(0, 0);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if (chunk > 0) {
        barrier();
        mover.store_outputs(stage(0), begin + (chunk - 1) * kTokens);
      }
#pragma unroll
      for (int batch = 0; batch < ceil_div(Mover::kPieces, kHeld); ++batch) {
        if constexpr (!kFetchesAhead) fetch(chunk, batch);
        mover.for_each_piece(stage(0), begin, [&](int i, uint32_t address, const void*, bool) {
          if (i / kHeld == batch) ptx::store_shared(address, held[i % kHeld]);
        });
      }
      barrier();
      if constexpr (kFetchesAhead) fetch(chunk + 1, 0);  // past the end, no piece is valid
      state.advance(stage(0));
    }
  }

  const DeltaRuleParams& p_;
  const ChunkScratch& scratch_;
  char* const shared_;
};

template <typename Shape>
__global__ void __launch_bounds__(ScanShape<Shape>::kThreads, 1)
    delta_rule_scan(const __grid_constant__ DeltaRuleParams p, const __grid_constant__ ChunkScratch scratch) {
  if constexpr (builds_tier(Shape::kTier)) {
    extern __shared__ __align__(1024) char scan_shared[];
    ptx::begin_kernel();
    if constexpr (Shape::kTier != 90) {
      Scanner<Shape, true, true>(p, scratch, scan_shared).run();
    } else if (warp_index() < kScanThreads / kWarpSize) {
      Scanner<Shape, false, true>(p, scratch, scan_shared).run();
    } else {
      Scanner<Shape, true, false>(p, scratch, scan_shared).run();
    }
  } else {
    __trap();
  }
}

}  // namespace ex::linear_attention
