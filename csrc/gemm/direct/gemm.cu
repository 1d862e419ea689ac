// The launches of the GEMM whose weights skip shared memory.
#include "formats/dispatch.cuh"
#include "gemm/direct/kernel.cuh"

namespace ex {

void direct_gemm(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  const LaunchShape shape{dim3(plan.blocks / plan.splits, plan.splits), dim3(kDirectThreads), plan.shared_bytes};
  dispatch_mma(stream.device, p.dtype, [&](auto mma) {
    using Mma = decltype(mma);
    dispatch_packed(p.projection.format, [&](auto format) {
      auto* kernel = direct_gemm_kernel<Mma, decltype(format), direct_short_rows(Mma::kTier)>;
      if constexpr (Mma::kTier > 70) {
        if (plan.tile_rows == kDirectTallRows) kernel = direct_gemm_kernel<Mma, decltype(format), kDirectTallRows>;
      }
      launch(kernel, shape, stream, p, column_tiles(problem_of(p)));
    });
  });
}

}  // namespace ex
