// Hopper's persistent GEMM for 16-bit weights.
#include "gemm/sm90/launch.cuh"

namespace ex {

void plain_sm90_gemm(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  p.projection.k_stride == 1 ? launch_sm90<PlainForm>(p, plan, stream) : launch_sm90<NMajorForm>(p, plan, stream);
}

}  // namespace ex
