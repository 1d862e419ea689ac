// merge_attention. The checks follow those of ex_kernels/merge.py.
#include "attention/combine.h"
#include "bindings/torch/register.h"

namespace ex {
namespace {

HeadsView view_of(const Tensor& tensor) {
  return {tensor.data(), tensor.stride(0), tensor.stride(1), 0, tensor.dim() == 3 ? tensor.stride(2) : 1};
}

void merge_attention(const Call& call, const Tensor& out, const Tensor& first, const Tensor& first_lse,
                     const Tensor& second, const Tensor& second_lse, const std::optional<Tensor>& lse) {
  call.check_writable("out", out);
  if (lse) call.check_writable("lse", *lse);
  call.check_shape("first", first, {"T", "Hq", "Dv"});
  call.check_float("first", first);
  const int64_t tokens = first.size(0), heads = first.size(1), size = first.size(2);
  call.check_limit("first", tokens * heads, "rows");
  call.check_limit("first", size, "columns");
  const auto values = [&](const char* name, const Tensor& tensor) {
    call.check_shape(name, tensor, {tokens, heads, size});
    call.check_dtype(name, tensor, {first.dtype()});
    return view_of(tensor);
  };
  const auto log_sums = [&](const char* name, const Tensor& tensor) {
    call.check_shape(name, tensor, {tokens, heads});
    call.check_dtype(name, tensor, {DType::kFloat32});
    return view_of(tensor);
  };
  attention::CombineParams params{};
  params.first.values = view_of(first);
  params.second.values = values("second", second);
  params.merged.values = values("out", out);
  params.first.log_sums = log_sums("first_lse", first_lse);
  params.second.log_sums = log_sums("second_lse", second_lse);
  if (lse) params.merged.log_sums = log_sums("lse", *lse);
  params.dtype = first.dtype();
  params.rows = tokens * heads;
  params.heads = heads;
  params.size = size;
  params.aligned = first.has_aligned_rows() && second.has_aligned_rows() && out.has_aligned_rows();
  attention::combine(params, call.stream);
}

const CudaOp<merge_attention> merge_attention_op("merge_attention");

}  // namespace
}  // namespace ex
