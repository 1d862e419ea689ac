// Copies the experts that a call names into place: from a cache on the GPU, or else from a store in host memory.
#pragma once

#include "runtime/device.h"

namespace ex {

constexpr int kMaxExpertParts = 32;
constexpr int kFetchUnit = 16;  // bytes

// The three buffers are dense, and start on a unit's boundary.
struct FetchParams {
  void* out;          // for each part, [experts][its size]
  void* cache;        // [lines][units]
  const void* store;  // [experts][units]
  IndexView held;     // each line's expert
  IndexView ages;     // the calls since each line's last use
  IndexView counts;   // hits, misses
  IndexView part_sizes;
  IndexView ids;
  int experts, lines, units, parts, slots;
};

int64_t fetch_scratch_bytes(const FetchParams& params);
void fetch_experts(const FetchParams& params, void* scratch, const Stream& stream);

}  // namespace ex
