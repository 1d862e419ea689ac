// latent_attention. The checks follow those of ex_kernels/latent.py.
#include <algorithm>
#include <cmath>

#include "attention/latent/latent.h"
#include "bindings/ops/operands.h"
#include "bindings/torch/register.h"

namespace ex {
namespace {

void check_widths(const Call& call, int64_t width, int64_t rank) {
  if (rank % 32 != 0 || rank < 32 || rank > latent::kMaxRank) {
    call.refuse("out", "width " + std::to_string(rank), "a multiple of 32 up to " + std::to_string(latent::kMaxRank));
  }
  if (width % 16 != 0 || width < rank || width > rank + latent::kMaxRotary) {
    call.refuse("query", "width " + std::to_string(width),
                "out's " + std::to_string(rank) + " plus a multiple of 16 up to " + std::to_string(latent::kMaxRotary));
  }
}

// Only the table entries that hold a key need to name a block.
void check_lengths_and_pages(const Call& call, const Tensor& cache, const Tensor& block_tables, const Tensor& seq_lens,
                             int64_t max_keys) {
  if (!call.checks_values()) return;
  const std::vector<int64_t> lengths = call.read_values(seq_lens), table = call.read_values(block_tables);
  for (const int64_t length : lengths) call.check_range("seq_lens", length, 0, max_keys);
  for (size_t sequence = 0; sequence < lengths.size(); ++sequence) {
    for (int64_t page = 0; page * cache.size(1) < lengths[sequence]; ++page) {
      call.check_range("block_tables", table[sequence * block_tables.size(1) + page], 0, cache.size(0) - 1);
    }
  }
}

attention::PageTable page_table(const Tensor& cache, const Tensor& block_tables) {
  const int words = block_tables.element_bytes() / 4;
  return {block_tables.data<uint32_t>(), block_tables.stride(0) * words, block_tables.stride(1) * words,
          static_cast<uint32_t>(std::clamp<int64_t>(cache.size(0) - 1, 0, UINT32_MAX)), Divisor(cache.size(1))};
}

latent::RowsView rows_of(const Tensor& tensor) {
  return {tensor.data<char>(), tensor.stride(0) * 2, tensor.stride(1) * 2};
}

void latent_attention(const Call& call, const Tensor& out, const Tensor& query, const Tensor& cache,
                      const Tensor& block_tables, const Tensor& seq_lens, int64_t max_seq_len, double scale) {
  call.check_writable("out", out);
  call.check_shape("query", query, {"B", "H", "R + P"});
  call.check_matrix_dtype("query", query);
  const int64_t sequences = query.size(0), heads = query.size(1), width = query.size(2);
  call.check_limit("query", sequences, "sequences", latent::kMaxSequences);
  call.check_limit("query", heads, "heads", latent::kMaxHeads);
  call.check_shape("out", out, {sequences, heads, "R"});
  call.check_dtype("out", out, {query.dtype()});
  check_widths(call, width, out.size(2));
  call.check_shape("cache", cache, {"blocks", "block_size", width});
  call.check_dtype("cache", cache, {query.dtype()});
  check_between(call, "cache", "block size", cache.size(1), 1, kMaxCount);
  call.check_index("block_tables", block_tables);
  call.check_shape("block_tables", block_tables, {sequences, "pages"});
  check_index_list(call, "seq_lens", seq_lens, sequences);
  if (max_seq_len < 0) call.refuse("max_seq_len", "value " + std::to_string(max_seq_len), "0 or more");
  call.check_float32("scale", scale);
  const int64_t capacity = std::min(block_tables.size(1), kMaxCount) * cache.size(1);
  const int64_t max_keys = std::min({max_seq_len, capacity, kMaxCount});
  check_lengths_and_pages(call, cache, block_tables, seq_lens, max_keys);
  if (out.numel() == 0) return;

  // The kernels move rows 16 bytes at a time.
  if (!cache.has_aligned_rows()) call.warn_of_copy("cache", cache);
  const Tensor rows = cache.has_aligned_rows() ? cache : call.contiguous_copy(cache);
  const Tensor queries = query.has_aligned_rows() ? query : call.contiguous_copy(query);
  const Tensor result = out.has_aligned_rows() ? out : call.empty(out.shape(), out.dtype());
  latent::Params params{};
  params.dtype = query.dtype();
  params.query = rows_of(queries);
  params.out = rows_of(result);
  params.cache = rows_of(rows);
  params.pages = page_table(cache, block_tables);
  params.lengths = seq_lens.indices();
  params.sequences = sequences;
  params.heads = heads;
  params.width = width;
  params.rank = out.size(2);
  params.max_keys = cache.size(0) == 0 ? 0 : max_keys;
  params.factor = std::clamp(scale * M_LOG2E, -0x1p126, 0x1p126);
  std::optional<Tensor> scratch;
  latent::run(params, call.stream, [&](int64_t bytes) { return scratch.emplace(call.scratch(bytes)).data(); });
  if (result.data() != out.data()) out.copy_from(result);
}

const CudaOp<latent_attention> latent_attention_op("latent_attention");

}  // namespace
}  // namespace ex
