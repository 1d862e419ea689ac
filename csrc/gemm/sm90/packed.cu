// Hopper's persistent GEMM for packed weights.
#include "formats/dispatch.cuh"
#include "gemm/sm90/launch.cuh"

namespace ex {

void packed_sm90_gemm(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  dispatch_packed(p.projection.format,
                  [&](auto format) { launch_sm90<PackedForm<decltype(format)>>(p, plan, stream); });
}

}  // namespace ex
