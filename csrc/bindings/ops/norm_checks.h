// What the bindings of every op with a norm check.
#pragma once

#include <cmath>

#include "bindings/torch/call.h"

namespace ex {

inline void check_eps(const Call& call, double eps) {
  if (!(eps >= 0) || std::isinf(eps)) call.refuse("eps", value_text(eps), "a finite value, 0 or more");
  call.check_float32("eps", eps);
}

}  // namespace ex
