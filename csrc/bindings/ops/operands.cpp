#include "bindings/ops/operands.h"

#include <algorithm>

namespace ex {

void check_between(const Call& call, const char* name, const char* what, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return;
  call.refuse(name, what + (" " + std::to_string(value)), std::to_string(low) + " to " + std::to_string(high));
}

void check_matrix(const Call& call, const char* name, const Tensor& tensor, std::initializer_list<Extent> shape) {
  call.check_shape(name, tensor, shape);
  call.check_limit(name, tensor.size(-2), "rows");
  call.check_limit(name, tensor.size(-1), "columns");
}

void check_index_list(const Call& call, const char* name, const Tensor& tensor, int64_t length) {
  call.check_index(name, tensor);
  call.check_shape(name, tensor, {length});
}

void check_slots(const Call& call, const char* name, int64_t slots) { call.check_limit(name, slots, "slots"); }

void check_topk(const Call& call, const char* name, const char* what, int64_t topk, int64_t experts) {
  check_between(call, name, what, topk, 1, std::min<int64_t>(kMaxTopk, experts));
}

void check_expert_count(const Call& call, const char* name, int64_t experts) {
  check_between(call, name, "expert count", experts, 1, kMaxExperts);
}

Tensor dense_rows(const Call& call, const Tensor& tensor) {
  const int64_t width = tensor.size(-1);
  if (tensor.dim() == 2 && tensor.stride(1) == 1) return tensor;
  return call.contiguous(tensor).view({width ? tensor.numel() / width : 0, width}, {width, 1});
}

bool has_matrix_rows(const Tensor& tensor, int axis) {
  for (int other = 0; other < tensor.dim(); ++other) {
    if (tensor.size(other) > 1 && tensor.stride(other) == 0) return false;  // a tensor map cannot repeat rows
  }
  return tensor.size(axis) % 8 == 0 && tensor.has_aligned_rows(axis);
}

Tensor with_matrix_rows(const Call& call, const Tensor& tensor) {
  return has_matrix_rows(tensor) ? tensor : call.padded_copy(tensor);
}

Tensor weights_with_matrix_rows(const Call& call, const char* name, const Tensor& weights) {
  if (weights.numel() == 0 || has_matrix_rows(weights)) return weights;
  call.warn_of_copy(name, weights);
  return call.padded_copy(weights);
}

Tensor padded_output(const Call& call, int64_t rows, int64_t columns, DType dtype) {
  return call.empty({rows, round_up(columns, 8)}, dtype);
}

Tensor trimmed(const Call& call, Tensor padded, int64_t columns) {
  if (padded.size(1) == columns) return padded;
  return call.contiguous_copy(padded.view({padded.size(0), columns}, {padded.size(1), 1}));
}

Tensor zeros(const Call& call, const Shape& shape, DType dtype) {
  Tensor result = call.empty(shape, dtype);
  call.fill_with_zeros(result);
  return result;
}

Projection projection_of(const Tensor& weights) {
  return {static_cast<int>(weights.size(1)),
          static_cast<int>(weights.size(2)),
          {weights.data(), weights.stride(0), weights.stride(1)}};
}

GemmParams product_of(const Tensor& x, const Projection& projection, const Tensor& out) {
  return {x.dtype(), projection, 1,          static_cast<int>(x.size(0)), {}, x.data(), x.stride(0),
          nullptr,   out.data(), out.size(1)};
}

void run_dense_product(const Call& call, const Tensor& x, const Projection& projection,
                       const std::optional<Tensor>& bias, const Tensor& out, bool weights_ready) {
  GemmParams params = product_of(x, projection, out);
  std::optional<Tensor> whole_bias, partial_sums;
  if (bias) {
    whole_bias = with_matrix_rows(call, *bias);
    params.projection.bias = {whole_bias->data(), 0, 1};
  }
  const GemmPlan plan = plan_gemm(problem_of(params), call.stream.device);
  params.weights_ready = weights_ready && plan.kernel == GemmKernel::kGemv && !call.has_warned_of_copy();
  if (const int64_t count = partial_sum_count(params, plan)) {
    partial_sums = call.empty({count}, DType::kFloat32);
    params.partial_sums = partial_sums->data<float>();
  }
  run_gemm(params, plan, call.stream);
}

}  // namespace ex
