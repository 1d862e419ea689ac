// The inputs of the fused linear ops. Rows are aligned and padded to whole chunks of 8, and outputs contiguous.
#include "fused/inputs.h"
#include "portable/entry.h"

namespace ex::portable {
namespace {

// `width` is without the padding.
void normed_rows(const Launch& call, TensorView normed, TensorView total, TensorView x, TensorView residual,
                 TensorView extra, TensorView weight, int width, float eps, float scale, float weight_offset) {
  residual_norm({x.size(0),
                 x.size(1) / 8,
                 x.data(),
                 extra.data(),
                 residual.data<float>(),
                 x.stride(0),
                 extra.stride(0),
                 residual.stride(0),
                 scale,
                 {weight.floats(), width, eps, weight_offset},
                 normed.data(),
                 total.data<float>()},
                x.dtype(), call.stream);
}

// `x` and `gate` are [T, heads, head_size].
void gated_rows(const Launch& call, TensorView out, TensorView x, TensorView gate, int gating, TensorView row_gate,
                TensorView weight, float eps) {
  gate_rows({out.size(0),
             out.size(1) / 8,
             x.heads(),
             gate.heads(),
             Divisor(x.size(2) / 8),
             {static_cast<Gating::Kind>(gating)},
             row_gate.floats(),
             {weight.floats(), weight.size(0), eps}},
            out.data(), x.dtype(), call.stream);
}

}  // namespace

EX_PORTABLE_ENTRY(normed_rows)
EX_PORTABLE_ENTRY(gated_rows)

}  // namespace ex::portable
