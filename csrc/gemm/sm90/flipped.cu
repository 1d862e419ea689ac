// Hopper's persistent GEMM for a dense product with the roles flipped: x plays the weights, and the columns the rows.
#include "gemm/sm90/launch.cuh"

namespace ex {
namespace {

// The bias stays with what were the columns.
GemmParams with_roles_flipped(const GemmParams& given) {
  const Projection& b = given.projection;
  GemmParams p = given;
  p.projection = {given.rows, b.size_k, {given.x, 0, given.x_stride}, 1, b.bias};
  p.rows = b.columns;
  p.x = b.weights.data;
  p.x_stride = b.k_stride == 1 ? b.weights.column_stride : b.k_stride;
  return p;
}

template <bool kNMajor>
void launch_form(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  plan.kernel == GemmKernel::kSm90Wide ? launch_sm90<WideForm<kNMajor>>(p, plan, stream)
                                       : launch_sm90<FlippedForm<kNMajor>>(p, plan, stream);
}

}  // namespace

void flipped_sm90_gemm(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  (p.projection.k_stride == 1 ? launch_form<false> : launch_form<true>)(with_roles_flipped(p), plan, stream);
}

}  // namespace ex
