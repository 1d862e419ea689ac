// rotary_and_cache. The checks follow those of ex_kernels/rotary_cache.py.
#include "fused/rotary_cache.h"

#include "bindings/ops/cache_checks.h"
#include "bindings/ops/cache_values.h"
#include "bindings/ops/norm_checks.h"
#include "bindings/ops/operands.h"
#include "bindings/ops/rotary_checks.h"
#include "bindings/torch/register.h"

namespace ex {
namespace {

using Params = RotaryCacheParams;
using Optional = std::optional<Tensor>;

void check_heads(const Call& call, const Tensor& query, const Tensor& key, const Tensor& value) {
  call.check_float("query", query);
  call.check_shape("query", query, {"T", "Hq", "D"});
  call.check_limit("query", query.size(0), "tokens");
  check_between(call, "query", "head size", query.size(2), 1, Params::kMaxHeadSize);
  call.check_limit("query", query.size(1) * query.size(2), "columns", kMaxTokenColumns);
  call.check_writable("query", query);
  call.check_dtype("key", key, {query.dtype()});
  call.check_shape("key", key, {query.size(0), "Hkv", query.size(2)});
  call.check_limit("key", key.size(1) * key.size(2), "columns", kMaxTokenColumns);
  call.check_writable("key", key);
  call.check_dtype("value", value, {query.dtype()});
  check_values_shape(call, "value", value, key, 1);
}

void check_weight(const Call& call, const char* name, const Optional& weight, int64_t head_size, double eps) {
  if (weight) {
    call.check_float(name, *weight);
    call.check_shape(name, *weight, {head_size});
  }
  check_eps(call, eps);
}

void check_caches(const Call& call, const Tensor& key, const Tensor& value, const Optional& key_cache,
                  const Optional& value_cache, const Optional& slot_mapping) {
  if (!key_cache && !value_cache && !slot_mapping) return;
  if (!key_cache || !value_cache || !slot_mapping) {
    const char* missing = !key_cache ? "key_cache" : !value_cache ? "value_cache" : "slot_mapping";
    call.refuse(missing, "value None", "a tensor, as the caches and slot_mapping go together");
  }
  call.check_dtype("key_cache", *key_cache, {key.dtype(), DType::kFloat8});
  call.check_shape("key_cache", *key_cache, {"blocks", key.size(1), "block_size", key.size(2)});
  call.check_limit("key_cache", key_cache->size(0) * key_cache->size(2), "slots");
  call.check_writable("key_cache", *key_cache);
  call.check_dtype("value_cache", *value_cache, {key_cache->dtype()});
  call.check_shape("value_cache", *value_cache, {key_cache->size(0), key.size(1), key_cache->size(2), value.size(2)});
  call.check_writable("value_cache", *value_cache);
  check_index_list(call, "slot_mapping", *slot_mapping, key.size(0));
}

Params::Heads heads_of(const Tensor& rows, const Optional& weight, const Optional& cache, int64_t pairs, float scale) {
  Params::Heads heads;
  heads.rows = {rows.data(), rows.stride(0), rows.stride(1), 0, rows.stride(2)};
  if (cache) heads.cache = {cache->data(), cache->stride(0), cache->stride(1), cache->stride(2), cache->stride(3)};
  if (weight) heads.weight = weight->floats();
  heads.count = static_cast<int>(rows.size(1));
  heads.size = static_cast<int>(rows.size(2));
  heads.pairs = static_cast<int>(pairs);
  heads.scale = scale;
  return heads;
}

void rotary_and_cache(const Call& call, const Tensor& query, const Tensor& key, const Tensor& value,
                      const Tensor& positions, const Optional& cos_sin_cache, bool is_neox,
                      const Optional& query_weight, const Optional& key_weight, double eps, double weight_offset,
                      const Optional& key_cache, const Optional& value_cache, const Optional& slot_mapping,
                      double k_scale, double v_scale) {
  check_heads(call, query, key, value);
  const int64_t tokens = query.size(0), head_size = query.size(2);
  check_index_list(call, "positions", positions, tokens);
  if (cos_sin_cache) {
    check_cos_sin_cache(call, *cos_sin_cache, head_size);
    call.check_limit("cos_sin_cache", cos_sin_cache->size(0), "rows");
  }
  check_weight(call, "query_weight", query_weight, head_size, eps);
  check_weight(call, "key_weight", key_weight, head_size, eps);
  call.check_float32("weight_offset", weight_offset);
  check_caches(call, key, value, key_cache, value_cache, slot_mapping);
  const float key_scale = checked_cache_scale(call, "k_scale", k_scale, key_cache ? *key_cache : key);
  const float value_scale = checked_cache_scale(call, "v_scale", v_scale, key_cache ? *key_cache : key);

  Params params;
  if (cos_sin_cache) {
    call.check_values("positions", positions, 0, cos_sin_cache->size(0) - 1);
    params.cos_sin = cos_sin_cache->floats();
    params.cos_sin_row_stride = cos_sin_cache->stride(0);
    params.cos_sin_rows = static_cast<int>(cos_sin_cache->size(0));
  }
  if (key_cache) {
    params.capacity = static_cast<int>(key_cache->size(0) * key_cache->size(2));
    check_slot_values(call, *slot_mapping, params.capacity);
    params.slots = slot_mapping->indices();
    if (params.capacity > 0) params.block_size = Divisor(static_cast<int>(key_cache->size(2)));
    params.narrows = key_cache->dtype() == DType::kFloat8;
    params.heads[Params::kValue] = heads_of(value, {}, value_cache, 0, value_scale);
  }
  const int64_t pairs = cos_sin_cache ? cos_sin_cache->size(1) / 2 : 0;
  params.heads[Params::kQuery] = heads_of(query, query_weight, {}, pairs, 1);
  params.heads[Params::kKey] = heads_of(key, key_weight, key_cache, pairs, key_scale);
  params.positions = positions.indices();
  params.tokens = static_cast<int>(tokens);
  params.inverse_size = 1.0 / head_size;
  params.eps = eps;
  params.weight_offset = weight_offset;
  params.dtype = query.dtype();
  params.neox = is_neox;
  params.normalises = query_weight || key_weight;
  params.aligned = query.has_aligned_rows() && key.has_aligned_rows() && (!key_cache || value.has_aligned_rows());
  for (const Optional* tensor : {&cos_sin_cache, &query_weight, &key_weight, &key_cache, &value_cache}) {
    params.aligned = params.aligned && (!*tensor || (*tensor)->has_aligned_rows());
  }
  launch_rotary_and_cache(params, call.stream);
}

const CudaOp<rotary_and_cache> rotary_and_cache_op("rotary_and_cache");

}  // namespace
}  // namespace ex
