#include "bindings/ops/operands.h"
#include "bindings/torch/register.h"
#include "moe/rows.h"

namespace ex {
namespace {

RowMap map_of(const Tensor& rows, const Tensor& out) {
  const int64_t width = out.size(-1);
  return {rows.dtype(), rows.data(), rows.stride(0), out.data(), width ? out.numel() / width : 0, width};
}

Tensor moe_expand_input(const Call& call, const Tensor& x, const Tensor& src_dst, const Tensor& dst_src, int64_t topk) {
  call.check_float("x", x);
  check_matrix(call, "x", x, {"T", "H"});
  check_topk(call, "topk", "value", topk);
  const int64_t slots = x.size(0) * topk;
  check_slots(call, "x", slots);
  check_index_list(call, "src_dst", src_dst, slots);
  check_index_list(call, "dst_src", dst_src, slots);
  call.check_values("dst_src", dst_src, -1, slots - 1);
  const Tensor rows = dense_rows(call, x);
  Tensor out = call.empty({slots, x.size(1)}, x.dtype());
  expand_rows(map_of(rows, out), dst_src.indices(), static_cast<int>(topk), UnusedRows::kZeroed, call.stream);
  return out;
}

void check_halves(const Call& call, const Tensor& x) {
  call.check_float("x", x);
  if (x.dim() == 0 || x.size(-1) % 2 != 0) call.refuse("x", "shape " + to_text(x.shape()), "an even last dimension");
}

Tensor gate(const Call& call, const Tensor& x, Gating::Kind kind) {
  Shape shape = x.shape();
  shape.back() /= 2;
  const Tensor rows = dense_rows(call, x);
  Tensor out = call.empty(shape, x.dtype());
  gate_rows(map_of(rows, out), {kind}, call.stream);
  return out;
}

Tensor silu_and_mul(const Call& call, const Tensor& x) {
  check_halves(call, x);
  return gate(call, x, Gating::kSilu);
}

Tensor gelu_and_mul(const Call& call, const Tensor& x, const std::string& approximate) {
  check_halves(call, x);
  if (approximate != "none" && approximate != "tanh") {
    call.refuse("approximate", "value \"" + approximate + "\"", R"("none" or "tanh")");
  }
  return gate(call, x, approximate == "tanh" ? Gating::kGeluTanh : Gating::kGelu);
}

Tensor moe_combine_result(const Call& call, const Tensor& y, const Tensor& weights,
                          const std::optional<Tensor>& src_dst) {
  call.check_any_float("weights", weights);
  call.check_shape("weights", weights, {"T", "k"});
  const int64_t tokens = weights.size(0), topk = weights.size(1);
  check_topk(call, "weights", "top-k", topk);
  call.check_float("y", y);
  check_matrix(call, "y", y, {tokens * topk, "H"});
  if (src_dst) {
    check_index_list(call, "src_dst", *src_dst, tokens * topk);
    call.check_values("src_dst", *src_dst, -1, tokens * topk - 1);
  }
  const Tensor rows = dense_rows(call, y), flat = call.contiguous(weights);
  Tensor out = call.empty({tokens, y.size(1)}, y.dtype());
  combine_rows(map_of(rows, out),
               {static_cast<int>(topk), {flat.data(), 1, flat.dtype()}, src_dst ? src_dst->indices() : IndexView{}},
               call.stream);
  return out;
}

const CudaOp<moe_expand_input> expand_op("moe_expand_input");
const CudaOp<silu_and_mul> silu_op("silu_and_mul");
const CudaOp<gelu_and_mul> gelu_op("gelu_and_mul");
const CudaOp<moe_combine_result> combine_op("moe_combine_result");

}  // namespace
}  // namespace ex
