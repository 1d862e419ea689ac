#include "bindings/ops/moe_layer.h"
#include "bindings/torch/register.h"

namespace ex {
namespace {

void check_experts(const Call& call, const Tensor& hidden, const Tensor& w13, const Tensor& w2,
                   const ExpertOptions& options = {}) {
  call.check_matrix_dtype("hidden", hidden);
  call.check_dtype("w13", w13, {hidden.dtype()});
  check_matrix(call, "w13", w13, {"E", options.w13_rows(), hidden.size(-1)});
  check_expert_count(call, "w13", w13.size(0));
  if (w13.size(1) % options.rows_per_inner() != 0)
    call.refuse("w13", "shape " + to_text(w13.shape()), "as many up rows as gate rows");
  call.check_dtype("w2", w2, {hidden.dtype()});
  call.check_shape("w2", w2, {w13.size(0), hidden.size(-1), w13.size(1) / options.rows_per_inner()});
}

Tensor run(const Call& call, LayerCall layer, const Tensor& hidden, const Tensor& w13, const Tensor& w2,
           const ExpertOptions& options = {}) {
  const Tensor gate_up = weights_with_matrix_rows(call, "w13", w13), down = weights_with_matrix_rows(call, "w2", w2);
  return layer.run(hidden, w13.size(0), projection_of(gate_up), projection_of(down), options);
}

Tensor fused_experts(const Call& call, const Tensor& hidden, const Tensor& topk_weights, const Tensor& topk_ids,
                     const Tensor& w13, const Tensor& w2, const std::string& activation,
                     const std::optional<Tensor>& w13_bias, const std::optional<Tensor>& w2_bias, bool interleaved,
                     double alpha, double limit, double up_offset) {
  const ExpertOptions options{activation, w13_bias, w2_bias, interleaved, alpha, limit, up_offset};
  check_matrix(call, "hidden", hidden, {"T", "H"});
  check_experts(call, hidden, w13, w2, options);
  check_choices(call, hidden, topk_weights, topk_ids);
  check_options(call, options, hidden, w13.size(0), w13.size(1));
  return run(call, {call, topk_weights, topk_ids}, hidden, w13, w2, options);
}

Tensor fused_moe_forward(const Call& call, const Tensor& hidden, const Tensor& router_logits, const Tensor& w13,
                         const Tensor& w2, int64_t topk, int64_t num_experts, bool renormalize,
                         const std::string& activation, const std::optional<Tensor>& w13_bias,
                         const std::optional<Tensor>& w2_bias, bool interleaved, double alpha, double limit,
                         double up_offset) {
  const ExpertOptions options{activation, w13_bias, w2_bias, interleaved, alpha, limit, up_offset};
  check_matrix(call, "hidden", hidden, {"T", "H"});
  check_experts(call, hidden, w13, w2, options);
  if (num_experts != w13.size(0)) {
    call.refuse("num_experts", "value " + std::to_string(num_experts), std::to_string(w13.size(0)) + ", the E of w13");
  }
  check_router(call, hidden, router_logits, topk, num_experts);
  check_options(call, options, hidden, num_experts, w13.size(1));
  return run(call, {call, router_logits, topk, renormalize}, hidden, w13, w2, options);
}

Tensor moe_decode(const Call& call, const Tensor& hidden, const Tensor& w13, const Tensor& w2, const Tensor& expert_ids,
                  const Tensor& expert_weights) {
  if (hidden.dim() != 1 && (hidden.dim() != 2 || hidden.size(0) != 1)) {
    call.refuse("hidden", "shape " + to_text(hidden.shape()), "shape [H] or [1, H]");
  }
  check_experts(call, hidden, w13, w2);
  call.check_index("expert_ids", expert_ids);
  call.check_shape("expert_ids", expert_ids, {"k"});
  check_topk(call, "expert_ids", "top-k", expert_ids.size(0));
  call.check_any_float("expert_weights", expert_weights);
  call.check_shape("expert_weights", expert_weights, {expert_ids.size(0)});
  if (hidden.dim() == 2) return run(call, {call, expert_weights, expert_ids}, hidden, w13, w2);
  const Tensor token = hidden.view({1, hidden.size(0)}, {0, hidden.stride(0)});
  return run(call, {call, expert_weights, expert_ids}, token, w13, w2).view({hidden.size(0)}, {1});
}

const CudaOp<fused_experts> fused_experts_op("fused_experts");
const CudaOp<fused_moe_forward> fused_moe_forward_op("fused_moe_forward");
const CudaOp<moe_decode> moe_decode_op("moe_decode");

}  // namespace
}  // namespace ex
