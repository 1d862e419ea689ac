// reshape_and_cache and write_cache.
#include "bindings/torch/register.h"
#include "kv_cache/write.h"

namespace ex {
namespace {

CacheWriteParams::Copy copy_of(const Tensor& rows, const Tensor& cache) {
  return {{rows.data(), rows.stride(0), rows.stride(1), 0, rows.stride(2)},
          {cache.data(), cache.stride(0), cache.stride(1), cache.stride(2), cache.stride(3)}};
}

// Checks the first tensor, its cache and the slots.
CacheWriteParams plan(const Call& call, const char* rows_name, const Tensor& rows, const char* cache_name,
                      const Tensor& cache, const Tensor& slot_mapping) {
  call.check_float(rows_name, rows);
  call.check_shape(rows_name, rows, {"T", "Hkv", "D"});
  call.check_limit(rows_name, rows.size(0), "tokens");
  call.check_limit(rows_name, rows.size(1) * rows.size(2), "columns", kMaxTokenColumns);
  call.check_dtype(cache_name, cache, {rows.dtype()});
  call.check_shape(cache_name, cache, {"blocks", rows.size(1), "block_size", rows.size(2)});
  call.check_writable(cache_name, cache);
  call.check_index("slot_mapping", slot_mapping);
  call.check_shape("slot_mapping", slot_mapping, {rows.size(0)});
  CacheWriteParams params;
  params.key = copy_of(rows, cache);
  params.slots = slot_mapping.indices();
  params.capacity = cache.size(0) * cache.size(2);
  params.block_size = cache.size(2);
  params.tokens = rows.size(0);
  params.heads = rows.size(1);
  params.head_size = rows.size(2);
  params.element_bytes = rows.element_bytes();
  params.aligned = rows.has_aligned_rows() && cache.has_aligned_rows();
  return params;
}

void write(const Call& call, const CacheWriteParams& params, const Tensor& slot_mapping) {
  if (call.checks_values()) {
    for (const int64_t slot : call.read_values(slot_mapping)) {
      if (slot < params.capacity) continue;
      call.refuse("slot_mapping", "value " + std::to_string(slot), "less than " + std::to_string(params.capacity));
    }
  }
  if (params.capacity && params.heads && params.head_size) launch_cache_write(params, call.stream);
}

void write_cache(const Call& call, const Tensor& rows, const Tensor& cache, const Tensor& slot_mapping) {
  write(call, plan(call, "rows", rows, "cache", cache, slot_mapping), slot_mapping);
}

void reshape_and_cache(const Call& call, const Tensor& key, const Tensor& value, const Tensor& key_cache,
                       const Tensor& value_cache, const Tensor& slot_mapping) {
  CacheWriteParams params = plan(call, "key", key, "key_cache", key_cache, slot_mapping);
  call.check_dtype("value", value, {key.dtype()});
  call.check_shape("value", value, {key.size(0), key.size(1), key.size(2)});
  call.check_dtype("value_cache", value_cache, {key.dtype()});
  call.check_shape("value_cache", value_cache, {key_cache.size(0), key.size(1), key_cache.size(2), key.size(2)});
  call.check_writable("value_cache", value_cache);
  params.value = copy_of(value, value_cache);
  params.aligned = params.aligned && value.has_aligned_rows() && value_cache.has_aligned_rows();
  write(call, params, slot_mapping);
}

const CudaOp<write_cache> write_cache_op("write_cache");
const CudaOp<reshape_and_cache> reshape_and_cache_op("reshape_and_cache");

}  // namespace
}  // namespace ex
