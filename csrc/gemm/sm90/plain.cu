// Hopper's persistent GEMM for 16-bit [N][K] weights.
#include "gemm/sm90/launch.cuh"

namespace ex {

void plain_sm90_gemm(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  launch_sm90<PlainForm>(p, plan, stream);
}

}  // namespace ex
