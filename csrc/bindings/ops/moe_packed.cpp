// The fused expert layer on packed weights.
#include "bindings/ops/moe_layer.h"
#include "bindings/ops/packed_weight.h"
#include "bindings/torch/register.h"

namespace ex {
namespace {

void check_experts(const Call& call, const Tensor& hidden, PackedWeight& w13, PackedWeight& w2,
                   const ExpertOptions& options) {
  check_matrix(call, "hidden", hidden, {"T", "H"});
  call.check_matrix_dtype("hidden", hidden);
  check_whole_runs(call, "hidden", hidden, "H");
  w13.check_codes(call, "E", options.w13_rows(), hidden.size(1));
  if (w13.codes.size(1) % (32 * options.rows_per_inner()) != 0) {
    call.refuse("w13_codes", "shape " + to_text(w13.codes.shape()), "I to be a multiple of 32");
  }
  w13.check_scales(call, hidden.dtype());
  w2.check_codes(call, w13.codes.size(0), hidden.size(1), w13.codes.size(1) / options.rows_per_inner());
  w2.check_scales(call, hidden.dtype());
}

Tensor run(const Call& call, LayerCall layer, const Tensor& hidden, PackedWeight& w13, PackedWeight& w2,
           const ExpertOptions& options) {
  return layer.run(hidden, w13.codes.size(0), w13.projection(call), w2.projection(call), options);
}

Tensor fused_experts(const Call& call, const Tensor& hidden, const Tensor& topk_weights, const Tensor& topk_ids,
                     const std::string& w13_format, const Tensor& w13_codes, const Tensor& w13_scales,
                     const OptionalTensor& w13_zeros, const OptionalTensor& w13_global_scales,
                     const std::string& w2_format, const Tensor& w2_codes, const Tensor& w2_scales,
                     const OptionalTensor& w2_zeros, const OptionalTensor& w2_global_scales,
                     const std::string& activation, const OptionalTensor& w13_bias, const OptionalTensor& w2_bias,
                     double alpha, double limit, double up_offset) {
  PackedWeight w13{"w13_", w13_format, w13_codes, w13_scales, w13_zeros, w13_global_scales};
  PackedWeight w2{"w2_", w2_format, w2_codes, w2_scales, w2_zeros, w2_global_scales};
  const ExpertOptions options{activation, w13_bias, w2_bias, false, alpha, limit, up_offset};
  check_experts(call, hidden, w13, w2, options);
  check_choices(call, hidden, topk_weights, topk_ids);
  check_options(call, options, hidden, w13_codes.size(0), w13_codes.size(1));
  return run(call, {call, topk_weights, topk_ids}, hidden, w13, w2, options);
}

Tensor fused_moe_forward(const Call& call, const Tensor& hidden, const Tensor& router_logits,
                         const std::string& w13_format, const Tensor& w13_codes, const Tensor& w13_scales,
                         const OptionalTensor& w13_zeros, const OptionalTensor& w13_global_scales,
                         const std::string& w2_format, const Tensor& w2_codes, const Tensor& w2_scales,
                         const OptionalTensor& w2_zeros, const OptionalTensor& w2_global_scales, int64_t topk,
                         bool renormalize, const std::string& activation, const OptionalTensor& w13_bias,
                         const OptionalTensor& w2_bias, double alpha, double limit, double up_offset) {
  PackedWeight w13{"w13_", w13_format, w13_codes, w13_scales, w13_zeros, w13_global_scales};
  PackedWeight w2{"w2_", w2_format, w2_codes, w2_scales, w2_zeros, w2_global_scales};
  const ExpertOptions options{activation, w13_bias, w2_bias, false, alpha, limit, up_offset};
  check_experts(call, hidden, w13, w2, options);
  check_router(call, hidden, router_logits, topk, w13_codes.size(0));
  check_options(call, options, hidden, w13_codes.size(0), w13_codes.size(1));
  return run(call, {call, router_logits, topk, renormalize}, hidden, w13, w2, options);
}

Tensor fused_experts_int4(const Call& call, const Tensor& hidden, const Tensor& topk_weights, const Tensor& topk_ids,
                          const Tensor& w13_codes, const Tensor& w13_scales, const OptionalTensor& w13_zeros,
                          const Tensor& w2_codes, const Tensor& w2_scales, const OptionalTensor& w2_zeros,
                          const std::string& activation, const OptionalTensor& w13_bias, const OptionalTensor& w2_bias,
                          double alpha, double limit, double up_offset) {
  return fused_experts(call, hidden, topk_weights, topk_ids, "int4", w13_codes, w13_scales, w13_zeros, {}, "int4",
                       w2_codes, w2_scales, w2_zeros, {}, activation, w13_bias, w2_bias, alpha, limit, up_offset);
}

Tensor fused_moe_forward_int4(const Call& call, const Tensor& hidden, const Tensor& router_logits,
                              const Tensor& w13_codes, const Tensor& w13_scales, const OptionalTensor& w13_zeros,
                              const Tensor& w2_codes, const Tensor& w2_scales, const OptionalTensor& w2_zeros,
                              int64_t topk, bool renormalize) {
  return fused_moe_forward(call, hidden, router_logits, "int4", w13_codes, w13_scales, w13_zeros, {}, "int4", w2_codes,
                           w2_scales, w2_zeros, {}, topk, renormalize, "silu", {}, {}, 1.0, 0.0, 0.0);
}

const CudaOp<fused_experts> fused_experts_op("fused_experts_quantized");
const CudaOp<fused_moe_forward> fused_moe_forward_op("fused_moe_forward_quantized");
const CudaOp<fused_experts_int4> fused_experts_int4_op("fused_experts_int4");
const CudaOp<fused_moe_forward_int4> fused_moe_forward_int4_op("fused_moe_forward_int4");

}  // namespace
}  // namespace ex
