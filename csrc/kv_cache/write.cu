// Copies each token's keys and values to its slot in a paged cache.
#include "kv_cache/write.h"
#include "ptx/arch.cuh"
#include "runtime/token_grid.cuh"

namespace ex {
namespace {

// A thread moves one Piece of a key and of its value: 16 bytes where the layout allows it, and else one Element.
template <typename Element, typename Piece>
__global__ void write_cache(const CacheWriteParams p) {
  constexpr int kSize = sizeof(Piece) / sizeof(Element);
  const unsigned token = own_token(), head_pieces = p.head_size / kSize;
  const unsigned head = own_piece() / head_pieces, column = own_piece() % head_pieces * kSize;
  const auto piece_of = [&](const HeadsView& view, int64_t outer, int64_t inner) {
    return reinterpret_cast<Piece*>(view.head<Element>(outer, head, inner) + column * view.column_stride);
  };
  ptx::begin_kernel();
  if (token >= p.tokens || head >= p.heads) return;

  const bool has_value = p.value.rows.data != nullptr;
  const Piece key = *piece_of(p.key.rows, token, 0);
  const Piece value = has_value ? *piece_of(p.value.rows, token, 0) : Piece{};
  const int64_t slot = p.slots[token];
  if (slot < 0 || slot >= p.capacity) return;
  const int64_t block = slot / p.block_size, row = slot % p.block_size;
  *piece_of(p.key.cache, block, row) = key;
  if (has_value) *piece_of(p.value.cache, block, row) = value;
}

template <typename Element>
void launch_typed(const CacheWriteParams& p, const Stream& stream) {
  constexpr int kWide = sizeof(uint4) / sizeof(Element);
  const bool wide = p.aligned && p.head_size % kWide == 0;
  const LaunchShape shape = token_grid(p.tokens, p.heads * (p.head_size / (wide ? kWide : 1)));
  launch(wide ? write_cache<Element, uint4> : write_cache<Element, Element>, shape, stream, p);
}

}  // namespace

void launch_cache_write(const CacheWriteParams& p, const Stream& stream) {
  if (p.element_bytes == 2) return launch_typed<uint16_t>(p, stream);
  launch_typed<uint32_t>(p, stream);
}

}  // namespace ex
