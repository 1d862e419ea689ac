// Gated activations, in fp32.
#pragma once

#include "activation/gating.h"
#include "core/numeric.cuh"
#include "ptx/arch.cuh"

namespace ex {

// Through exp and not tanh.approx, whose absolute error would swamp the small values of the negative tail.
EX_DEVICE float sigmoid(float x) { return ptx::reciprocal_approx(1.0f + ptx::exp2_approx(-kLog2E * x)); }

EX_DEVICE float swiglu(float gate, float up) { return gate * sigmoid(gate) * up; }

EX_DEVICE float apply_gating(const Gating& gating, float gate, float up) {
  // Comparisons, because fminf would turn a NaN into the limit.
  gate = gate > gating.limit ? gating.limit : gate;
  up = (fabsf(up) > gating.limit ? copysignf(gating.limit, up) : up) + gating.up_offset;
  if (gating.kind == Gating::kGelu) return 0.5f * gate * (1.0f + erff(gate * 0.70710678f)) * up;
  // (1 + tanh(z)) / 2 is sigmoid(2z).
  const float slope = gating.kind == Gating::kGeluTanh ? 1.59576912f + 0.07135482f * gate * gate : gating.alpha;
  return gate * sigmoid(slope * gate) * up;
}

template <int kCount>
EX_DEVICE void apply_relu_squared(float* values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = values[i] < 0 ? 0.0f : values[i] * values[i];  // a NaN stays one
}

// Leaves the results in `gate`. The common case is tested once, outside the loop.
template <int kCount>
EX_DEVICE void apply_gating(const Gating& gating, float* gate, const float* up) {
  if (__builtin_expect(gating.is_swiglu(), 1)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) gate[i] = swiglu(gate[i], up[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) gate[i] = apply_gating(gating, gate[i], up[i]);
  }
}

}  // namespace ex
