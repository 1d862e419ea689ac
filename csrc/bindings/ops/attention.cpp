// paged_attention and flash_attn_prefill. The checks follow those of ex_kernels/attention.py.
#include "attention/attention.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "bindings/ops/attention_values.h"
#include "bindings/ops/cache_checks.h"
#include "bindings/torch/register.h"
#include "formats/cache_format.h"

namespace ex {
namespace {

using attention::Params;
using Optional = std::optional<Tensor>;

struct Named {
  const char* name;
  const Tensor& tensor;
};

void check_count(const Call& call, const char* name, const char* what, int64_t count, int64_t low) {
  if (count >= low && count <= kMaxCount) return;
  call.refuse(name, what + (" " + std::to_string(count)), std::to_string(low) + " to " + std::to_string(kMaxCount));
}

void check_at_least(const Call& call, const char* name, int64_t value, int64_t low) {
  if (value < low) call.refuse(name, "value " + std::to_string(value), std::to_string(low) + " or more");
}

void check_query(const Call& call, const Tensor& query, const Tensor& out, const Optional& lse, const char* rows) {
  call.check_writable("out", out);
  if (lse) call.check_writable("lse", *lse);
  call.check_shape("query", query, {rows, "Hq", "D"});
  call.check_matrix_dtype("query", query);
  const int64_t head_size = query.size(2);
  if (head_size % 8 != 0 || head_size < 8 || head_size > attention::kMaxHeadSize) {
    call.refuse("query", "head size " + std::to_string(head_size),
                "a multiple of 8 up to " + std::to_string(attention::kMaxHeadSize));
  }
  check_count(call, "query", "row count", query.size(0) * query.size(1), 0);
}

void check_results(const Call& call, const Tensor& query, const Tensor& value, const Tensor& out, const Optional& lse) {
  call.check_shape("out", out, {query.size(0), query.size(1), value.size(-1)});
  call.check_dtype("out", out, {query.dtype()});
  if (!lse) return;
  call.check_shape("lse", *lse, {query.size(0), query.size(1)});
  call.check_dtype("lse", *lse, {DType::kFloat32});
}

void check_kv_heads(const Call& call, const char* name, const char* what, int64_t kv_heads, const Tensor& query) {
  if (kv_heads >= 1 && query.size(1) % kv_heads == 0) return;
  call.refuse(name, what + (" " + std::to_string(kv_heads)),
              "a divisor of the " + std::to_string(query.size(1)) + " query heads");
}

void check_keys(const Call& call, const Tensor& query, Named key, Named value, std::initializer_list<Extent> shape) {
  call.check_shape(key.name, key.tensor, shape);
  call.check_dtype(key.name, key.tensor, {query.dtype(), DType::kFloat8});
  check_values_shape(call, value.name, value.tensor, key.tensor, 8);
  call.check_dtype(value.name, value.tensor, {key.tensor.dtype()});
}

IndexView checked_indices(const Call& call, const char* name, const Tensor& tensor,
                          std::initializer_list<Extent> shape) {
  call.check_shape(name, tensor, shape);
  call.check_index(name, tensor);
  return tensor.indices();
}

// The cache's scales join the factors of the scores and of the output.
void set_scoring(const Call& call, Params& params, const Tensor& query, const Tensor& key, double scale, double k_scale,
                 double v_scale, double softcap, const Optional& alibi_slopes, const Optional& sinks) {
  const double unit = cache_unit(key.dtype(), query.dtype());
  const double key_scale = unit * checked_cache_scale(call, "k_scale", k_scale, key);
  params.value_scale = std::min<double>(unit * checked_cache_scale(call, "v_scale", v_scale, key), FLT_MAX);
  call.check_float32("scale", scale);
  if (!std::isfinite(softcap) || softcap < 0) call.refuse("softcap", value_text(softcap), "a finite value, 0 or more");
  const auto per_head = [&](const char* name, const Optional& tensor) {
    if (!tensor) return FloatView{};
    call.check_shape(name, *tensor, {query.size(1)});
    call.check_float(name, *tensor);
    return tensor->floats();
  };
  const FloatView slopes = per_head("alibi_slopes", alibi_slopes);
  params.scoring = {scale * key_scale, softcap, slopes, per_head("sinks", sinks)};
}

int checked_window(const Call& call, const char* name, int64_t window) {
  check_at_least(call, name, window, -1);
  return window < 0 ? INT_MAX : std::min<int64_t>(window, INT_MAX);
}

void set_pages(const Call& call, Params& params, const Tensor& cache, const Tensor& table, int64_t sequences) {
  const IndexView entries = checked_indices(call, "block_tables", table, {sequences, "pages"});
  const int words = entries.wide ? 2 : 1;
  params.pages.data = table.data<uint32_t>();
  params.pages.sequence_stride = table.stride(0) * words;
  params.pages.entry_stride = table.stride(1) * words;
  params.pages.last_page = std::clamp<int64_t>(cache.size(0) - 1, 0, UINT32_MAX);
  params.pages.page_size = Divisor(cache.size(2));
  params.key_capacity = std::min(std::min(table.size(1), kMaxCount) * cache.size(2), kMaxCount);
}

attention::HeadView head_view(const Tensor& tensor) {
  const auto stride = [&](int axis) { return tensor.stride(axis) * tensor.element_bytes(); };
  if (tensor.dim() == 3) return {tensor.data<char>(), 0, stride(0), stride(1)};
  return {tensor.data<char>(), stride(0), stride(2), stride(1)};
}

// The kernels number their works in 32 bits: one for each tile of rows, and one for each KV head of each sequence.
void check_units(const Call& call, int64_t sequences, int64_t kv_heads) {
  call.check_limit("query", sequences * kv_heads, "KV heads over all its sequences", 1 << 30);
}

// Fills in the tensors, through copies of those whose rows the kernels cannot move 16 bytes at a time.
void launch(const Call& call, Params& params, int64_t sequences, const Tensor& query, Named key, Named value,
            const Tensor& out, const Optional& lse) {
  if (out.numel() == 0 || sequences == 0) return;
  const auto aligned = [&](const Tensor& tensor, const char* cache_name = nullptr) {
    if (tensor.has_aligned_rows() && tensor.size(-1) * tensor.element_bytes() % 16 == 0) return tensor;
    if (tensor.dim() == 4) {
      call.warn_of_copy(cache_name, tensor, "Dense rows of whole, aligned 16-byte chunks need no copy.");
    }
    return call.padded_copy(tensor);
  };
  // `out` is copied in as well, for the rows that no sequence owns.
  const Tensor q = aligned(query), k = aligned(key.tensor, key.name), v = aligned(value.tensor, value.name);
  const Tensor result = aligned(out);
  params.dtype = query.dtype();
  params.query = head_view(q);
  params.key = head_view(k);
  params.value = head_view(v);
  params.out = head_view(result);
  params.sequences = sequences;
  params.kv_heads = k.size(1);
  params.key_size = q.size(2);
  params.value_size = out.size(2);
  params.cache_dtype = k.dtype();
  if (lse) params.log_sums = {lse->data<float>(), lse->stride(0), lse->stride(1)};
  params.group = Divisor(q.size(1) / k.size(1));
  if (k.numel() == 0) params.key_capacity = 0;
  Optional scratch;
  attention::run(params, call.stream, [&](int64_t bytes) { return scratch.emplace(call.scratch(bytes)).data(); });
  if (result.data() != out.data()) out.copy_from(result);
}

void paged_attention(const Call& call, const Tensor& out, const Tensor& query, const Tensor& key_cache,
                     const Tensor& value_cache, int64_t num_kv_heads, double scale, const Tensor& block_tables,
                     const Tensor& seq_lens, int64_t block_size, int64_t max_seq_len, const Optional& alibi_slopes,
                     int64_t window_left, double softcap, const Optional& sinks, const Optional& kv_starts,
                     double k_scale, double v_scale, const Optional& lse) {
  const Named key{"key_cache", key_cache}, value{"value_cache", value_cache};
  check_query(call, query, out, lse, "B");
  check_kv_heads(call, "num_kv_heads", "value", num_kv_heads, query);
  check_units(call, query.size(0), num_kv_heads);
  call.check_range("block_size", block_size, 1, kMaxCount);
  check_keys(call, query, key, value, {"blocks", num_kv_heads, block_size, query.size(2)});
  check_results(call, query, value_cache, out, lse);
  const int64_t sequences = query.size(0);
  Params params{};
  set_pages(call, params, key_cache, block_tables, sequences);
  params.key_lengths = checked_indices(call, "seq_lens", seq_lens, {sequences});
  check_at_least(call, "max_seq_len", max_seq_len, 0);
  params.total_queries = sequences;
  params.max_queries = 1;
  params.max_keys = std::min<int64_t>(max_seq_len, params.key_capacity);
  params.window_left = checked_window(call, "window_left", window_left);
  set_scoring(call, params, query, key_cache, scale, k_scale, v_scale, softcap, alibi_slopes, sinks);
  if (kv_starts) params.key_starts = checked_indices(call, "kv_starts", *kv_starts, {sequences});
  check_decode_values(call, params, {&block_tables, key_cache.size(0), kv_starts}, seq_lens);
  launch(call, params, sequences, query, key, value, out, lse);
}

void flash_attn_prefill(const Call& call, const Tensor& query, const Tensor& key, const Tensor& value,
                        const Tensor& out, const Optional& block_tables, const Tensor& cu_seqlens_q,
                        const Tensor& cu_seqlens_k, int64_t max_seqlen_q, int64_t max_seqlen_k, double scale,
                        bool causal, int64_t window_left, int64_t window_right, const Optional& alibi_slopes,
                        double softcap, const Optional& sinks, const Optional& kv_starts, double k_scale,
                        double v_scale, const Optional& lse) {
  const Named keys{"key", key}, values{"value", value};
  check_query(call, query, out, lse, "total_q");
  if (cu_seqlens_q.dim() != 1 || cu_seqlens_q.size(0) == 0) {
    call.refuse("cu_seqlens_q", "shape " + to_text(cu_seqlens_q.shape()), "shape [B + 1]");
  }
  const int64_t sequences = cu_seqlens_q.size(0) - 1;
  Params params{};
  params.query_offsets = checked_indices(call, "cu_seqlens_q", cu_seqlens_q, {sequences + 1});
  params.key_offsets = checked_indices(call, "cu_seqlens_k", cu_seqlens_k, {sequences + 1});
  // An empty table means packed keys, unless it is the table of an empty batch over a cache.
  const bool paged = block_tables && (block_tables->numel() > 0 || key.dim() == 4);
  if (paged) {
    check_keys(call, query, keys, values, {"blocks", "Hkv", "block_size", query.size(2)});
    check_count(call, "key", "block size", key.size(2), 1);
    set_pages(call, params, key, *block_tables, sequences);
  } else {
    check_keys(call, query, keys, values, {"total_k", "Hkv", query.size(2)});
    check_count(call, "key", "row count", key.size(0), 0);
    params.key_capacity = key.size(0);
  }
  check_results(call, query, value, out, lse);
  check_kv_heads(call, "key", "head count", key.size(1), query);
  check_units(call, sequences, key.size(1));
  check_at_least(call, "max_seqlen_q", max_seqlen_q, 0);
  check_at_least(call, "max_seqlen_k", max_seqlen_k, 0);
  params.total_queries = std::min(query.size(0), kMaxCount);
  params.max_queries = std::min<int64_t>(max_seqlen_q, params.total_queries);
  params.max_keys = std::min<int64_t>(max_seqlen_k, params.key_capacity);
  params.window_left = checked_window(call, "window_left", window_left);
  params.window_right = checked_window(call, "window_right", window_right);
  if (causal) params.window_right = 0;
  set_scoring(call, params, query, key, scale, k_scale, v_scale, softcap, alibi_slopes, sinks);
  if (kv_starts) params.key_starts = checked_indices(call, "kv_starts", *kv_starts, {sequences});
  const AttentionIndices indices{paged ? &*block_tables : nullptr, key.size(0), kv_starts};
  check_prefill_values(call, params, indices, cu_seqlens_q, cu_seqlens_k);
  launch(call, params, sequences, query, keys, values, out, lse);
}

const CudaOp<paged_attention> paged_attention_op("paged_attention");
const CudaOp<flash_attn_prefill> flash_attn_prefill_op("flash_attn_prefill");

}  // namespace
}  // namespace ex
