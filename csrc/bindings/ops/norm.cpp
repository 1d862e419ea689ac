// rms_norm, fused_add_rms_norm and gated_rms_norm.
#include "bindings/ops/norm_checks.h"
#include "bindings/torch/register.h"
#include "norm/rms_norm.h"

namespace ex {
namespace {

void check_shaped_like_x(const Call& call, const char* name, const Tensor& tensor, const Tensor& x) {
  bool same = tensor.dim() == x.dim();
  for (int axis = 0; same && axis < x.dim(); ++axis) same = tensor.size(axis) == x.size(axis);
  if (!same) call.refuse(name, "shape " + to_text(tensor.shape()), "shape " + to_text(x.shape()));
}

void check_inputs(const Call& call, const Tensor& x, const Tensor& weight, double eps) {
  call.check_float("x", x);
  if (x.dim() == 0) call.refuse("x", "shape []", "shape [..., H]");
  call.check_limit("x", x.size(-1), "columns");
  call.check_limit("x", x.size(-1) ? x.numel() / x.size(-1) : 0, "rows");
  call.check_float("weight", weight);
  call.check_shape("weight", weight, {x.size(-1)});
  check_eps(call, eps);
}

// The leading axes of x, merged into at most two levels. Each level steps by the stride of its innermost axis.
struct Levels {
  int inner_axis = -1;
  int outer_axis = -1;
  int inner_rows = 1;
};

std::optional<Levels> merge_axes(const Tensor& x, const Tensor& other, const Tensor* gate) {
  Levels levels;
  int previous = -1;
  for (int axis = x.dim() - 2; axis >= 0; --axis) {
    if (x.size(axis) == 1) continue;
    const auto follows = [&](const Tensor& t) { return t.stride(axis) == t.stride(previous) * t.size(previous); };
    if (previous < 0) {
      levels.inner_axis = axis;
    } else if (!follows(x) || !follows(other) || (gate && !follows(*gate))) {
      if (levels.outer_axis >= 0) return std::nullopt;
      levels.outer_axis = axis;
    }
    if (levels.outer_axis < 0) levels.inner_rows *= x.size(axis);
    previous = axis;
  }
  return levels;
}

NormRows rows_of(const Tensor& tensor, const Levels& levels) {
  const auto stride = [&](int axis) { return axis < 0 ? 0 : tensor.stride(axis); };
  return {tensor.data(),  stride(levels.outer_axis), stride(levels.inner_axis), tensor.stride(-1),
          tensor.dtype(), tensor.has_aligned_rows()};
}

// `other` is the residual if `adds`, and else the output.
void normalise(const Call& call, const Tensor& x, const Tensor& other, bool adds, const Tensor& weight, double eps,
               const Tensor* gate = nullptr) {
  if (x.numel() == 0) return;
  const std::optional<Levels> levels = merge_axes(x, other, gate);
  if (!levels) {
    const Tensor dense_x = call.contiguous(x), dense_other = call.contiguous(other);
    const Tensor dense_gate = gate ? call.contiguous(*gate) : dense_x;
    normalise(call, dense_x, dense_other, adds, weight, eps, gate ? &dense_gate : nullptr);
    if (!other.is_contiguous()) other.copy_from(dense_other);
    if (adds && !x.is_contiguous()) x.copy_from(dense_x);
    return;
  }
  RmsNormParams params;
  params.x = params.out = rows_of(x, *levels);
  (adds ? params.residual : params.out) = rows_of(other, *levels);
  if (gate) params.gate = rows_of(*gate, *levels);
  params.weight = rows_of(weight, {});
  params.width = x.size(-1);
  params.rows = x.numel() / params.width;
  params.inner_rows = levels->inner_rows;
  params.inverse_width = 1.0 / params.width;
  params.eps = eps;
  launch_rms_norm(params, call.stream);
}

void check_output(const Call& call, const Tensor& out, const Tensor& x) {
  call.check_dtype("out", out, {x.dtype()});
  check_shaped_like_x(call, "out", out, x);
  call.check_writable("out", out);
}

void rms_norm(const Call& call, const Tensor& out, const Tensor& x, const Tensor& weight, double eps) {
  check_inputs(call, x, weight, eps);
  check_output(call, out, x);
  normalise(call, x, out, false, weight, eps);
}

void gated_rms_norm(const Call& call, const Tensor& out, const Tensor& x, const Tensor& gate, const Tensor& weight,
                    double eps) {
  check_inputs(call, x, weight, eps);
  check_output(call, out, x);
  call.check_dtype("gate", gate, {x.dtype()});
  check_shaped_like_x(call, "gate", gate, x);
  normalise(call, x, out, false, weight, eps, &gate);
}

void fused_add_rms_norm(const Call& call, const Tensor& x, const Tensor& residual, const Tensor& weight, double eps) {
  check_inputs(call, x, weight, eps);
  if (x.dtype() == DType::kFloat32) call.check_dtype("residual", residual, {DType::kFloat32});
  call.check_dtype("residual", residual, {x.dtype(), DType::kFloat32});
  check_shaped_like_x(call, "residual", residual, x);
  call.check_writable("x", x);
  call.check_writable("residual", residual);
  normalise(call, x, residual, true, weight, eps);
}

const CudaOp<rms_norm> rms_norm_op("rms_norm");
const CudaOp<gated_rms_norm> gated_rms_norm_op("gated_rms_norm");
const CudaOp<fused_add_rms_norm> fused_add_rms_norm_op("fused_add_rms_norm");

}  // namespace
}  // namespace ex
