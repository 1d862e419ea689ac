#include <algorithm>

#include "bindings/ops/packed_weight.h"
#include "bindings/torch/register.h"

namespace ex {
namespace {

// `b` is [K, N]; its transpose is a [1, N, K] stack of weights.
Tensor as_weights(const Tensor& b) { return b.view({1, b.size(1), b.size(0)}, {0, b.stride(1), b.stride(0)}); }

// [E, N, K] weights are read in place if either K or N runs along their rows.
Projection readable_projection(const Call& call, const char* name, const Tensor& given, Tensor& weights) {
  if (!has_matrix_rows(weights) && has_matrix_rows(weights, 1) && weights.size(2) > 1) {
    Projection projection = projection_of(weights);
    projection.k_stride = weights.stride(2);
    return projection;
  }
  if (!has_matrix_rows(weights)) {
    call.warn_of_copy(name, given);
    weights = call.padded_copy(weights);
  }
  return projection_of(weights);
}

// x [..., K] times the weights that `read` gives, which it need not do for an empty product.
template <typename Read>
Tensor multiply_dense(const Call& call, const Tensor& given, int64_t columns, const OptionalTensor& bias,
                      bool weights_ready, Read read) {
  Shape shape = given.shape();
  shape.back() = columns;
  if (given.numel() == 0 || columns == 0) {
    Tensor out = zeros(call, shape, given.dtype());
    if (bias) out.copy_from(*bias);
    return out;
  }
  const Tensor x = with_matrix_rows(call, given.dim() == 2 ? given : dense_rows(call, given));
  Tensor out = padded_output(call, x.size(0), columns, x.dtype());
  run_dense_product(call, x, read(), bias, out, weights_ready);
  out = trimmed(call, std::move(out), columns);
  return shape.size() == 2 ? std::move(out) : out.view(shape, dense_strides(shape));
}

void check_linear_input(const Call& call, const Tensor& x) {
  call.check_matrix_dtype("x", x);
  if (x.dim() == 0) call.refuse("x", "shape []", "shape [..., K]");
  int64_t rows = 1;
  for (int axis = 0; axis + 1 < x.dim(); ++axis) rows *= x.size(axis);
  call.check_limit("x", rows, "rows");
  call.check_limit("x", x.size(-1), "columns");
}

void check_linear_bias(const Call& call, const Tensor& x, int64_t columns, const OptionalTensor& bias) {
  if (!bias) return;
  call.check_dtype("bias", *bias, {x.dtype()});
  call.check_shape("bias", *bias, {columns});
}

Tensor linear(const Call& call, const Tensor& x, const Tensor& weight, const OptionalTensor& bias, bool weights_ready) {
  check_linear_input(call, x);
  call.check_dtype("weight", weight, {x.dtype()});
  check_matrix(call, "weight", weight, {"N", x.size(-1)});
  check_linear_bias(call, x, weight.size(0), bias);
  Tensor stack = weight.view({1, weight.size(0), weight.size(1)}, {0, weight.stride(0), weight.stride(1)});
  return multiply_dense(call, x, weight.size(0), bias, weights_ready,
                        [&] { return readable_projection(call, "weight", weight, stack); });
}

Tensor linear_quantized(const Call& call, const Tensor& x, const std::string& format, const Tensor& codes,
                        const Tensor& scales, const OptionalTensor& zeros, const OptionalTensor& global_scales,
                        const OptionalTensor& bias, bool weights_ready) {
  PackedWeight weight{"", format, codes, scales, zeros, global_scales};
  check_linear_input(call, x);
  check_whole_runs(call, "x", x, "K");
  weight.check_codes(call, 1, "N", x.size(-1));
  weight.check_scales(call, x.dtype());
  check_linear_bias(call, x, codes.size(1), bias);
  return multiply_dense(call, x, codes.size(1), bias, weights_ready, [&] { return weight.projection(call); });
}

Tensor hgemm(const Call& call, const Tensor& a, const Tensor& b) {
  call.check_matrix_dtype("a", a);
  check_matrix(call, "a", a, {"M", "K"});
  call.check_dtype("b", b, {a.dtype()});
  check_matrix(call, "b", b, {a.size(1), "N"});
  Tensor stack = as_weights(b);
  return multiply_dense(call, a, b.size(1), {}, /*weights_ready=*/false,
                        [&] { return readable_projection(call, "b", b, stack); });
}

void check_group_values(const Call& call, const Tensor& counts, const OptionalTensor& dst_src, int64_t rows) {
  if (!call.checks_values()) return;
  int64_t sum = 0;
  for (const int64_t count : call.read_values(counts)) {
    call.check_range("counts", count, 0, rows);
    sum += count;
  }
  check_between(call, "counts", "sum", sum, 0, rows);
  if (!dst_src) return;
  std::vector<int64_t> targets = call.read_values(*dst_src);
  for (const int64_t target : targets) call.check_range("dst_src", target, -1, rows - 1);
  targets.resize(sum);  // the other rows are stored nowhere
  std::sort(targets.begin(), targets.end());
  const auto twice = std::adjacent_find(std::lower_bound(targets.begin(), targets.end(), 0), targets.end());
  if (twice != targets.end())
    call.refuse("dst_src", "value " + std::to_string(*twice) + " twice", "each row at most once");
}

// The same for groups, after the checks of everything but `dst_src` and the values.
template <typename Read>
Tensor multiply_groups(const Call& call, const Tensor& x, int64_t columns, const Tensor& counts,
                       const OptionalTensor& dst_src, Read read) {
  const int64_t rows = x.size(0);
  if (dst_src) check_index_list(call, "dst_src", *dst_src, rows);
  check_group_values(call, counts, dst_src, rows);
  if (x.numel() == 0 || columns == 0) return zeros(call, {rows, columns}, x.dtype());

  const Tensor input = with_matrix_rows(call, x);
  Tensor out = padded_output(call, rows, columns, x.dtype());
  GemmParams params = product_of(input, read(), out);
  params.groups = static_cast<int>(counts.size(0));
  params.counts = counts.indices();
  OptionalTensor tile_counter;
  const GemmPlan plan = plan_gemm(problem_of(params), call.stream.device);
  if (plan.claims_tiles && rows >= 2048) {  // fewer do not repay a launch to zero it
    tile_counter = zeros(call, {1}, DType::kInt32);
    params.tile_counter = tile_counter->data<int>();
  }
  if (dst_src) {
    params.target_rows = dst_src->indices();
    call.fill_with_zeros(out);  // which rows nothing lands on is not known beforehand
  } else {
    zero_unowned_rows(params, call.stream);
  }
  run_gemm(params, plan, call.stream);
  return trimmed(call, std::move(out), columns);
}

Tensor multiply_experts(const Call& call, const Tensor& x, const Tensor& weights, const Tensor& counts,
                        std::optional<int64_t> output_n, const OptionalTensor& dst_src) {
  call.check_matrix_dtype("x", x);
  check_matrix(call, "x", x, {"rows", "K"});
  call.check_dtype("weights", weights, {x.dtype()});
  check_matrix(call, "weights", weights, {"E", "N", x.size(1)});
  const int64_t experts = weights.size(0), columns = weights.size(1);
  check_expert_count(call, "weights", experts);
  check_index_list(call, "counts", counts, experts);
  if (output_n && *output_n != columns) {
    call.refuse("output_n", "value " + std::to_string(*output_n), std::to_string(columns) + ", the N of weights");
  }
  Tensor readable = weights;
  return multiply_groups(call, x, columns, counts, dst_src,
                         [&] { return readable_projection(call, "weights", weights, readable); });
}

Tensor group_gemm_quantized(const Call& call, const Tensor& x, const std::string& format, const Tensor& codes,
                            const Tensor& scales, const OptionalTensor& zeros, const OptionalTensor& global_scales,
                            const Tensor& counts, const OptionalTensor& dst_src) {
  PackedWeight weights{"", format, codes, scales, zeros, global_scales};
  call.check_matrix_dtype("x", x);
  check_matrix(call, "x", x, {"rows", "K"});
  check_whole_runs(call, "x", x, "K");
  weights.check_codes(call, "E", "N", x.size(1));
  weights.check_scales(call, x.dtype());
  check_index_list(call, "counts", counts, codes.size(0));
  return multiply_groups(call, x, codes.size(1), counts, dst_src, [&] { return weights.projection(call); });
}

Tensor group_gemm(const Call& call, const Tensor& x, const Tensor& weights, const Tensor& counts, int64_t output_n,
                  const OptionalTensor& dst_src) {
  return multiply_experts(call, x, weights, counts, output_n, dst_src);
}

Tensor expert_gemm(const Call& call, const Tensor& x, const Tensor& weights, const Tensor& counts) {
  return multiply_experts(call, x, weights, counts, std::nullopt, std::nullopt);
}

const CudaOp<linear> linear_op("linear");
const CudaOp<linear_quantized> linear_quantized_op("linear_quantized");
const CudaOp<group_gemm_quantized> group_gemm_quantized_op("group_gemm_quantized");
const CudaOp<hgemm> hgemm_op("hgemm");
const CudaOp<group_gemm> group_gemm_op("group_gemm");
const CudaOp<expert_gemm> expert_gemm_op("moe_expert_gemm");
const CudaOp<expert_gemm, 1> expert_gemm_tcu_op("moe_expert_gemm_tcu");

}  // namespace
}  // namespace ex
