#include "bindings/ops/moe_layer.h"
#include "bindings/torch/register.h"

namespace ex {
namespace {

using OptionalTensor = std::optional<Tensor>;

struct Int4Weight {
  std::string prefix;
  Tensor codes, scales;
  OptionalTensor zeros;

  int64_t size_k() const { return 8 * codes.size(2); }
};

void check_groups(const Call& call, const Int4Weight& w, DType dtype) {
  const std::string scales = w.prefix + "scales", zeros = w.prefix + "zeros";
  call.check_dtype(scales.c_str(), w.scales, {dtype});
  call.check_shape(scales.c_str(), w.scales, {w.codes.size(0), "K/g", w.codes.size(1)});
  const int64_t groups = w.scales.size(1);
  if (w.size_k() != 32 * groups && w.size_k() != 64 * groups && w.size_k() != 128 * groups) {
    call.refuse(scales, std::to_string(groups) + " groups for K = " + std::to_string(w.size_k()),
                "groups of 32, 64 or 128");
  }
  if (!w.zeros) return;
  call.check_dtype(zeros.c_str(), *w.zeros, {DType::kUInt8});
  call.check_shape(zeros.c_str(), *w.zeros, {w.codes.size(0), groups, w.codes.size(1)});
}

void check_experts(const Call& call, const Tensor& hidden, const Int4Weight& w13, const Int4Weight& w2) {
  check_matrix(call, "hidden", hidden, {"T", "H"});
  call.check_matrix_dtype("hidden", hidden);
  const int64_t width = hidden.size(1);
  if (width % 32 != 0) call.refuse("hidden", "shape " + to_text(hidden.shape()), "H to be a multiple of 32");
  call.check_dtype("w13_codes", w13.codes, {DType::kInt32});
  check_matrix(call, "w13_codes", w13.codes, {"E", "2I", width / 8});
  check_expert_count(call, "w13_codes", w13.codes.size(0));
  if (w13.codes.size(1) % 64 != 0) {
    call.refuse("w13_codes", "shape " + to_text(w13.codes.shape()), "I to be a multiple of 32");
  }
  check_groups(call, w13, hidden.dtype());
  call.check_dtype("w2_codes", w2.codes, {DType::kInt32});
  call.check_shape("w2_codes", w2.codes, {w13.codes.size(0), width, w13.codes.size(1) / 16});
  check_groups(call, w2, hidden.dtype());
}

void make_dense(const Call& call, const std::string& name, Tensor& tensor) {
  if (tensor.is_contiguous() && tensor.has_aligned_rows()) return;
  call.warn_of_copy(name.c_str(), tensor);
  tensor = call.contiguous_copy(tensor);
}

Projection projection_of(const Call& call, Int4Weight& w) {
  make_dense(call, w.prefix + "codes", w.codes);
  make_dense(call, w.prefix + "scales", w.scales);
  if (w.zeros) make_dense(call, w.prefix + "zeros", *w.zeros);
  const int rows = static_cast<int>(w.codes.size(1)), size_k = static_cast<int>(w.size_k());
  const int64_t groups = w.scales.size(1), row_elements = size_k / 4;
  Projection projection{rows, size_k, {w.codes.data(), rows * row_elements, row_elements}};
  projection.int4 = {w.scales.data(), w.zeros ? w.zeros->data<uint8_t>() : nullptr,
                     size_k == 32 * groups   ? 5
                     : size_k == 64 * groups ? 6
                                             : 7,
                     rows};
  return projection;
}

Tensor run(const Call& call, LayerCall layer, const Tensor& hidden, Int4Weight& w13, Int4Weight& w2,
           const ExpertOptions& options) {
  return layer.run(hidden, w13.codes.size(0), projection_of(call, w13), projection_of(call, w2), options);
}

Tensor fused_experts_int4(const Call& call, const Tensor& hidden, const Tensor& topk_weights, const Tensor& topk_ids,
                          const Tensor& w13_codes, const Tensor& w13_scales, const OptionalTensor& w13_zeros,
                          const Tensor& w2_codes, const Tensor& w2_scales, const OptionalTensor& w2_zeros,
                          const std::string& activation, const OptionalTensor& w13_bias, const OptionalTensor& w2_bias,
                          double alpha, double limit, double up_offset) {
  Int4Weight w13{"w13_", w13_codes, w13_scales, w13_zeros}, w2{"w2_", w2_codes, w2_scales, w2_zeros};
  const ExpertOptions options{activation, w13_bias, w2_bias, false, alpha, limit, up_offset};
  check_experts(call, hidden, w13, w2);
  check_choices(call, hidden, topk_weights, topk_ids);
  check_options(call, options, hidden, w13_codes.size(0), w13_codes.size(1));
  return run(call, {call, topk_weights, topk_ids}, hidden, w13, w2, options);
}

Tensor fused_moe_forward_int4(const Call& call, const Tensor& hidden, const Tensor& router_logits,
                              const Tensor& w13_codes, const Tensor& w13_scales, const OptionalTensor& w13_zeros,
                              const Tensor& w2_codes, const Tensor& w2_scales, const OptionalTensor& w2_zeros,
                              int64_t topk, bool renormalize) {
  Int4Weight w13{"w13_", w13_codes, w13_scales, w13_zeros}, w2{"w2_", w2_codes, w2_scales, w2_zeros};
  check_experts(call, hidden, w13, w2);
  check_router(call, hidden, router_logits, topk, w13_codes.size(0));
  return run(call, {call, router_logits, topk, renormalize}, hidden, w13, w2, {});
}

const CudaOp<fused_experts_int4> fused_experts_op("fused_experts_int4");
const CudaOp<fused_moe_forward_int4> fused_moe_forward_op("fused_moe_forward_int4");

}  // namespace
}  // namespace ex
