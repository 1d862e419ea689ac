// Rotary embedding of queries and keys, in place.
#pragma once

#include "core/heads_view.h"
#include "runtime/device.h"

namespace ex {

struct RotaryParams {
  HeadsView query;
  HeadsView key;
  IndexView positions;  // of the first sequence
  int64_t positions_outer_stride = 0;
  FloatView cos_sin;  // its first row
  int64_t cos_sin_row_stride = 0;
  int64_t cos_sin_rows = 0;
  DType dtype = DType::kOther;
  int tokens = 0;
  int inner_tokens = 1;
  int query_heads = 0;
  int key_heads = 0;
  int pairs = 0;  // in a head
  bool neox = false;
  bool aligned = false;  // every head and every row of cos_sin is dense and starts on a 16-byte boundary
};

// A token has a time, a height and a width, and each pair turns by one of them. RotaryParams::positions are the times.
struct RotarySections {
  int64_t axis_stride = 0;  // of the positions
  int time_pairs = 0, height_pairs = 0, width_pairs = 0;
  bool interleaved = false;
};

void launch_rotary(const RotaryParams& params, const Stream& stream);
void launch_rotary(const RotaryParams& params, const RotarySections& sections, const Stream& stream);

}  // namespace ex
