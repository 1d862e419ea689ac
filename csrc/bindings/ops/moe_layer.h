// The parts of a fused-layer call that do not depend on how the weights are stored.
#pragma once

#include <optional>

#include "bindings/ops/operands.h"
#include "moe/layer.h"

namespace ex {

// The keyword arguments of fused_experts.
struct ExpertOptions {
  std::string activation = "silu";
  std::optional<Tensor> w13_bias, w2_bias;
  bool interleaved = false;
  double alpha = 1.0, limit = 0.0, up_offset = 0.0;

  bool gated() const { return activation != "relu2"; }
  int rows_per_inner() const { return gated() ? 2 : 1; }
  const char* w13_rows() const { return gated() ? "2I" : "I"; }
};

void check_options(const Call& call, const ExpertOptions& options, const Tensor& hidden, int64_t experts,
                   int64_t w13_rows);
void check_choices(const Call& call, const Tensor& hidden, const Tensor& topk_weights, const Tensor& topk_ids);
void check_router(const Call& call, const Tensor& hidden, const Tensor& router_logits, int64_t topk, int64_t experts);

// Builds the call of one layer; it keeps alive whatever had to be copied.
class LayerCall {
 public:
  LayerCall(const Call& call, const Tensor& router_logits, int64_t topk, bool renormalize);
  LayerCall(const Call& call, const Tensor& topk_weights, const Tensor& topk_ids);

  // `gate_up` comes as a plain projection of all its rows.
  Tensor run(const Tensor& hidden, int64_t experts, Projection gate_up, Projection down, const ExpertOptions& options);

 private:
  const Call& call_;
  LayerParams params_{};
  std::optional<Tensor> weights_, ids_;
};

}  // namespace ex
