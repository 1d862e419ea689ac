// residual_norm, fused_norm_linear and fused_gated_linear.
#include <deque>

#include "bindings/ops/norm_checks.h"
#include "bindings/ops/packed_weight.h"
#include "bindings/torch/register.h"
#include "fused/linear.h"

namespace ex {
namespace {

using OptionalName = std::optional<std::string>;

// The tensor, or a copy, as fused/inputs.h needs it. Unlike a GEMM's rows, these may repeat.
Tensor with_whole_chunks(const Call& call, const Tensor& tensor) {
  if (tensor.size(-1) % 8 == 0 && tensor.has_aligned_rows()) return tensor;
  Shape shape = tensor.shape();
  shape.back() = round_up(shape.back(), 8);
  Tensor padded =
      shape.back() == tensor.size(-1) ? call.empty(shape, tensor.dtype()) : zeros(call, shape, tensor.dtype());
  padded.view(tensor.shape(), padded.strides()).copy_from(tensor);
  return padded;
}

// Keeps alive what had to be copied for the kernels.
class Readable {
 public:
  explicit Readable(const Call& call) : call_(call) {}

  const Tensor& operator()(const Tensor& tensor) { return kept_.emplace_back(with_whole_chunks(call_, tensor)); }

  NormWeight norm_weight(const Tensor& weight, double eps, double offset) {
    return {(*this)(weight).floats(), static_cast<int>(weight.size(0)), static_cast<float>(eps),
            static_cast<float>(offset)};
  }

 private:
  const Call& call_;
  std::deque<Tensor> kept_;
};

void check_norm_weight(const Call& call, const char* name, const Tensor* weight, int64_t width, double eps) {
  if (weight) {
    call.check_float(name, *weight);
    call.check_shape(name, *weight, {width});
  }
  check_eps(call, eps);
}

// One weight with its bias, from the checks to the product.
class Linear {
 public:
  Linear(const Call& call, const std::string& prefix, const OptionalName& format, const Tensor& x, int64_t size_k,
         const Tensor& weight, const OptionalTensor& scales, const OptionalTensor& zeros,
         const OptionalTensor& global_scales, const OptionalTensor& bias)
      : call_(call), name_(prefix + "weight"), weight_(weight), bias_(bias) {
    if (format) {
      format_named(call, "format", *format);
      if (size_k % 32 != 0) call.refuse("x", "shape " + to_text(x.shape()), "K to be a multiple of 32");
      packed_.emplace(PackedWeight{prefix, *format, weight, scales.value_or(weight), zeros, global_scales, "weight"});
      packed_->check_codes(call, 1, "N", size_k);
      if (!scales) call.refuse(prefix + "scales", "value None", "a tensor");
      packed_->check_scales(call, x.dtype());
    } else {
      call.check_dtype(name_.c_str(), weight, {x.dtype()});
      check_matrix(call, name_.c_str(), weight, {"N", size_k});
      if (const char* part = scales ? "scales" : zeros ? "zeros" : global_scales ? "global_scales" : nullptr)
        call.refuse(prefix + part, "a tensor", "None without a format");
    }
    if (!bias) return;
    call.check_dtype((prefix + "bias").c_str(), *bias, {x.dtype()});
    call.check_shape((prefix + "bias").c_str(), *bias, {columns()});
  }

  int64_t columns() const { return weight_.size(-2); }

  // These write a result of `padded_output`.
  ProjectionAndOutput fused(const Tensor& out) {
    Projection own = projection();
    if (bias_) own.bias = {bias_->data(), 0, bias_->stride(0)};
    return {own, out.data(), out.size(1)};
  }

  // Behind the kernel that makes x, which writes no weights.
  void multiply(const Tensor& x, const Tensor& out) {
    run_dense_product(call_, x, projection(), bias_, out, /*weights_ready=*/true);
  }

  void multiply_nothing(const Tensor& out) const {
    call_.fill_with_zeros(out);
    if (bias_) unpadded(out).copy_from(*bias_);
  }

  Tensor unpadded(const Tensor& out) const {
    return out.size(1) == columns() && columns() > 0 ? out : out.view({out.size(0), columns()}, {out.size(1), 1});
  }

 private:
  Projection projection() {
    if (packed_) return packed_->projection(call_);
    weight_ = weights_with_matrix_rows(call_, name_.c_str(), weight_);
    return {static_cast<int>(columns()), static_cast<int>(weight_.size(1)), {weight_.data(), 0, weight_.stride(0)}};
  }

  const Call& call_;
  std::string name_;
  Tensor weight_;
  const OptionalTensor& bias_;
  std::optional<PackedWeight> packed_;
};

// The arguments of residual_norm.
struct ResidualArguments {
  const Tensor& x;
  const OptionalTensor& residual;
  const Tensor& weight;
  double eps;
  const OptionalTensor& extra;
  double scale, weight_offset;

  // After that of the dtype of x.
  void check(const Call& call, const char* weight_name) const {
    check_matrix(call, "x", x, {"T", "H"});
    if (residual) {
      call.check_dtype("residual", *residual, {DType::kFloat32});
      call.check_shape("residual", *residual, {x.size(0), x.size(1)});
    }
    if (extra) {
      call.check_dtype("extra", *extra, {x.dtype()});
      call.check_shape("extra", *extra, {x.size(0), x.size(1)});
    }
    check_norm_weight(call, weight_name, &weight, x.size(1), eps);
    call.check_float32("scale", scale);
    call.check_float32("weight_offset", weight_offset);
  }

  ResidualNorm params(Readable& readable, const Tensor& normed, const Tensor& total) const {
    const Tensor &own = readable(x), *other = extra ? &readable(*extra) : nullptr;
    const Tensor* sum = residual ? &readable(*residual) : nullptr;
    return {static_cast<int>(x.size(0)),
            static_cast<int>(own.size(1) / 8),
            own.data(),
            other ? other->data() : nullptr,
            sum ? sum->data<float>() : nullptr,
            own.stride(0),
            other ? other->stride(0) : 0,
            sum ? sum->stride(0) : 0,
            static_cast<float>(scale),
            readable.norm_weight(weight, eps, weight_offset),
            normed.data(),
            total.data<float>()};
  }
};

std::tuple<Tensor, Tensor> add_and_normalize(const Call& call, const Tensor& x, const OptionalTensor& residual,
                                             const Tensor& weight, double eps, const OptionalTensor& extra,
                                             double scale, double weight_offset) {
  const ResidualArguments arguments{x, residual, weight, eps, extra, scale, weight_offset};
  call.check_float("x", x);
  arguments.check(call, "weight");
  const int64_t rows = x.size(0), width = x.size(1);
  Tensor normed = padded_output(call, rows, width, x.dtype()),
         total = padded_output(call, rows, width, DType::kFloat32);
  Readable readable(call);
  if (x.numel() > 0) residual_norm(arguments.params(readable, normed, total), x.dtype(), call.stream);
  return {trimmed(call, std::move(normed), width), trimmed(call, std::move(total), width)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> norm_linear(
    const Call& call, const Tensor& x, const OptionalTensor& residual, const Tensor& norm_weight, double eps,
    const OptionalName& format, const Tensor& weight0, const OptionalTensor& scales0, const OptionalTensor& zeros0,
    const OptionalTensor& global0, const OptionalTensor& bias0, const OptionalTensor& weight1,
    const OptionalTensor& scales1, const OptionalTensor& zeros1, const OptionalTensor& global1,
    const OptionalTensor& bias1, const OptionalTensor& weight2, const OptionalTensor& scales2,
    const OptionalTensor& zeros2, const OptionalTensor& global2, const OptionalTensor& bias2,
    const OptionalTensor& weight3, const OptionalTensor& scales3, const OptionalTensor& zeros3,
    const OptionalTensor& global3, const OptionalTensor& bias3, const OptionalTensor& extra, double scale,
    double weight_offset, bool weights_ready) {
  const ResidualArguments arguments{x, residual, norm_weight, eps, extra, scale, weight_offset};
  call.check_matrix_dtype("x", x);
  arguments.check(call, "norm_weight");
  const int64_t rows = x.size(0), width = x.size(1);
  std::optional<Linear> linears[kMaxProjections];
  linears[0].emplace(call, "w0_", format, x, width, weight0, scales0, zeros0, global0, bias0);
  const auto add = [&](int i, const OptionalTensor& weight, const auto&... parts) {
    const std::string prefix = "w" + std::to_string(i) + "_";
    if (weight) return void(linears[i].emplace(call, prefix, format, x, width, *weight, parts...));
    if ((parts || ...))
      call.refuse(prefix + "weight", "value None", "a tensor, since its scales or its bias are given");
  };
  add(1, weight1, scales1, zeros1, global1, bias1);
  add(2, weight2, scales2, zeros2, global2, bias2);
  add(3, weight3, scales3, zeros3, global3, bias3);

  Tensor normed = padded_output(call, rows, width, x.dtype()),
         total = padded_output(call, rows, width, DType::kFloat32);
  std::vector<Tensor> outs;
  for (const auto& linear : linears)
    outs.push_back(padded_output(call, rows, linear ? linear->columns() : 0, x.dtype()));
  const auto for_each_product = [&](auto body) {
    for (int i = 0; i < kMaxProjections; ++i) {
      if (outs[i].numel() > 0) body(*linears[i], outs[i]);
    }
  };
  Readable readable(call);
  if (x.numel() == 0) {
    for_each_product([](Linear& linear, const Tensor& out) { linear.multiply_nothing(out); });
  } else {
    const ResidualNorm input = arguments.params(readable, normed, total);
    std::vector<ProjectionAndOutput> fused;
    int products = 0;
    for_each_product([&](Linear&, const Tensor&) { ++products; });
    if (fuses_input(input.rows, input.chunks, products, call.stream.device))
      for_each_product([&](Linear& linear, const Tensor& out) { fused.push_back(linear.fused(out)); });
    if (fused.empty()) {
      residual_norm(input, x.dtype(), call.stream);
      for_each_product([&](Linear& linear, const Tensor& out) { linear.multiply(normed, out); });
    } else {
      fused_linear(input, fused, x.dtype(), weights_ready && !call.has_warned_of_copy(), call.stream);
    }
  }
  const auto result = [&](int i) { return linears[i] ? linears[i]->unpadded(outs[i]) : std::move(outs[i]); };
  return {trimmed(call, std::move(normed), width),
          trimmed(call, std::move(total), width),
          result(0),
          result(1),
          result(2),
          result(3)};
}

Gating gating_named(const Call& call, const std::string& activation) {
  if (activation == "silu") return {Gating::kSilu};
  if (activation == "gelu") return {Gating::kGelu};
  if (activation == "gelu_tanh") return {Gating::kGeluTanh};
  if (activation == "sigmoid") return {Gating::kNone};
  call.refuse("activation", "value \"" + activation + "\"", R"("silu", "gelu", "gelu_tanh" or "sigmoid")");
}

// Heads that are not whole chunks become one.
HeadsView heads_of(const Call& call, Readable& readable, const Tensor& given, int64_t size_k) {
  const bool joins = given.dim() == 3 && given.size(2) % 8 != 0;
  const Tensor& heads = readable(joins ? call.contiguous(given).view({given.size(0), size_k}, {size_k, 1}) : given);
  return {heads.data(), heads.stride(0), heads.dim() == 3 ? heads.stride(1) : 0};
}

Tensor gated_linear(const Call& call, const Tensor& x, const Tensor& gate, const OptionalName& format,
                    const Tensor& weight, const OptionalTensor& scales, const OptionalTensor& zeros,
                    const OptionalTensor& global_scales, const OptionalTensor& bias, const std::string& activation,
                    const OptionalTensor& row_gate, const OptionalTensor& norm_weight, double eps, bool weights_ready) {
  call.check_matrix_dtype("x", x);
  if (x.dim() != 2 && x.dim() != 3) call.refuse("x", "shape " + to_text(x.shape()), "shape [T, K] or [T, heads, D]");
  const int64_t rows = x.size(0), head_size = x.size(-1), size_k = x.dim() == 2 ? head_size : x.size(1) * head_size;
  call.check_limit("x", rows, "rows");
  call.check_limit("x", size_k, "columns");
  call.check_dtype("gate", gate, {x.dtype()});
  if (gate.shape() != x.shape()) call.refuse("gate", "shape " + to_text(gate.shape()), "shape " + to_text(x.shape()));
  Linear linear(call, "", format, x, size_k, weight, scales, zeros, global_scales, bias);
  const Gating gating = gating_named(call, activation);
  if (row_gate) {
    call.check_float("row_gate", *row_gate);
    call.check_shape("row_gate", *row_gate, {rows});
  }
  check_norm_weight(call, "norm_weight", norm_weight ? &*norm_weight : nullptr, head_size, eps);
  if (norm_weight && (head_size % 8 != 0 || head_size > kMaxNormedHead)) {
    call.refuse("x", "shape " + to_text(x.shape()),
                "a last size that is a multiple of 8 up to " + std::to_string(kMaxNormedHead) + ", for its norm");
  }

  Tensor out = padded_output(call, rows, linear.columns(), x.dtype());
  if (out.numel() > 0 && size_k == 0) linear.multiply_nothing(out);
  if (out.numel() > 0 && size_k > 0) {
    Readable readable(call);
    const int chunks = static_cast<int>(ceil_div(size_k, 8));
    const GatedRows input{static_cast<int>(rows),
                          chunks,
                          heads_of(call, readable, x, size_k),
                          heads_of(call, readable, gate, size_k),
                          Divisor(head_size % 8 == 0 ? static_cast<int>(head_size / 8) : chunks),
                          gating,
                          row_gate ? row_gate->floats() : FloatView{},
                          norm_weight ? readable.norm_weight(*norm_weight, eps, 0) : NormWeight{}};
    if (fuses_input(input.rows, chunks, 1, call.stream.device)) {
      const ProjectionAndOutput fused = linear.fused(out);
      fused_linear(input, {fused}, x.dtype(), weights_ready && !call.has_warned_of_copy(), call.stream);
    } else {
      const Tensor inner = padded_output(call, rows, size_k, x.dtype());
      gate_rows(input, inner.data(), x.dtype(), call.stream);
      linear.multiply(inner, out);
    }
  }
  return trimmed(call, std::move(out), linear.columns());
}

const CudaOp<add_and_normalize> residual_norm_op("residual_norm");
const CudaOp<norm_linear> norm_linear_op("fused_norm_linear");
const CudaOp<gated_linear> gated_linear_op("fused_gated_linear");

}  // namespace
}  // namespace ex
