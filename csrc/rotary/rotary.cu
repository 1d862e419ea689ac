// Rotary embedding, in place. A thread turns kPairs pairs of one head, held in two vectors: 16 bytes each where the
// layout allows it, and else one element.
#include "core/vector.cuh"
#include "ptx/arch.cuh"
#include "rotary/rotary.h"
#include "runtime/token_grid.cuh"

namespace ex {
namespace {

// T is the type of the heads, and C of the cosines and sines.
template <typename T, typename C, int kPairs>
__global__ void rotate_heads(const RotaryParams p) {
  const unsigned token = own_token(), outer = token / p.inner_tokens, inner = token % p.inner_tokens;
  const unsigned head_pieces = p.pairs / kPairs;
  const unsigned head = own_piece() / head_pieces, pair = own_piece() % head_pieces * kPairs;
  const bool is_query = head < p.query_heads;
  T* row = is_query ? p.query.head<T>(outer, head, inner) : p.key.head<T>(outer, head - p.query_heads, inner);
  const int64_t stride = kPairs > 1 ? 1 : is_query ? p.query.column_stride : p.key.column_stride;
  T* first = row + (p.neox ? pair : 2 * pair) * stride;
  T* second = first + (p.neox ? p.pairs : kPairs) * stride;
  ptx::begin_kernel();
  if (token >= p.tokens || head >= p.query_heads + p.key_heads) return;

  Vector<T, kPairs> low, high;
  low.load(first);
  high.load(second);
  // A bad position reads row 0 and stores nothing. Leaving at once would make the loads above wait for it.
  const int64_t position = p.positions.shifted(outer * p.positions_outer_stride)[inner];
  const bool known = position >= 0 && position < p.cos_sin_rows;
  const C* angles = static_cast<const C*>(p.cos_sin.data) + (known ? position : 0) * p.cos_sin_row_stride;
  Vector<C, kPairs> cos, sin;
  cos.load(angles + pair * p.cos_sin.stride);
  sin.load(angles + (pair + p.pairs) * p.cos_sin.stride);

  float values[2 * kPairs];  // the two vectors, end to end
#pragma unroll
  for (int i = 0; i < kPairs; ++i) values[i] = low[i], values[i + kPairs] = high[i];
  const auto turn = [&](int i, float& x, float& y) {
    const float turned_x = fmaf(x, cos[i], -y * sin[i]);
    y = fmaf(y, cos[i], x * sin[i]);
    x = turned_x;
  };
  if (p.neox) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) turn(i, values[i], values[i + kPairs]);
  } else {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) turn(i, values[2 * i], values[2 * i + 1]);
  }
  low.fill([&](int i) { return values[i]; });
  high.fill([&](int i) { return values[i + kPairs]; });
  if (known) {
    low.store(first);
    high.store(second);
  }
}

}  // namespace

void launch_rotary(const RotaryParams& p, const Stream& stream) {
  dispatch_float(p.dtype, [&](auto zero) {
    dispatch_float(p.cos_sin.dtype, [&](auto angle) {
      using T = decltype(zero);
      using C = decltype(angle);
      constexpr int kWide = kVectorSize<T>;
      const bool wide = p.aligned && p.pairs % kWide == 0;
      const int pieces = (p.query_heads + p.key_heads) * (p.pairs / (wide ? kWide : 1));
      launch(wide ? rotate_heads<T, C, kWide> : rotate_heads<T, C, 1>, token_grid(p.tokens, pieces), stream, p);
    });
  });
}

}  // namespace ex
