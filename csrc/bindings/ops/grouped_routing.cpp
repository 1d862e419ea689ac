// grouped_topk. The checks follow those of ex_kernels/grouped_routing.py.

#include "bindings/ops/operands.h"
#include "bindings/torch/register.h"
#include "moe/routing/grouped_topk.h"

namespace ex {
namespace {

std::tuple<Tensor, Tensor> route_in_groups(const Call& call, const Tensor& gating, int64_t topk, int64_t num_groups,
                                           int64_t topk_groups, bool renormalize, const std::optional<Tensor>& bias,
                                           double scale) {
  call.check_float("gating", gating);
  call.check_shape("gating", gating, {"T", "E"});
  const int64_t tokens = gating.size(0), experts = gating.size(1);
  check_expert_count(call, "gating", experts);
  if (num_groups < 1 || experts % num_groups != 0) {
    call.refuse("num_groups", "value " + std::to_string(num_groups),
                "a divisor of the " + std::to_string(experts) + " experts");
  }
  check_topk(call, "topk_groups", "value", topk_groups, num_groups);
  check_topk(call, "topk", "value", topk, experts / num_groups * topk_groups);
  check_slots(call, "gating", tokens * topk);
  if (bias) {
    call.check_float("bias", *bias);
    call.check_shape("bias", *bias, {experts});
  }
  call.check_float32("scale", scale);
  Tensor weights = call.empty({tokens, topk}, DType::kFloat32), ids = call.empty({tokens, topk}, DType::kInt32);
  GroupedTopkParams params{router_of(gating, renormalize), bias ? bias->floats() : FloatView{}};
  params.scale = static_cast<float>(scale);
  params.tokens = static_cast<int>(tokens);
  params.experts = static_cast<int>(experts);
  params.topk = static_cast<int>(topk);
  params.groups = static_cast<int>(num_groups);
  params.kept_groups = static_cast<int>(topk_groups);
  params.weights = weights.data<float>();
  params.ids = ids.data<int>();
  grouped_topk(params, call.stream);
  return {std::move(weights), std::move(ids)};
}

const CudaOp<route_in_groups> grouped_topk_op("grouped_topk");

}  // namespace
}  // namespace ex
