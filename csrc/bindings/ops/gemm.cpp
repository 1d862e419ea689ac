#include <algorithm>

#include "bindings/ops/moe_operands.h"
#include "bindings/torch/register.h"
#include "moe/layer.h"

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

GemmParams product(const Tensor& x, const Projection& projection, const Tensor& out) {
  return {x.dtype(), projection, 1,          static_cast<int>(x.size(0)), {}, x.data(), x.stride(0),
          nullptr,   out.data(), out.size(1)};
}

Tensor hgemm(const Call& call, const Tensor& a, const Tensor& b) {
  call.check_matrix_dtype("a", a);
  check_matrix(call, "a", a, {"M", "K"});
  call.check_dtype("b", b, {a.dtype()});
  check_matrix(call, "b", b, {a.size(1), "N"});
  const int64_t rows = a.size(0), columns = b.size(1);
  if (a.numel() == 0 || columns == 0) return zeros(call, {rows, columns}, a.dtype());

  Tensor weights = as_weights(b);
  const Projection projection = readable_projection(call, "b", b, weights);
  const Tensor x = with_matrix_rows(call, a);
  Tensor out = padded_output(call, rows, columns, a.dtype());
  GemmParams params = product(x, projection, out);
  if (rows <= kMaxDecodeTokens && projection.k_stride == 1) {
    gemv(params, call.stream);
  } else {
    const Tensor partial_sums = call.empty({partial_sum_count(params, call.stream.device)}, DType::kFloat32);
    params.partial_sums = partial_sums.data<float>();
    grouped_gemm(params, call.stream);
  }
  return trimmed(call, std::move(out), columns);
}

void check_group_values(const Call& call, const Tensor& counts, const std::optional<Tensor>& dst_src, int64_t rows) {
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

Tensor multiply_groups(const Call& call, const Tensor& x, const Tensor& weights, const Tensor& counts,
                       std::optional<int64_t> output_n, const std::optional<Tensor>& dst_src) {
  call.check_matrix_dtype("x", x);
  check_matrix(call, "x", x, {"rows", "K"});
  call.check_dtype("weights", weights, {x.dtype()});
  check_matrix(call, "weights", weights, {"E", "N", x.size(1)});
  const int64_t rows = x.size(0), experts = weights.size(0), columns = weights.size(1);
  check_expert_count(call, "weights", experts);
  check_index_list(call, "counts", counts, experts);
  if (output_n && *output_n != columns) {
    call.refuse("output_n", "value " + std::to_string(*output_n), std::to_string(columns) + ", the N of weights");
  }
  if (dst_src) check_index_list(call, "dst_src", *dst_src, rows);
  check_group_values(call, counts, dst_src, rows);
  if (x.numel() == 0 || columns == 0) return zeros(call, {rows, columns}, x.dtype());

  Tensor readable = weights;
  const Projection projection = readable_projection(call, "weights", weights, readable);
  const Tensor input = with_matrix_rows(call, x);
  Tensor out = padded_output(call, rows, columns, x.dtype());
  GemmParams params = product(input, projection, out);
  params.groups = static_cast<int>(experts);
  params.counts = counts.indices();
  std::optional<Tensor> tile_counter;
  if (repays_tile_counter(params, call.stream.device)) {
    tile_counter = zeros(call, {1}, DType::kInt32);
    params.tile_counter = tile_counter->data<int>();
  }
  if (dst_src) {
    params.target_rows = dst_src->indices();
    call.fill_with_zeros(out);  // which rows nothing lands on is not known beforehand
  } else {
    zero_unowned_rows(params, call.stream);
  }
  grouped_gemm(params, call.stream);
  return trimmed(call, std::move(out), columns);
}

Tensor group_gemm(const Call& call, const Tensor& x, const Tensor& weights, const Tensor& counts, int64_t output_n,
                  const std::optional<Tensor>& dst_src) {
  return multiply_groups(call, x, weights, counts, output_n, dst_src);
}

Tensor expert_gemm(const Call& call, const Tensor& x, const Tensor& weights, const Tensor& counts) {
  return multiply_groups(call, x, weights, counts, std::nullopt, std::nullopt);
}

const CudaOp<hgemm> hgemm_op("hgemm");
const CudaOp<group_gemm> group_gemm_op("group_gemm");
const CudaOp<expert_gemm> expert_gemm_op("moe_expert_gemm");
const CudaOp<expert_gemm, 1> expert_gemm_tcu_op("moe_expert_gemm_tcu");

}  // namespace
}  // namespace ex
