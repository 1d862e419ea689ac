// Writes to the KV cache, alone or after the heads' norms and rotation.
#include <algorithm>
#include <cfloat>

#include "fused/rotary_cache.h"
#include "kv_cache/write.h"
#include "portable/entry.h"

namespace ex::portable {
namespace {

float as_divisor(float scale) { return std::max(scale, FLT_MIN); }

// The values may be missing.
void write_caches(const Launch& call, TensorView key, TensorView value, TensorView key_cache, TensorView value_cache,
                  TensorView slots, float key_scale, float value_scale) {
  CacheWriteParams params;
  params.key = {key.heads(), key_cache.heads(), key.size(2), as_divisor(key_scale)};
  params.value = {value.heads(), value_cache.heads(), value.size(2), as_divisor(value_scale)};
  params.slots = slots.indices();
  params.block_size = key_cache.wide_size(2);
  params.capacity = key_cache.wide_size(0) * params.block_size;
  params.tokens = key.size(0);
  params.heads = key.size(1);
  params.dtype = key.dtype();
  params.narrows = key_cache.dtype() == DType::kFloat8;
  params.aligned = have_aligned_rows(key, value, key_cache, value_cache);
  launch_cache_write(params, call.stream);
}

void rotate_and_cache(const Launch& call, TensorView query, TensorView key, TensorView value, TensorView positions,
                      TensorView cos_sin, bool neox, TensorView query_weight, TensorView key_weight, float eps,
                      float weight_offset, TensorView key_cache, TensorView value_cache, TensorView slots,
                      float key_scale, float value_scale) {
  RotaryCacheParams params;
  const auto heads_of = [](TensorView rows, TensorView cache, TensorView weight, int pairs, float scale) {
    return RotaryCacheParams::Heads{rows.heads(), cache.heads(), weight.floats(),  rows.size(1),
                                    rows.size(2), pairs,         as_divisor(scale)};
  };
  if (!key_cache) value = {};  // values only go to the cache
  const int pairs = cos_sin.size(1) / 2;
  params.heads[params.kQuery] = heads_of(query, {}, query_weight, pairs, 1);
  params.heads[params.kKey] = heads_of(key, key_cache, key_weight, pairs, key_scale);
  params.heads[params.kValue] = heads_of(value, value_cache, {}, 0, value_scale);
  params.positions = positions.indices();
  params.cos_sin = cos_sin.floats();
  params.cos_sin_row_stride = cos_sin.stride(0);
  params.cos_sin_rows = cos_sin.size(0);
  params.slots = slots.indices();
  params.capacity = static_cast<int>(key_cache.wide_size(0) * key_cache.wide_size(2));
  if (params.capacity > 0) params.block_size = Divisor(key_cache.size(2));
  params.tokens = query.size(0);
  params.inverse_size = 1.0 / query.size(2);
  params.eps = eps;
  params.weight_offset = weight_offset;
  params.dtype = query.dtype();
  params.neox = neox;
  params.normalises = query_weight || key_weight;
  params.narrows = key_cache.dtype() == DType::kFloat8;
  params.aligned = have_aligned_rows(query, key, value, cos_sin, query_weight, key_weight, key_cache, value_cache);
  launch_rotary_and_cache(params, call.stream);
}

}  // namespace

EX_PORTABLE_ENTRY(write_caches)
EX_PORTABLE_ENTRY(rotate_and_cache)

}  // namespace ex::portable
