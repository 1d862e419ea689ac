// The RMS norms.
#include "norm/rms_norm.h"
#include "portable/entry.h"

namespace ex::portable {
namespace {

// Of [outer, inner, width].
NormRows rows_of(TensorView rows) {
  if (!rows) return {};
  return {rows.data(), rows.stride(0), rows.stride(1), rows.stride(2), rows.dtype(), rows.has_aligned_rows()};
}

void rms_norm(const Launch& call, TensorView out, TensorView x, TensorView residual, TensorView gate, TensorView weight,
              float eps) {
  RmsNormParams params{rows_of(x), rows_of(out), rows_of(residual), rows_of(gate)};
  params.weight = {weight.data(), 0, 0, weight.stride(0), weight.dtype(), weight.has_aligned_rows()};
  params.rows = x.size(0) * x.size(1);
  params.inner_rows = x.size(1);
  params.width = x.size(2);
  params.inverse_width = 1.0 / params.width;
  params.eps = eps;
  launch_rms_norm(params, call.stream);
}

}  // namespace

EX_PORTABLE_ENTRY(rms_norm)

}  // namespace ex::portable
