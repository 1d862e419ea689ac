// What the host needs to know about a KV cache's elements. cache.cuh has the policies.
#pragma once

#include "core/types.h"

namespace ex {

// The value of a cached element that the attention kernels read as 1, when they multiply in `dtype`.
constexpr double cache_unit(DType cache_dtype, DType dtype) {
  return cache_dtype == DType::kFloat8 && dtype == DType::kFloat16 ? 256 : 1;
}

}  // namespace ex
