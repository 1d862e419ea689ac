#include "bindings/ops/attention_values.h"

#include <algorithm>

namespace ex {
namespace {

using Values = std::vector<int64_t>;

Values checked_lengths(const Call& call, const char* name, const Tensor& offsets, int64_t longest) {
  const Values values = call.read_values(offsets);
  Values lengths;
  for (size_t i = 1; i < values.size(); ++i) {
    const int64_t length = static_cast<uint64_t>(values[i]) - values[i - 1];
    if (length < 0 || length > longest) {
      call.refuse(name, "length " + std::to_string(length), "0 to " + std::to_string(longest));
    }
    lengths.push_back(length);
  }
  return lengths;
}

// Only the table entries that hold a key which some query sees need to name a block.
void check_starts_and_pages(const Call& call, const attention::Params& params, const AttentionIndices& indices,
                            const Values& queries, const Values& keys) {
  const Values starts = indices.kv_starts ? call.read_values(*indices.kv_starts) : Values(keys.size());
  for (const int64_t start : starts) call.check_range("kv_starts", start, 0, kMaxCount);
  if (!indices.block_tables) return;
  const Values table = call.read_values(*indices.block_tables);
  const int64_t width = indices.block_tables->size(1), page_size = params.pages.page_size.value;
  for (size_t b = 0; b < keys.size(); ++b) {
    const int64_t first = std::max(starts[b], keys[b] - queries[b] - params.window_left);
    if (queries[b] == 0 || first >= keys[b]) continue;
    for (int64_t page = first / page_size; page * page_size < keys[b]; ++page) {
      call.check_range("block_tables", table[b * width + page], 0, indices.blocks - 1);
    }
  }
}

}  // namespace

void check_decode_values(const Call& call, const attention::Params& params, const AttentionIndices& indices,
                         const Tensor& seq_lens) {
  if (!call.checks_values()) return;
  const Values keys = call.read_values(seq_lens);
  for (const int64_t length : keys) call.check_range("seq_lens", length, 0, params.max_keys);
  check_starts_and_pages(call, params, indices, Values(keys.size(), 1), keys);
}

void check_prefill_values(const Call& call, const attention::Params& params, const AttentionIndices& indices,
                          const Tensor& cu_seqlens_q, const Tensor& cu_seqlens_k) {
  if (!call.checks_values()) return;
  call.check_values("cu_seqlens_q", cu_seqlens_q, 0, params.total_queries);
  const Values queries = checked_lengths(call, "cu_seqlens_q", cu_seqlens_q, params.max_queries);
  if (!indices.block_tables) call.check_values("cu_seqlens_k", cu_seqlens_k, 0, params.key_capacity);
  const Values keys = checked_lengths(call, "cu_seqlens_k", cu_seqlens_k, params.max_keys);
  check_starts_and_pages(call, params, indices, queries, keys);
}

}  // namespace ex
