// rotary_embedding and multimodal_rotary_embedding.
#include "rotary/rotary.h"

#include "bindings/ops/rotary_checks.h"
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

// `positions` has one entry for each token. The result has no tokens if there is nothing to turn.
RotaryParams checked_params(const Call& call, const Tensor& positions, const Tensor& query,
                            const std::optional<Tensor>& key, int64_t head_size, const Tensor& cos_sin_cache,
                            bool is_neox) {
  const int axes = positions.dim();
  call.check_limit("positions", positions.numel(), "tokens");
  call.check_range("head_size", head_size, 1, kMaxCount);
  RotaryParams params;
  call.check_float("query", query);
  params.query_heads = count_heads(call, "query", query, positions, head_size);
  if (key) {
    call.check_dtype("key", *key, {query.dtype()});
    params.key_heads = count_heads(call, "key", *key, positions, head_size);
  }
  check_cos_sin_cache(call, cos_sin_cache, head_size);
  if (positions.numel() == 0 || cos_sin_cache.numel() == 0 || (params.query_heads | params.key_heads) == 0)
    return params;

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
  params.pairs = cos_sin_cache.size(1) / 2;
  params.neox = is_neox;
  params.aligned = head_size * query.element_bytes() % 16 == 0 && query.has_aligned_rows() &&
                   (!key || key->has_aligned_rows()) && cos_sin_cache.has_aligned_rows();
  return params;
}

void rotary_embedding(const Call& call, const Tensor& positions, const Tensor& query, const std::optional<Tensor>& key,
                      int64_t head_size, const Tensor& cos_sin_cache, bool is_neox) {
  call.check_index("positions", positions);
  const int axes = positions.dim();
  if (axes != 1 && axes != 2) call.refuse("positions", "shape " + to_text(positions.shape()), "shape [T] or [B, S]");
  const RotaryParams params = checked_params(call, positions, query, key, head_size, cos_sin_cache, is_neox);
  call.check_values("positions", positions, 0, cos_sin_cache.size(0) - 1);
  if (params.tokens > 0) launch_rotary(params, call.stream);
}

void multimodal_rotary_embedding(const Call& call, const Tensor& positions, const Tensor& query,
                                 const std::optional<Tensor>& key, int64_t head_size, const Tensor& cos_sin_cache,
                                 bool is_neox, int64_t time_pairs, int64_t height_pairs, int64_t width_pairs,
                                 bool interleaved) {
  call.check_index("positions", positions);
  const Shape shape = positions.shape(), strides = positions.strides();
  if ((shape.size() != 2 && shape.size() != 3) || shape[0] != 3) {
    call.refuse("positions", "shape " + to_text(shape), "shape [3, T] or [3, B, S]");
  }
  const Tensor times = positions.view({shape.begin() + 1, shape.end()}, {strides.begin() + 1, strides.end()});
  const RotaryParams params = checked_params(call, times, query, key, head_size, cos_sin_cache, is_neox);
  call.check_range("time_pairs", time_pairs, 0, kMaxCount);
  call.check_range("height_pairs", height_pairs, 0, kMaxCount);
  call.check_range("width_pairs", width_pairs, 0, kMaxCount);
  if (const int64_t width = 2 * (time_pairs + height_pairs + width_pairs); cos_sin_cache.size(1) != width) {
    call.refuse("cos_sin_cache", "width " + std::to_string(cos_sin_cache.size(1)),
                "width " + std::to_string(width) + ", twice the sections' pairs");
  }
  call.check_values("positions", positions, 0, cos_sin_cache.size(0) - 1);
  const RotarySections sections{strides[0], static_cast<int>(time_pairs), static_cast<int>(height_pairs),
                                static_cast<int>(width_pairs), interleaved};
  if (params.tokens > 0) launch_rotary(params, sections, call.stream);
}

const CudaOp<rotary_embedding> rotary_embedding_op("rotary_embedding");
const CudaOp<multimodal_rotary_embedding> multimodal_rotary_embedding_op("multimodal_rotary_embedding");

}  // namespace
}  // namespace ex
