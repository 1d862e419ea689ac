// Copies each token's keys and values to its slot in a paged cache.
#include "kv_cache/store.cuh"
#include "kv_cache/write.h"
#include "ptx/arch.cuh"
#include "runtime/token_grid.cuh"

namespace ex {
namespace {

// A thread moves kSize elements of a key and of its value: 16 bytes where the layout allows it, and else one.
template <typename T, typename Stored, int kSize>
__global__ void write_cache(const CacheWriteParams p) {
  const unsigned token = own_token(), head_pieces = p.key.head_size / kSize;
  const unsigned head = own_piece() / head_pieces, column = own_piece() % head_pieces * kSize;
  const auto source = [&](const HeadsView& rows) { return rows.head<T>(token, head, 0) + column * rows.column_stride; };
  ptx::begin_kernel();
  if (token >= p.tokens || head >= p.heads) return;

  const bool has_value = column < p.value.head_size;
  Vector<T, kSize> key, value;
  key.load(source(p.key.rows));
  if (has_value) value.load(source(p.value.rows));
  const int64_t slot = p.slots[token];
  if (slot < 0 || slot >= p.capacity) return;
  const int64_t block = slot / p.block_size, row = slot % p.block_size;
  const auto target = [&](const HeadsView& cache) {
    return cache.head<Stored>(block, head, row) + column * cache.column_stride;
  };
  store_piece(key, p.key.scale, target(p.key.cache));
  if (has_value) store_piece(value, p.value.scale, target(p.value.cache));
}

template <typename T, typename Stored>
void launch_write(const CacheWriteParams& p, const Stream& stream) {
  constexpr int kWide = kVectorSize<T>;
  const bool wide = p.aligned && p.key.head_size % kWide == 0 && p.value.head_size % kWide == 0;
  const LaunchShape shape = token_grid(p.tokens, p.heads * (p.key.head_size / (wide ? kWide : 1)));
  launch(wide ? write_cache<T, Stored, kWide> : write_cache<T, Stored, 1>, shape, stream, p);
}

}  // namespace

void launch_cache_write(const CacheWriteParams& p, const Stream& stream) {
  if (p.narrows) return dispatch_float(p.dtype, [&](auto zero) { launch_write<decltype(zero), uint8_t>(p, stream); });
  if (p.dtype == DType::kFloat32) return launch_write<float, float>(p, stream);
  launch_write<__half, __half>(p, stream);  // only bits move, so this serves bfloat16 too
}

}  // namespace ex
