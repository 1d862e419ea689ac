// The inputs that a fused linear layer works out for itself. Rows are 16-byte aligned, and padded with zeros to whole
// chunks of 8. Strides are in elements.
#pragma once

#include "activation/gating.h"
#include "core/divisor.h"
#include "core/heads_view.h"
#include "runtime/device.h"

namespace ex {

struct NormWeight {
  FloatView values;
  int width = 0;  // without the padding
  float eps = 0.0f, offset = 0.0f;
};

// total = residual + scale * (x + extra), and then its norm.
struct ResidualNorm {
  int rows, chunks;
  const void *x, *extra;  // extra and residual are optional
  const float* residual;
  int64_t x_stride, extra_stride, residual_stride;
  float scale;
  NormWeight weight;
  void* normed;  // both are dense
  float* total;
};

constexpr int kMaxNormedHead = 512;

// x * activation(gate) * sigmoid(row_gate), where each head of x may be normalised first.
struct GatedRows {
  int rows, chunks;
  HeadsView x, gate;
  Divisor head_chunks;
  Gating gating;       // kNone stands for the sigmoid
  FloatView row_gate;  // optional
  NormWeight weight;   // optional
};

// The kernels for many rows, which a GEMM follows. `out` is dense.
void residual_norm(const ResidualNorm& params, DType dtype, const Stream& stream);
void gate_rows(const GatedRows& params, void* out, DType dtype, const Stream& stream);

}  // namespace ex
