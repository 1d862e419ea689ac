// reshape_and_cache and write_cache.
#include "bindings/ops/cache_checks.h"
#include "bindings/ops/cache_values.h"
#include "bindings/torch/register.h"
#include "kv_cache/write.h"

namespace ex {
namespace {

CacheWriteParams::Copy copy_of(const Tensor& rows, const Tensor& cache) {
  return {{rows.data(), rows.stride(0), rows.stride(1), 0, rows.stride(2)},
          {cache.data(), cache.stride(0), cache.stride(1), cache.stride(2), cache.stride(3)},
          static_cast<int>(rows.size(2))};
}

// Checks the first tensor, its cache and the slots.
CacheWriteParams plan(const Call& call, const char* rows_name, const Tensor& rows, const char* cache_name,
                      const Tensor& cache, const Tensor& slot_mapping) {
  call.check_float(rows_name, rows);
  call.check_shape(rows_name, rows, {"T", "Hkv", "D"});
  call.check_limit(rows_name, rows.size(0), "tokens");
  call.check_limit(rows_name, rows.size(1) * rows.size(2), "columns", kMaxTokenColumns);
  call.check_dtype(cache_name, cache, {rows.dtype(), DType::kFloat8});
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
  params.dtype = rows.dtype();
  params.narrows = cache.dtype() == DType::kFloat8;
  params.aligned = rows.has_aligned_rows() && cache.has_aligned_rows();
  return params;
}

void write(const Call& call, const CacheWriteParams& params, const Tensor& slot_mapping) {
  check_slot_values(call, slot_mapping, params.capacity);
  if (params.capacity && params.heads && params.key.head_size) launch_cache_write(params, call.stream);
}

void write_cache(const Call& call, const Tensor& rows, const Tensor& cache, const Tensor& slot_mapping, double scale) {
  CacheWriteParams params = plan(call, "rows", rows, "cache", cache, slot_mapping);
  params.key.scale = checked_cache_scale(call, "scale", scale, cache);
  write(call, params, slot_mapping);
}

void reshape_and_cache(const Call& call, const Tensor& key, const Tensor& value, const Tensor& key_cache,
                       const Tensor& value_cache, const Tensor& slot_mapping, double k_scale, double v_scale) {
  CacheWriteParams params = plan(call, "key", key, "key_cache", key_cache, slot_mapping);
  call.check_dtype("value", value, {key.dtype()});
  check_values_shape(call, "value", value, key, 1);
  call.check_dtype("value_cache", value_cache, {key_cache.dtype()});
  call.check_shape("value_cache", value_cache, {key_cache.size(0), key.size(1), key_cache.size(2), value.size(2)});
  call.check_writable("value_cache", value_cache);
  params.value = copy_of(value, value_cache);
  params.key.scale = checked_cache_scale(call, "k_scale", k_scale, key_cache);
  params.value.scale = checked_cache_scale(call, "v_scale", v_scale, value_cache);
  params.aligned = params.aligned && value.has_aligned_rows() && value_cache.has_aligned_rows();
  write(call, params, slot_mapping);
}

const CudaOp<write_cache> write_cache_op("write_cache");
const CudaOp<reshape_and_cache> reshape_and_cache_op("reshape_and_cache");

}  // namespace
}  // namespace ex
