// Writes to the paged KV cache.
#pragma once

#include "core/heads_view.h"
#include "runtime/device.h"

namespace ex {

struct CacheWriteParams {
  struct Copy {
    HeadsView rows;  // tokens are the outer level
    HeadsView cache;
  };
  Copy key;
  Copy value;  // may have no data
  IndexView slots;
  int64_t capacity = 0;  // in slots
  int64_t block_size = 1;
  int tokens = 0;
  int heads = 0;
  int head_size = 0;
  int element_bytes = 0;
  bool aligned = false;  // every head is dense and starts on a 16-byte boundary
};

void launch_cache_write(const CacheWriteParams& params, const Stream& stream);

}  // namespace ex
