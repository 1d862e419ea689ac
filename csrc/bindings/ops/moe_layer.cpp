#include "bindings/ops/moe_layer.h"

namespace ex {
namespace {

Gating gating_of(const ExpertOptions& options) {
  if (!options.gated()) return {Gating::kReluSquared};
  Gating gating{options.activation == "silu"   ? Gating::kSilu
                : options.activation == "gelu" ? Gating::kGelu
                                               : Gating::kGeluTanh};
  gating.alpha = static_cast<float>(options.alpha);
  if (options.limit > 0) gating.limit = static_cast<float>(options.limit);
  gating.up_offset = static_cast<float>(options.up_offset);
  return gating;
}

ColumnLayout layout_of(const std::optional<Tensor>& bias) {
  return bias ? ColumnLayout{bias->data(), bias->stride(0), bias->stride(1)} : ColumnLayout{};
}

void split_gate_and_up(ColumnLayout& layout, int columns, bool interleaved) {
  layout.up_offset = layout.column_stride * (interleaved ? 1 : columns);
  if (interleaved) layout.column_stride *= 2;
}

}  // namespace

void check_options(const Call& call, const ExpertOptions& options, const Tensor& hidden, int64_t experts,
                   int64_t w13_rows) {
  if (options.w13_bias) {
    call.check_dtype("w13_bias", *options.w13_bias, {hidden.dtype()});
    call.check_shape("w13_bias", *options.w13_bias, {experts, w13_rows});
  }
  if (options.w2_bias) {
    call.check_dtype("w2_bias", *options.w2_bias, {hidden.dtype()});
    call.check_shape("w2_bias", *options.w2_bias, {experts, hidden.size(-1)});
  }
  const std::string& activation = options.activation;
  if (activation != "silu" && activation != "gelu" && activation != "gelu_tanh" && activation != "relu2") {
    call.refuse("activation", "value \"" + activation + "\"", R"("silu", "gelu", "gelu_tanh" or "relu2")");
  }
  call.check_float32("alpha", options.alpha);
  if (options.alpha != 1.0 && activation != "silu") {
    call.refuse("alpha", value_text(options.alpha), "1 unless activation is \"silu\"");
  }
  if (!(options.limit >= 0)) call.refuse("limit", value_text(options.limit), "a positive number, or 0 for none");
  call.check_float32("up_offset", options.up_offset);
  if (!options.gated() && (options.interleaved || options.limit != 0 || options.up_offset != 0)) {
    call.refuse("activation", R"(value "relu2", which has no gate)", "no interleaved, limit or up_offset");
  }
}

void check_choices(const Call& call, const Tensor& hidden, const Tensor& topk_weights, const Tensor& topk_ids) {
  call.check_index("topk_ids", topk_ids);
  call.check_shape("topk_ids", topk_ids, {hidden.size(0), "k"});
  check_topk(call, "topk_ids", "top-k", topk_ids.size(1));
  check_slots(call, "topk_ids", topk_ids.numel());
  call.check_any_float("topk_weights", topk_weights);
  call.check_shape("topk_weights", topk_weights, {hidden.size(0), topk_ids.size(1)});
}

void check_router(const Call& call, const Tensor& hidden, const Tensor& router_logits, int64_t topk, int64_t experts) {
  call.check_float("router_logits", router_logits);
  call.check_shape("router_logits", router_logits, {hidden.size(0), experts});
  check_topk(call, "topk", "value", topk, experts);
  check_slots(call, "router_logits", hidden.size(0) * topk);
}

LayerCall::LayerCall(const Call& call, const Tensor& router_logits, int64_t topk, bool renormalize) : call_(call) {
  params_.topk = static_cast<int>(topk);
  params_.router = router_of(router_logits, renormalize);
}

LayerCall::LayerCall(const Call& call, const Tensor& topk_weights, const Tensor& topk_ids)
    : call_(call), weights_(call.contiguous(topk_weights)), ids_(call.contiguous(topk_ids)) {
  params_.topk = static_cast<int>(topk_ids.size(-1));
  params_.ids = {ids_->data(), 1, ids_->dtype() == DType::kInt64};
  params_.weights = {weights_->data(), 1, weights_->dtype()};
}

Tensor LayerCall::run(const Tensor& hidden, int64_t experts, Projection gate_up, Projection down,
                      const ExpertOptions& options) {
  const DType dtype = hidden.dtype();
  if (hidden.numel() == 0 || (down.size_k == 0 && !options.w2_bias)) return zeros(call_, hidden.shape(), dtype);
  const Tensor x = with_matrix_rows(call_, hidden);
  std::optional<Tensor> blank;
  if (down.size_k == 0) {  // only w2_bias counts, which experts of zeros give
    blank = zeros(call_, {experts, x.size(1), 8}, dtype);
    gate_up = projection_of(blank->view({experts, 8, x.size(1)}, {8 * x.size(1), x.size(1), 1}));
    down = projection_of(*blank);
    down.columns = static_cast<int>(hidden.size(1));
  } else {
    gate_up.bias = layout_of(options.w13_bias);
  }
  if (options.gated()) {
    gate_up.columns /= 2;
    split_gate_and_up(gate_up.weights, gate_up.columns, options.interleaved);
    split_gate_and_up(gate_up.bias, gate_up.columns, options.interleaved);
  }
  gate_up.gating = gating_of(options);
  std::optional<Tensor> down_bias;
  if (options.w2_bias) down_bias = with_matrix_rows(call_, *options.w2_bias);
  down.bias = layout_of(down_bias);

  Tensor out = padded_output(call_, hidden.size(0), hidden.size(1), dtype);
  params_.dtype = dtype;
  params_.tokens = static_cast<int>(hidden.size(0));
  params_.experts = static_cast<int>(experts);
  params_.hidden = x.data();
  params_.hidden_stride = x.stride(0);
  params_.gate_up = gate_up;
  params_.down = down;
  params_.out = out.data();
  params_.out_stride = out.size(1);
  const Tensor scratch = call_.scratch(layer_scratch_bytes(params_));
  expert_layer(params_, scratch.data(), call_.stream);
  return trimmed(call_, std::move(out), hidden.size(1));
}

}  // namespace ex
