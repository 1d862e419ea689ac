// rotary_embedding.
#include "rotary/rotary.h"

#include "bindings/torch/register.h"

namespace ex {
namespace {

// Checks a query or key: the axes of `positions`, then its heads, either flat or on an axis of their own.
int count_heads(const Call& call, const char* name, const Tensor& tensor, const Tensor& positions, int64_t head_size) {
  const int axes = positions.dim();
  const bool flat = tensor.dim() == axes + 1;
  bool fits = flat ? tensor.size(-1) % head_size == 0 : tensor.dim() == axes + 2 && tensor.size(-1) == head_size;
  for (int axis = 0; fits && axis < axes; ++axis) fits = tensor.size(axis) == positions.size(axis);
  if (!fits) {
    std::string start = to_text(positions.shape());
    start.pop_back();
    const std::string end = std::to_string(head_size) + "]";
    call.refuse(name, "shape " + to_text(tensor.shape()),
                "shape " + start + ", heads, " + end + " or " + start + ", heads * " + end);
  }
  const int64_t columns = flat ? tensor.size(-1) : tensor.size(-2) * head_size;
  call.check_limit(name, columns, "columns", kMaxTokenColumns);
  call.check_writable(name, tensor);
  return columns / head_size;
}

HeadsView heads_of(const Tensor& tensor, int token_axes, int64_t head_size) {
  const int64_t head_stride = tensor.dim() == token_axes + 1 ? head_size * tensor.stride(-1) : tensor.stride(-2);
  return {tensor.data(), token_axes == 2 ? tensor.stride(0) : 0, head_stride, tensor.stride(token_axes - 1),
          tensor.stride(-1)};
}

void rotary_embedding(const Call& call, const Tensor& positions, const Tensor& query, const std::optional<Tensor>& key,
                      int64_t head_size, const Tensor& cos_sin_cache, bool is_neox) {
  call.check_index("positions", positions);
  const int axes = positions.dim();
  if (axes != 1 && axes != 2) call.refuse("positions", "shape " + to_text(positions.shape()), "shape [T] or [B, S]");
  call.check_limit("positions", positions.numel(), "tokens");
  call.check_range("head_size", head_size, 1, kMaxCount);
  RotaryParams params;
  call.check_float("query", query);
  params.query_heads = count_heads(call, "query", query, positions, head_size);
  if (key) {
    call.check_dtype("key", *key, {query.dtype()});
    params.key_heads = count_heads(call, "key", *key, positions, head_size);
  }
  call.check_float("cos_sin_cache", cos_sin_cache);
  call.check_shape("cos_sin_cache", cos_sin_cache, {"positions", "width"});
  const int64_t width = cos_sin_cache.size(1);
  if (width % 2 != 0 || width > head_size) {
    call.refuse("cos_sin_cache", "width " + std::to_string(width), "an even width up to " + std::to_string(head_size));
  }
  call.check_values("positions", positions, 0, cos_sin_cache.size(0) - 1);
  if (positions.numel() == 0 || cos_sin_cache.numel() == 0 || (params.query_heads | params.key_heads) == 0) return;

  params.query = heads_of(query, axes, head_size);
  if (key) params.key = heads_of(*key, axes, head_size);
  params.positions = positions.indices();
  params.positions_outer_stride = axes == 2 ? positions.stride(0) : 0;
  params.cos_sin = cos_sin_cache.floats();
  params.cos_sin_row_stride = cos_sin_cache.stride(0);
  params.cos_sin_rows = cos_sin_cache.size(0);
  params.dtype = query.dtype();
  params.tokens = positions.numel();
  params.inner_tokens = positions.size(-1);
  params.pairs = width / 2;
  params.neox = is_neox;
  params.aligned = head_size * query.element_bytes() % 16 == 0 && query.has_aligned_rows() &&
                   (!key || key->has_aligned_rows()) && cos_sin_cache.has_aligned_rows();
  launch_rotary(params, call.stream);
}

const CudaOp<rotary_embedding> rotary_embedding_op("rotary_embedding");

}  // namespace
}  // namespace ex
