#pragma once

#include "core/numeric.cuh"

namespace ex::portable {

// Rounds `value` to the dtype, and writes it `offset` elements into `data`.
EX_DEVICE void store_float(void* data, DType dtype, int64_t offset, float value) {
  with_float_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    static_cast<T*>(data)[offset] = from_float<T>(value);
  });
}

}  // namespace ex::portable
