// The fused expert layer. Its operands follow the rules of gemm/gemm.h.
#pragma once

#include "gemm/gemm.h"
#include "moe/routing/routing.h"

namespace ex {

struct LayerParams {
  DType dtype;
  int tokens, topk, experts;

  // Either the router's logits, or ids and weights by slot.
  Router router;
  IndexView ids;
  FloatView weights;

  const void* hidden;
  int64_t hidden_stride;
  Projection gate_up;
  Projection down;  // its K is gate_up's columns, rounded up to 8
  void* out;
  int64_t out_stride;  // down's columns, rounded up to 8

  EX_HOST_DEVICE int slots() const { return tokens * topk; }
};

int64_t layer_scratch_bytes(const LayerParams& params, const Device& device);
void expert_layer(const LayerParams& params, void* scratch, const Stream& stream);

// A few tokens ride on the narrow side of the matrix instruction, and the weights stream past without a sort.
constexpr int kMaxDecodeTokens = 8;
constexpr int kMaxDecodeSlots = 128;

// `inner` has a row of down.size_k elements for each slot.
void decode_expert_layer(const LayerParams& params, void* inner, const Stream& stream);
void decode_int4_expert_layer(const LayerParams& params, void* inner, const Stream& stream);

// The same for one group of at most kMaxDecodeTokens rows and [N][K] weights.
void gemv(const GemmParams& params, const Stream& stream);

}  // namespace ex
