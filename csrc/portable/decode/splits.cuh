// How a sequence's keys are split among blocks, and where the blocks leave their results.
#pragma once

#include <algorithm>
#include <climits>

#include "portable/decode/decode.h"

namespace ex::portable::decode {

constexpr int kThreads = 128;
constexpr int kTileKeys = kThreads;
constexpr int kBlockHeads = 4;  // query heads, all of one KV head
constexpr int kMaxSplits = 64;
constexpr int kLongSplit = 2048;  // keys; a sequence with more is split even in a batch that fills the GPU

EX_HOST_DEVICE int head_tiles(const DecodeShape& p) { return ceil_div(p.heads / p.kv_heads, kBlockHeads); }

struct Splits {
  int most;   // the grid has this many for each sequence
  int usual;  // enough to fill the GPU
  // [sequences][heads][most], of rows of values that are not yet divided by their totals
  float* values;
  float2* peaks_and_totals;
};

inline Splits plan_splits(const DecodeShape& p, const Device& device) {
  constexpr int64_t kBlocksPerSm = 8, kScratchForLongSplits = 1 << 23;  // floats
  const int64_t units = std::max<int64_t>(1, int64_t{p.sequences} * p.kv_heads * head_tiles(p));
  const int64_t split_floats = std::max<int64_t>(1, int64_t{p.sequences} * p.heads * p.value_size);
  const int64_t keys = p.window_left < 0 ? p.bound : std::min<int64_t>(p.bound, p.window_left + int64_t{1});
  const int64_t usual = std::max<int64_t>(1, kBlocksPerSm * device.sm_count / units);
  const int64_t for_long = std::min(ceil_div(keys, kLongSplit), kScratchForLongSplits / split_floats);
  const int64_t limit = std::clamp<int64_t>(ceil_div(keys, kTileKeys), 1, kMaxSplits);
  return {static_cast<int>(std::min(std::max(usual, for_long), limit)), static_cast<int>(std::min(usual, limit))};
}

// The keys that a sequence's query sees, from their real number.
struct Span {
  EX_DEVICE Span(const Decode& p, const Splits& splits, int sequence) {
    end = p.blocks > 0 ? p.lengths.clamped(sequence, 0, p.bound) : 0;
    first = p.starts ? p.starts.clamped(sequence, 0, end) : 0;
    if (p.window_left >= 0) first = max(first, end - 1 - p.window_left);
    const int tiles = ceil_div(end - first, kTileKeys);
    const int wanted = min(max(splits.usual, ceil_div(end - first, kLongSplit)), splits.most);
    const int split_tiles = max(1, ceil_div(tiles, wanted));
    split_keys = split_tiles * kTileKeys;
    used_splits = ceil_div(tiles, split_tiles);
  }

  int first, end, split_keys, used_splits;
};

// What a softmax subtracts from its scores. Scores that are all -inf must give weights of zero.
EX_DEVICE float shift_of(float peak) { return peak == -INFINITY ? 0.0f : peak; }

void merge_splits(const Decode& p, const Splits& splits, const Stream& stream);

}  // namespace ex::portable::decode
