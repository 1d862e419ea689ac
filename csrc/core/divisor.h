// Division by a run-time constant, as a multiplication and a shift.
#pragma once

#include "core/types.h"

namespace ex {

struct Divisor {
  Divisor() = default;
  explicit Divisor(int divisor) : value(divisor) {
    while (int64_t{1} << shift < divisor) ++shift;
    multiplier = static_cast<uint32_t>(ceil_div(int64_t{1} << (31 + shift), divisor));
  }

#ifdef EX_DEVICE
  // Both are exact for every n from 0 to INT_MAX.
  EX_DEVICE int quotient(int n) const { return __umulhi(2u * n, multiplier) >> shift; }
  EX_DEVICE int remainder(int n) const { return n - quotient(n) * value; }
#endif

  int value = 1;
  uint32_t multiplier = 1u << 31;
  int shift = 0;
};

}  // namespace ex
