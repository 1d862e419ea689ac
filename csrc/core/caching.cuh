// Loads and stores with a hint for the caches, where the GPU takes one.
#pragma once

#include "core/types.h"

namespace ex {

#ifdef EX_PORTABLE
EX_DEVICE uint4 load_past_l1(const uint4* source) { return *source; }
EX_DEVICE void store_past_l1(uint4* target, uint4 value) { *target = value; }
EX_DEVICE uint4 load_evict_first(const uint4* source) { return *source; }
EX_DEVICE void store_evict_first(uint4* target, uint4 value) { *target = value; }

template <typename T>
EX_DEVICE void store_write_back(T* target, T value) {
  *target = value;
}
#else
EX_DEVICE uint4 load_past_l1(const uint4* source) { return __ldcg(source); }
EX_DEVICE void store_past_l1(uint4* target, uint4 value) { __stcg(target, value); }
EX_DEVICE uint4 load_evict_first(const uint4* source) { return __ldcs(source); }
EX_DEVICE void store_evict_first(uint4* target, uint4 value) { __stcs(target, value); }

template <typename T>
EX_DEVICE void store_write_back(T* target, T value) {
  __stwb(target, value);
}
#endif

}  // namespace ex
