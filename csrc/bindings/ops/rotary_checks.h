// What the ops that rotate heads check alike. ex_kernels/rotary.py has the same check.
#pragma once

#include "bindings/torch/call.h"

namespace ex {

inline void check_cos_sin_cache(const Call& call, const Tensor& cos_sin_cache, int64_t head_size) {
  call.check_float("cos_sin_cache", cos_sin_cache);
  call.check_shape("cos_sin_cache", cos_sin_cache, {"positions", "width"});
  if (const int64_t width = cos_sin_cache.size(1); width % 2 != 0 || width > head_size) {
    call.refuse("cos_sin_cache", "width " + std::to_string(width), "an even width up to " + std::to_string(head_size));
  }
}

}  // namespace ex
