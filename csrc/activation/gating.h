#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/types.h"

namespace ex {

// How a gate value g and an up value u become one: act(min(g, limit)) * (clamp(u, -limit, limit) + up_offset).
// With kReluSquared there is no gate: a value u becomes max(u, 0)^2.
struct Gating {
  enum Kind { kNone, kReluSquared, kSilu, kGelu, kGeluTanh } kind = kNone;
  float alpha = 1.0f;  // kSilu is g * sigmoid(alpha * g)
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0.0f;

  // Whether the weights have gate rows.
  EX_HOST_DEVICE explicit operator bool() const { return kind > kReluSquared; }
  // With an alpha of at least 1, no activation's negative tail passes -1.
  bool stays_below(float bound) const {
    return alpha >= 1 && std::max(limit, 1.0f) * (limit + std::abs(up_offset)) < bound;
  }
  EX_HOST_DEVICE bool is_swiglu() const {
    return kind == kSilu && alpha == 1.0f && up_offset == 0.0f && limit > std::numeric_limits<float>::max();
  }
};

}  // namespace ex
