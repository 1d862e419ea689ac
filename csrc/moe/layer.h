// The fused expert layer. Its operands follow the rules of gemm/gemm.h.
#pragma once

#include "gemm/gemm.h"
#include "moe/routing/routing.h"

namespace ex {

struct LayerRouting {
  int tokens, topk, experts;

  // Either the router's logits, or ids and weights by slot.
  Router router;
  IndexView ids;
  FloatView weights;

  EX_HOST_DEVICE int slots() const { return tokens * topk; }
};

struct LayerParams : LayerRouting {
  DType dtype;
  const void* hidden;
  int64_t hidden_stride;
  Projection gate_up;
  Projection down;  // its K is gate_up's columns, rounded up to 8. A bias has rows in whole chunks.
  void* out;
  int64_t out_stride;  // down's columns, rounded up to 8
};

// Whether a gated product may need an escape (activation/overflow.cuh).
inline bool may_overflow(const LayerParams& p) {
  return p.dtype == DType::kFloat16 && !p.gate_up.gating.stays_below(60000);
}

int64_t layer_scratch_bytes(const LayerParams& params);
void expert_layer(const LayerParams& params, void* scratch, const Stream& stream);

// A few tokens ride on the narrow side of the matrix instruction, and the weights stream past without a sort.
constexpr int kMaxDecodeTokens = kGemvRows;
constexpr int kMaxDecodeSlots = 128;

int64_t decode_scratch_bytes(const LayerParams& params);
void decode_expert_layer(const LayerParams& params, void* scratch, const Stream& stream);

}  // namespace ex
