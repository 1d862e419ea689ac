// What the ops that write and read a KV cache check alike. ex_kernels/cache.py has the same checks.
#pragma once

#include <algorithm>
#include <cfloat>

#include "bindings/torch/call.h"

namespace ex {

// `values` has the shape of `keys`, or shorter rows that are a multiple of `multiple` long.
inline void check_values_shape(const Call& call, const char* name, const Tensor& values, const Tensor& keys,
                               int multiple) {
  Shape shape = keys.shape();
  if (values.dim() == keys.dim()) {
    const int64_t size = values.size(-1);
    if (size >= 1 && size < shape.back() && size % multiple == 0) shape.back() = size;
  }
  if (values.shape() != shape) call.refuse(name, "shape " + to_text(values.shape()), "shape " + to_text(shape));
}

// Returns the scale as the kernels use it.
inline float checked_cache_scale(const Call& call, const char* name, double scale, const Tensor& cache) {
  call.check_float32(name, scale);
  if (scale <= 0) call.refuse(name, value_text(scale), "a positive value");
  if (scale != 1 && cache.dtype() != DType::kFloat8) {
    call.refuse(name, value_text(scale), "1 for a " + cache.dtype_name() + " cache");
  }
  return std::max<float>(scale, FLT_MIN);
}

}  // namespace ex
