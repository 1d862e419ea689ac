// The norms of queries and keys, their rotation and the cache write, in one launch.
#pragma once

#include "core/divisor.h"
#include "core/heads_view.h"
#include "runtime/device.h"

namespace ex {

struct RotaryCacheParams {
  static constexpr int kMaxHeadSize = 512;

  enum Kind { kQuery, kKey, kValue };

  struct Heads {
    HeadsView rows;    // tokens are the outer level
    HeadsView cache;   // may be missing
    FloatView weight;  // of the norm; may be missing
    int count = 0;
    int size = 0;
    int pairs = 0;    // that turn
    float scale = 1;  // an 8-bit cache holds the rows divided by it
  };
  Heads heads[3];  // by Kind
  IndexView positions;
  FloatView cos_sin;  // its first row
  int64_t cos_sin_row_stride = 0;
  int cos_sin_rows = 0;
  IndexView slots;
  int capacity = 0;  // in slots
  Divisor block_size;
  int tokens = 0;
  float inverse_size = 0;  // of a query or key
  float eps = 0;
  float weight_offset = 0;
  DType dtype = DType::kFloat16;  // of the rows
  bool neox = false;
  bool normalises = false;  // some head has a weight
  bool narrows = false;     // the caches are E4M3
  bool aligned = false;     // every head, weight and row of cos_sin is dense and starts on a 16-byte boundary

  EX_HOST_DEVICE int head_count() const { return heads[kQuery].count + heads[kKey].count + heads[kValue].count; }
};

void launch_rotary_and_cache(const RotaryCacheParams& params, const Stream& stream);

}  // namespace ex
