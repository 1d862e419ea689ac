// Finds a block's sequence from values on the device, and stays within bounds whatever they are.
#pragma once

#include "core/lanes.cuh"
#include "linear_attention/sequences.h"

namespace ex::linear_attention {

// Some rows of one sequence.
struct alignas(16) Span {
  int begin, end;
  int slot;   // -1 for padding
  int first;  // the sequence's own first row

  EX_DEVICE int length() const { return end - begin; }
};

EX_DEVICE Span whole_sequence(const Sequences& batch, int index) {
  const int begin = batch.offsets.clamped(index, 0, batch.tokens);
  const int end = batch.offsets.clamped(index + 1, 0, batch.tokens);
  return {begin, max(begin, end), batch.state_ids.in_range(index, batch.slots), begin};
}

// Sequences are cut into tiles of `rows`. Those of sequence i are numbered from begin / rows + i, which needs no prefix
// sum and leaves at most one number unused for each sequence.
inline int tile_count(const Sequences& batch, int rows) { return batch.tokens / rows + batch.count; }

// From the tile's first row to the end of its sequence; empty for an unused number. By a whole warp.
template <int kRows>
EX_DEVICE Span rest_from_tile(const Sequences& batch, int tile) {
  int index = 0;
  for (int left = batch.count; left > 1;) {
    const int step = ceil_div(left, kWarpSize), probe = index + lane_index() * step;
    const bool started = probe < index + left && batch.offsets.clamped(probe, 0, batch.tokens) / kRows + probe <= tile;
    const int passed = max(__popc(lanes_where(started)) - 1, 0) * step;
    index += passed;
    left = min(step, left - passed);
  }
  Span span = whole_sequence(batch, index);
  const int own = tile - index - span.begin / kRows;
  span.begin = own >= 0 && own < ceil_div(span.length(), kRows) ? span.begin + own * kRows : span.end;
  return span;
}

}  // namespace ex::linear_attention
