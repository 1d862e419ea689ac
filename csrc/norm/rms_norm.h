// RMS norm, alone, after a residual or before a gate. All strides are in elements.
#pragma once

#include "runtime/device.h"

namespace ex {

// A matrix whose rows are numbered on two levels, such as the heads of each token in a slice of a projection.
struct NormRows {
  void* data = nullptr;
  int64_t outer_stride = 0;
  int64_t inner_stride = 0;
  int64_t column_stride = 1;
  DType dtype = DType::kOther;
  bool aligned = true;  // every row is dense and starts on a 16-byte boundary
};

struct RmsNormParams {
  NormRows x;
  NormRows out;       // may be x
  NormRows residual;  // if it has data, x is added to it and the sum is normalised
  NormRows gate;      // if it has data, the result is multiplied by its SiLU; not with a residual
  NormRows weight;    // one row
  int rows = 0;
  int inner_rows = 1;
  int width = 0;
  float inverse_width = 0;
  float eps = 0;
};

void launch_rms_norm(const RmsNormParams& params, const Stream& stream);

}  // namespace ex
