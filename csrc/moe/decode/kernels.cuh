// The expert layer for a few tokens, in two launches. The time is that of reading each used expert once, so the
// kernels only have to keep enough loads in flight on every SM.
#pragma once

#include <algorithm>

#include "gemm/epilogue.cuh"
#include "gemm/gemv/runs.cuh"
#include "moe/decode/routing.cuh"

namespace ex {

// Warp 0 gets the total of all warps' values, added in a fixed order.
template <int kWarps>
EX_DEVICE float4 sum_over_warps(float4 own, float4 (&partials)[kWarps][32]) {
  partials[threadIdx.x / 32][lane_index()] = own;
  __syncthreads();
  if (threadIdx.x >= 32) return own;
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) {
    const float4 other = partials[warp][lane_index()];
    own = {own.x + other.x, own.y + other.y, own.z + other.z, own.w + other.w};
  }
  return own;
}

// A block takes 8 gate and 8 up rows of one expert at a time, and its warps split K.
template <typename Mma, typename Run, int kWarps, int kBlocksPerSm>
__global__ void __launch_bounds__(32 * kWarps, kBlocksPerSm)
    decode_gate_up_kernel(const __grid_constant__ LayerParams p, void* inner) {
  if constexpr (builds_tier(Mma::kTier)) {
    using T = typename Mma::Element;
    using Gemv = GemvMma<Mma>;
    __shared__ DecodeRouting routing;
    __shared__ float4 partials[2][kWarps][32];
    ptx::begin_kernel();
    routing.build(p);
    const Projection& projection = p.gate_up;
    const unsigned entry_items = p.down.size_k / 8;
    for (unsigned item = blockIdx.x, turn = 0; item < routing.entries * entry_items; item += gridDim.x, turn ^= 1) {
      const int entry = item / entry_items, first_column = item % entry_items * 8, expert = routing.expert[entry];
      const typename Run::Row rows[2] = {{projection, expert, first_column + Gemv::line(), false},
                                         {projection, expert, first_column + Gemv::line(), true}};
      const uint16_t* token = routing.slot[entry][Gemv::line()] < 0
                                  ? nullptr
                                  : static_cast<const uint16_t*>(p.hidden) + Gemv::line() * p.hidden_stride;
      Gemv acc;
#pragma unroll 1
      for (int k = warp_index() * Run::kTileK; k < projection.size_k; k += kWarps * Run::kTileK) {
        Run(projection, rows, k).multiply(projection, token, acc);
      }
      const float4 total = sum_over_warps(acc.finish(), partials[turn]);
      if (threadIdx.x >= 32) continue;
      const int column = first_column + Gemv::row();
      const float gate_bias = load_bias<T>(projection, expert, column, false);
      const float up_bias = load_bias<T>(projection, expert, column, true);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int64_t slot = routing.slot[entry][Gemv::token() + i];
        if (slot < 0) continue;
        static_cast<T*>(inner)[slot * p.down.size_k + column] = from_float<T>(
            apply_gating(projection.gating, (i ? total.y : total.x) + gate_bias, (i ? total.w : total.z) + up_bias));
      }
    }
  } else {
    __trap();
  }
}

// A block owns up to 16 output columns through all experts, so the sum over a token's slots needs no third launch.
template <typename Mma, typename Run, int kWarps, int kBlocksPerSm>
__global__ void __launch_bounds__(32 * kWarps, kBlocksPerSm)
    decode_down_kernel(const __grid_constant__ LayerParams p, const void* inner, const int64_t inner_stride,
                       const int block_columns) {
  if constexpr (builds_tier(Mma::kTier)) {
    using T = typename Mma::Element;
    using Gemv = GemvMma<Mma>;
    __shared__ DecodeRouting routing;
    __shared__ float4 partials[kWarps][32];
    // Behind decode_gate_up_kernel only `inner` is not ready yet: that kernel waited before it let this one start.
    if (p.ids || p.router.logits) {
      routing.build(p);
    } else {
      routing.build_dense(p.tokens);
      ptx::wait_for_inputs();
    }
    const Projection& projection = p.down;
    const auto column = [&](int row) -> int {
      return row < block_columns ? blockIdx.x * block_columns + row : projection.columns;
    };
    const unsigned entry_runs = ceil_div(projection.size_k, Run::kTileK);
    float4 total{};
#pragma unroll 1
    for (unsigned index = warp_index(); index < routing.entries * entry_runs; index += kWarps) {
      const int entry = index / entry_runs, k = index % entry_runs * Run::kTileK, expert = routing.expert[entry];
      const typename Run::Row rows[2] = {{projection, expert, column(Gemv::line()), false},
                                         {projection, expert, column(Gemv::line() + 8), false}};
      const Run run(projection, rows, k);
      const int slot = routing.slot[entry][Gemv::line()];
      if (index < kWarps) ptx::begin_kernel();
      Gemv acc;
      run.multiply(projection, slot < 0 ? nullptr : static_cast<const uint16_t*>(inner) + slot * inner_stride, acc);
      float4 part = acc.finish();
      if (projection.bias.data && k == 0) {
        const float low = load_bias<T>(projection, expert, column(Gemv::row()), false);
        const float high = load_bias<T>(projection, expert, column(Gemv::row() + 8), false);
        part = {part.x + low, part.y + low, part.z + high, part.w + high};
      }
      // Skipped, not scaled by zero: an expert's NaN must not reach a token that does not use it.
      const auto add = [&](int token, float low, float high, float& low_total, float& high_total) {
        if (routing.slot[entry][token] < 0) return;
        low_total += routing.weight[entry][token] * low;
        high_total += routing.weight[entry][token] * high;
      };
      add(Gemv::token(), part.x, part.z, total.x, total.z);
      add(Gemv::token() + 1, part.y, part.w, total.y, total.w);
    }
    ptx::begin_kernel();
    total = sum_over_warps(total, partials);
    if (threadIdx.x >= 32) return;
    const float values[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = Gemv::token() + i % 2, own_column = column(Gemv::row() + i / 2 * 8);
      if (token < p.tokens && own_column < projection.columns) {
        static_cast<T*>(p.out)[token * p.out_stride + own_column] = from_float<T>(values[i]);
      }
    }
  } else {
    __trap();
  }
}

template <typename Mma, typename Run, int kWarps, int kBlocksPerSm>
void launch_decode_gate_up(const LayerParams& p, void* inner, const Stream& stream) {
  const int64_t max_items = int64_t{std::min(p.slots(), p.experts)} * (p.down.size_k / 8);
  const dim3 grid(std::min<int64_t>(max_items, kBlocksPerSm * stream.device.sm_count));
  launch(decode_gate_up_kernel<Mma, Run, kWarps, kBlocksPerSm>, {grid, dim3(32 * kWarps)}, stream, p, inner);
}

// One SM alone cannot take up another's share of the bandwidth, so the columns are dealt out to all of them.
template <typename Mma, typename Run, int kWarps, int kBlocksPerSm>
void launch_decode_down(const LayerParams& p, const void* inner, int64_t inner_stride, const Stream& stream) {
  const int columns = p.down.columns, sm_count = stream.device.sm_count;
  const int block_columns = ceil_div(int64_t{columns}, round_up(ceil_div(columns, 16), sm_count));
  launch(decode_down_kernel<Mma, Run, kWarps, kBlocksPerSm>,
         {dim3(ceil_div(columns, block_columns)), dim3(32 * kWarps)}, stream, p, inner, inner_stride, block_columns);
}

}  // namespace ex
