// The gates of a gated delta net, from its projections a and b.
#pragma once

#include "activation/gating.cuh"
#include "linear_attention/delta_rule.h"

namespace ex::linear_attention {

struct alignas(8) TokenGates {
  float log_decay, beta;
};

EX_DEVICE float load_gate(const Gates& gates, int64_t token, int head) {
  return load_float(gates.heads, token * gates.token_stride, head);
}

// Shorter than log1pf. The fast logarithm's error is absolute, so the slow decays of a long memory take a series.
EX_DEVICE float softplus(float x) {
  const float e = ptx::exp2_approx(-kLog2E * fabsf(x));
  const float series = e * (1.0f - e * (1.0f / 2 - e * (1.0f / 3 - e * (1.0f / 4 - e * (1.0f / 5)))));
  return fmaxf(x, 0.0f) + (e < 0.0625f ? series : __logf(1.0f + e));
}

EX_DEVICE TokenGates activate_gates(float a, float b, float a_log, float dt_bias) {
  return {-ptx::exp2_approx(kLog2E * a_log) * softplus(a + dt_bias), sigmoid(b)};
}

}  // namespace ex::linear_attention
