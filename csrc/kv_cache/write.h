// Writes to the paged KV cache.
#pragma once

#include "core/heads_view.h"
#include "runtime/device.h"

namespace ex {

struct CacheWriteParams {
  struct Copy {
    HeadsView rows;  // tokens are the outer level
    HeadsView cache;
    int head_size = 0;
    float scale = 1;  // an 8-bit cache holds the rows divided by it
  };
  Copy key;
  Copy value;  // may be narrower than the key, or of head size 0
  IndexView slots;
  int64_t capacity = 0;  // in slots
  int64_t block_size = 1;
  int tokens = 0;
  int heads = 0;
  DType dtype = DType::kFloat16;  // of the rows
  bool narrows = false;           // the caches are E4M3
  bool aligned = false;           // every head is dense and starts on a 16-byte boundary
};

void launch_cache_write(const CacheWriteParams& params, const Stream& stream);

}  // namespace ex
