// Descriptors for Hopper's tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "runtime/device.h"

namespace ex {

struct TensorMapDim {
  int64_t size;
  int64_t stride;  // in elements; a multiple of 16 bytes, and unused for the first dimension
  int box;         // how much of it one copy moves
};

struct TensorMapFormat {
  int element_bytes = 2;    // 1, 2 or 4
  int swizzle_bytes = 128;  // the length of a box's rows (64 or 128), or 0 for no swizzle
  bool line_pairs = false;  // a miss in L2 fetches 256 bytes, not 128
};

// Dimensions go innermost first. Reads outside the sizes give zeros.
CUtensorMap make_tensor_map(const Device& device, const void* data, std::initializer_list<TensorMapDim> dims,
                            TensorMapFormat format = {});

}  // namespace ex
