// The five products of a chunk, for each generation. All are transposed, so their rows are columns of the state: each
// result is the left operand of the next product, and no warp needs anything from another.
#pragma once

#include "linear_attention/chunked/stage.cuh"
#include "ptx/wgmma.cuh"

namespace ex::linear_attention {

// Up to sm80 a product is done when its call returns, and skips the zero blocks of the triangular matrices.
template <typename Shape, bool kWarpgroup = Shape::kTier == 90>
struct ChunkProducts {
  using WarpMma = typename Shape::WarpMma;
  static constexpr int kBlocks = Shape::kTokenBlocks;
  using State = float[Shape::kKeyBlocks][8];
  using Accumulators = float[kBlocks][8];
  using Operand = typename WarpMma::A[kBlocks];

  // Starts two products, K * S and then Q * S.
  static EX_DEVICE void read_state(Accumulators& by_keys, Accumulators& by_queries, const State& state,
                                   const Stage<Shape>& stage) {
    clear(by_keys);
    clear(by_queries);
#pragma unroll
    for (int k = 0; k < Shape::kKeyBlocks; ++k) {
      if (stage.keys_end_before(k)) break;
      const auto narrow = WarpMma::accumulators_to_a(state[k]);
#pragma unroll
      for (int n = 0; n < kBlocks; ++n) {
        WarpMma::step(by_keys[n], narrow, WarpMma::load_b(stage.keys(k / 4), 16 * n, k % 4 * 16));
        WarpMma::step(by_queries[n], narrow, WarpMma::load_b(stage.queries(k / 4), 16 * n, k % 4 * 16));
      }
    }
  }

  static EX_DEVICE void solve(Accumulators& deltas, const Operand& errors, const Stage<Shape>& stage) {
    clear(deltas);
#pragma unroll
    for (int k = 0; k < kBlocks; ++k) {
      WarpMma::step(deltas[k], errors[k], WarpMma::load_b_n_major(stage.solver_remainder(), 16 * k, 16 * k));
#pragma unroll
      for (int n = k; n < kBlocks; ++n) {
        WarpMma::step(deltas[n], errors[k], WarpMma::load_b_n_major(stage.solver(), 16 * k, 16 * n));
      }
    }
  }

  static EX_DEVICE void add_to_outputs(Accumulators& outputs, const Operand& deltas, const Stage<Shape>& stage) {
#pragma unroll
    for (int k = 0; k < kBlocks; ++k) {
#pragma unroll
      for (int n = k; n < kBlocks; ++n) {
        WarpMma::step(outputs[n], deltas[k], WarpMma::load_b(stage.scores(), 16 * n, 16 * k));
      }
    }
  }

  static EX_DEVICE void add_to_state(State& state, const Operand& deltas, const Stage<Shape>& stage) {
#pragma unroll
    for (int n = 0; n < Shape::kKeyBlocks; ++n) {
      if (stage.keys_end_before(n)) break;
#pragma unroll
      for (int k = 0; k < kBlocks; ++k) {
        WarpMma::step(state[n], deltas[k], WarpMma::load_b_n_major(stage.keys(n / 4), 16 * k, n % 4 * 16));
      }
    }
  }

  // Waits for a product, though not for the kLater ones that were started after it.
  template <int kLater, int kCount>
  static EX_DEVICE void finish(float (&)[kCount][8]) {}

 private:
  static EX_DEVICE void clear(Accumulators& accumulators) {
#pragma unroll
    for (int i = 0; i < kBlocks * 8; ++i) accumulators[i / 8][i % 8] = 0;
  }
};

template <typename Shape>
struct ChunkProducts<Shape, true> {
  using T = typename Shape::Element;
  using WarpMma = typename Shape::WarpMma;
  static constexpr int kBlocks = Shape::kTokenBlocks;
  using State = float[Shape::kKeyBlocks][8];
  using Accumulators = float[kBlocks][8];
  using Operand = typename WarpMma::A[kBlocks];

  static EX_DEVICE void read_state(Accumulators& by_keys, Accumulators& by_queries, const State& state,
                                   const Stage<Shape>& stage) {
    typename WarpMma::A narrow[Shape::kKeyBlocks];
#pragma unroll
    for (int k = 0; k < Shape::kKeyBlocks; ++k) narrow[k] = WarpMma::accumulators_to_a(state[k]);
    start<false>(by_keys, narrow, stage.keys(0).base, false);
    start<false>(by_queries, narrow, stage.queries(0).base, false);
  }

  static EX_DEVICE void solve(Accumulators& deltas, const Operand& errors, const Stage<Shape>& stage) {
    ptx::wgmma_fence();
    issue<true>(deltas, errors, stage.solver_remainder().base, false);
    issue<true>(deltas, errors, stage.solver().base, true);
    ptx::wgmma_commit();
  }

  static EX_DEVICE void add_to_outputs(Accumulators& outputs, const Operand& deltas, const Stage<Shape>& stage) {
    start<false>(outputs, deltas, stage.scores().base, true);
  }

  static EX_DEVICE void add_to_state(State& state, const Operand& deltas, const Stage<Shape>& stage) {
    start<true>(state, deltas, stage.keys(0).base, true);
  }

  template <int kLater, int kCount>
  static EX_DEVICE void finish(float (&accumulators)[kCount][8]) {
    ptx::wgmma_wait<kLater>();
    ptx::pin_accumulators<kCount * 8>(accumulators[0]);
  }

 private:
  template <bool kNMajor, int kCount, int kSteps>
  static EX_DEVICE void start(float (&accumulators)[kCount][8], const typename WarpMma::A (&left)[kSteps],
                              uint32_t address, bool accumulate) {
    if (accumulate) ptx::pin_accumulators<kCount * 8>(accumulators[0]);
    ptx::wgmma_fence();
    issue<kNMajor>(accumulators, left, address, accumulate);
    ptx::wgmma_commit();
  }

  // With kNMajor the tile at `address` is stored [k][n], and else [n][k].
  template <bool kNMajor, int kCount, int kSteps>
  static EX_DEVICE void issue(float (&accumulators)[kCount][8], const typename WarpMma::A (&left)[kSteps],
                              uint32_t address, bool accumulate) {
    constexpr int kPanelBytes = Stage<Shape>::kPanelBytes;
    const uint64_t tile = ptx::wgmma_descriptor(address, kNMajor ? kPanelBytes : 16);
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      const uint32_t bytes = kNMajor ? k * 16 * 128 : k / 4 * kPanelBytes + k % 4 * 32;
      const uint64_t right = (tile >> 32 << 32) | (static_cast<uint32_t>(tile) + bytes / 16);
      ptx::Wgmma<kCount * 16>::template from_registers<T, kNMajor>(accumulators[0], left[k].r, right,
                                                                   accumulate || k > 0);
    }
  }
};

}  // namespace ex::linear_attention
