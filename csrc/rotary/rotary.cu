// Rotary embedding, in place. A thread turns kPairs pairs of one head, held in two vectors: 16 bytes each where the
// layout allows it, and else one element.
#include "core/vector.cuh"
#include "ptx/arch.cuh"
#include "rotary/rotary.h"
#include "runtime/token_grid.cuh"

namespace ex {
namespace {

struct NoSections {};

template <typename C, int kPairs>
struct Angles {
  Vector<C, kPairs> cos, sin;
  bool known;
};

// A bad position reads row 0 and stores nothing. Leaving at once would make the heads' loads wait for it.
template <typename C, int kPairs>
EX_DEVICE Angles<C, kPairs> load_angles(const RotaryParams& p, int64_t position, unsigned pair) {
  Angles<C, kPairs> angles;
  angles.known = position >= 0 && position < p.cos_sin_rows;
  const C* row = static_cast<const C*>(p.cos_sin.data) + (angles.known ? position : 0) * p.cos_sin_row_stride;
  angles.cos.load(row + pair * p.cos_sin.stride);
  angles.sin.load(row + (pair + p.pairs) * p.cos_sin.stride);
  return angles;
}

template <typename C, int kPairs>
EX_DEVICE Angles<C, kPairs> token_angles(const RotaryParams& p, IndexView positions, unsigned token, unsigned pair,
                                         NoSections) {
  return load_angles<C, kPairs>(p, positions[token], pair);
}

// Whole vectors of all three rows cost fewer loads than one element at a time.
template <typename C, int kPairs>
EX_DEVICE Angles<float, kPairs> token_angles(const RotaryParams& p, IndexView positions, unsigned token, unsigned pair,
                                             const RotarySections& sections) {
  const int64_t time_at = positions[token], height_at = positions.shifted(sections.axis_stride)[token];
  const int64_t width_at = positions.shifted(2 * sections.axis_stride)[token];
  const auto time = load_angles<C, kPairs>(p, time_at, pair), height = load_angles<C, kPairs>(p, height_at, pair);
  const auto width = load_angles<C, kPairs>(p, width_at, pair);
  const auto choose = [&](int i, float of_time, float of_height, float of_width) {
    const unsigned own = pair + i;
    if (sections.interleaved) {
      if (own % 3 == 1 && own / 3 < sections.height_pairs) return of_height;
      return own % 3 == 2 && own / 3 < sections.width_pairs ? of_width : of_time;
    }
    return own < sections.time_pairs ? of_time : own < p.pairs - sections.width_pairs ? of_height : of_width;
  };
  Angles<float, kPairs> angles;
  angles.known = time.known && height.known && width.known;
  angles.cos.fill([&](int i) { return choose(i, time.cos[i], height.cos[i], width.cos[i]); });
  angles.sin.fill([&](int i) { return choose(i, time.sin[i], height.sin[i], width.sin[i]); });
  return angles;
}

// T is the type of the heads, and C of the cosines and sines.
template <typename T, typename C, int kPairs, typename Sections>
__global__ void rotate_heads(const RotaryParams p, const Sections sections) {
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
  const IndexView positions = p.positions.shifted(outer * p.positions_outer_stride);
  const auto angles = token_angles<C, kPairs>(p, positions, inner, pair, sections);

  float values[2 * kPairs];  // the two vectors, end to end
#pragma unroll
  for (int i = 0; i < kPairs; ++i) values[i] = low[i], values[i + kPairs] = high[i];
  const auto turn = [&](int i, float& x, float& y) {
    const float turned_x = fmaf(x, angles.cos[i], -y * angles.sin[i]);
    y = fmaf(y, angles.cos[i], x * angles.sin[i]);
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
  if (angles.known) {
    low.store(first);
    high.store(second);
  }
}

template <typename Sections>
void launch_for_dtypes(const RotaryParams& p, const Stream& stream, const Sections& sections) {
  dispatch_float(p.dtype, [&](auto zero) {
    dispatch_float(p.cos_sin.dtype, [&](auto angle) {
      using T = decltype(zero);
      using C = decltype(angle);
      constexpr int kWide = kVectorSize<T>;
      const bool wide = p.aligned && p.pairs % kWide == 0;
      const int pieces = (p.query_heads + p.key_heads) * (p.pairs / (wide ? kWide : 1));
      const auto kernel = wide ? rotate_heads<T, C, kWide, Sections> : rotate_heads<T, C, 1, Sections>;
      launch(kernel, token_grid(p.tokens, pieces), stream, p, sections);
    });
  });
}

}  // namespace

void launch_rotary(const RotaryParams& params, const Stream& stream) {
  launch_for_dtypes(params, stream, NoSections{});
}

void launch_rotary(const RotaryParams& params, const RotarySections& sections, const Stream& stream) {
  launch_for_dtypes(params, stream, sections);
}

}  // namespace ex
