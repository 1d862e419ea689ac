// The GEMV of a dense product.
#include "formats/dispatch.cuh"
#include "gemm/gemv/dense.cuh"

namespace ex {
namespace {

template <typename Mma, typename F>
__global__ void __launch_bounds__(32 * gemv_max_warps(Mma::kTier), 1)
    gemv_kernel(const __grid_constant__ GemvParams p, const DenseEntry entry, const bool weights_ready) {
  if constexpr (builds_tier(Mma::kTier)) {
    prefetch_first_items<F>(p, entry);
    __syncwarp();
    Gemv<Mma, F, DenseEntry> gemv(p, entry);
    if (!weights_ready) ptx::wait_for_inputs();
    gemv.request_weights();
    ptx::begin_kernel();
    gemv.finish();
  } else {
    __trap();
  }
}

}  // namespace

void dense_gemv(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  const GemvParams params(p.projection, plan, p.x, p.x_stride, p.out, p.out_stride);
  dispatch_mma(stream.device, p.dtype, [&](auto mma) {
    dispatch_format(p.projection.format, [&](auto format) {
      launch(gemv_kernel<decltype(mma), decltype(format)>, gemv_shape(plan), stream, params, DenseEntry{{}, p.rows},
             p.weights_ready);
    });
  });
}

}  // namespace ex
