// The check of slots that the ops which write a KV cache share.
#pragma once

#include "bindings/torch/call.h"

namespace ex {

// Under EX_KERNELS_CHECK=1, refuses a slot past the cache.
inline void check_slot_values(const Call& call, const Tensor& slot_mapping, int64_t capacity) {
  if (!call.checks_values()) return;
  for (const int64_t slot : call.read_values(slot_mapping)) {
    if (slot < capacity) continue;
    call.refuse("slot_mapping", "value " + std::to_string(slot), "less than " + std::to_string(capacity));
  }
}

}  // namespace ex
