// The expert layer for a few tokens: the GEMV twice, without a sort. The second also sums over a token's experts.
#include "formats/dispatch.cuh"
#include "gemm/gemv/kernel.cuh"
#include "moe/decode/routing.cuh"

namespace ex {
namespace {

// The gated product reads rows by token and writes them by slot, and the other one the other way round.
struct RoutedEntries {
  static constexpr bool kRouted = true;
  const DecodeRouting& routing;
  int tokens;
  bool gated;

  EX_DEVICE int count() const { return routing.entries; }
  EX_DEVICE int expert(int entry) const { return routing.expert[entry]; }
  EX_DEVICE float weight(int entry, int token) const { return gated ? 1.0f : routing.weight[entry][token]; }

  EX_DEVICE int x_row(int entry, int token) const {
    const int slot = routing.slot[entry][token];
    return gated && slot >= 0 ? token : slot;
  }

  EX_DEVICE int out_row(int entry, int token) const {
    return gated ? routing.slot[entry][token] : token < tokens ? token : -1;
  }
};

template <typename Mma, typename F>
__global__ void __launch_bounds__(32 * EX_WARPS, 1)
    decode_experts_kernel(const __grid_constant__ GemvParams p, const __grid_constant__ LayerRouting layer) {
  if constexpr (builds_tier(Mma::kTier)) {
    extern __shared__ __align__(16) uint8_t gemv_shared[];
    __shared__ DecodeRouting routing;
    const bool gated = static_cast<bool>(p.projection.gating);
    trace(p, 0);
#pragma unroll 1
    for (int pass = gated && p.dry ? 0 : 1; pass < 2; ++pass) {
      __syncthreads();
      routing.clear();
      // Behind the gated product only x is not ready yet: that kernel waited before it let this one start.
      if (gated && pass) ptx::begin_kernel();
      trace(p, 1);
      routing.build(layer);
    }
    trace(p, 2);
    const RoutedEntries entries{routing, layer.tokens, gated};
    Gemv<Mma, F, RoutedEntries>(p, entries, gemv_shared).run();
  } else {
    __trap();
  }
}

void launch_product(const LayerParams& p, const GemvParams& params, const GemmPlan& plan, const Stream& stream) {
  dispatch_mma(stream.device, p.dtype, [&](auto mma) {
    dispatch_format(params.projection.format, [&](auto format) {
      launch(decode_experts_kernel<decltype(mma), decltype(format)>, gemv_shape(plan), stream, params,
             static_cast<const LayerRouting&>(p));
    });
  });
}

}  // namespace

void decode_expert_layer(const LayerParams& p, void* inner, const Stream& stream) {
  const int entries = std::min(p.slots(), p.experts);
  const GemmPlan first = plan_gemv(problem_of(p.gate_up, p.tokens, entries), stream.device);
  launch_product(p, {p.gate_up, first, p.hidden, p.hidden_stride, inner, p.down.size_k}, first, stream);
  const GemmPlan second = plan_gemv(problem_of(p.down, p.tokens, entries), stream.device);
  GemvParams down(p.down, second, inner, p.down.size_k, p.out, p.out_stride);
  down.x_has_escapes = may_overflow(p);
  launch_product(p, down, second, stream);
}

}  // namespace ex
