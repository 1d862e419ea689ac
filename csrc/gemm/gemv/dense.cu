// The GEMV of a dense product.
#include "formats/dispatch.cuh"
#include "gemm/gemv/kernel.cuh"
#include "ptx/sm90.cuh"

namespace ex {
namespace {

struct DenseEntry {
  static constexpr GemvRole kRole = GemvRole::kDense;
  int tokens;

  static EX_DEVICE int count() { return 1; }
  static EX_DEVICE int expert(int) { return 0; }
  EX_DEVICE int x_row(int, int token) const { return token < tokens ? token : -1; }
  EX_DEVICE int out_row(int, int token) const { return x_row(0, token); }
};

// The kernel ahead may be writing the weights, so until it ends they can only be brought into L2. A thread takes one
// row of its block's first items.
template <typename F>
EX_DEVICE void prefetch_first_items(const GemvParams& p) {
#if EX_TIER == 90
  const Projection& w = p.projection;
  const int team = threadIdx.x / kGemvWeightRows, in_tile = threadIdx.x % kGemvWeightRows;
  const int64_t column = int64_t{team * gridDim.x + blockIdx.x} * p.tile_columns + in_tile;
  if (team >= p.teams || in_tile >= p.tile_columns || column >= w.columns || p.prefetch_k == 0) return;
  ptx::prefetch_bytes(static_cast<const uint16_t*>(w.weights.data) + w.weights.offset(0, column, false),
                      p.prefetch_k / 8 * F::kBits);
  if constexpr (F::kPacked) {
    const auto* scales = static_cast<const typename F::ScaleBits*>(w.scaling.scales) + (column - in_tile);
    const int groups = ceil_div(p.prefetch_k, 1 << w.scaling.shift);
    for (int group = in_tile; group < groups; group += kGemvWeightRows) {
      ptx::prefetch_l2(scales + int64_t{group} * w.scaling.pitch);
    }
  }
#endif
}

template <typename Mma, typename F>
__global__ void __launch_bounds__(32 * gemv_max_warps(Mma::kTier), 1)
    gemv_kernel(const __grid_constant__ GemvParams p, const DenseEntry entry) {
  if constexpr (builds_tier(Mma::kTier)) {
    prefetch_first_items<F>(p);
    __syncwarp();
    Gemv<Mma, F, DenseEntry> gemv(p, entry);
    ptx::begin_kernel();
    gemv.run();
  } else {
    __trap();
  }
}

}  // namespace

void dense_gemv(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  const GemvParams params(p.projection, plan, p.x, p.x_stride, p.out, p.out_stride);
  dispatch_mma(stream.device, p.dtype, [&](auto mma) {
    dispatch_format(p.projection.format, [&](auto format) {
      launch(gemv_kernel<decltype(mma), decltype(format)>, gemv_shape(plan), stream, params, DenseEntry{p.rows});
    });
  });
}

}  // namespace ex
