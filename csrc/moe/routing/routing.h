// Choosing each token's experts, and sorting the slots by expert.
#pragma once

#include "runtime/device.h"

namespace ex {

constexpr int kMaxExperts = 4096;
constexpr int kMaxTopk = 64;

// The sort and fetch_experts keep three tables of experts in shared memory.
#ifdef EX_PORTABLE
constexpr int kMaxTabledExperts = 2048;
#else
constexpr int kMaxTabledExperts = kMaxExperts;
#endif

struct Router {
  FloatView logits;  // along the experts
  int64_t token_stride = 0;
  bool renormalize = false;
};

// The outputs are contiguous [tokens][topk].
struct TopkParams {
  Router router;
  int tokens, experts, topk;
  float* weights;
  IndexView ids;
  IndexView token_expert_indices;  // optional
};

void topk_softmax(const TopkParams& params, const Stream& stream);

// A stable sort that skips ids outside [0, experts). Every output but `sorted_slots` is optional.
struct SortParams {
  IndexView ids;
  int slots, experts;
  int block_size = 1;  // each expert's rows are padded to a multiple of this
  int* scratch;        // sort_scratch_ints() of them

  IndexView sorted_slots;
  int sorted_length = 0;
  int filler = -1;           // of padding and the tail in sorted_slots
  int* slot_rows = nullptr;  // the inverse, -1 for a skipped slot
  int* sizes = nullptr;
  int64_t* ends = nullptr;

  IndexView block_experts;
  int block_experts_length = 0;
  IndexView padded_total;

  // For the fused layer: each sorted row's token and routing weight.
  int topk = 1;
  FloatView slot_weights;
  int* starts = nullptr;  // of each expert, and then the end
  int* sorted_tokens = nullptr;
  float* sorted_weights = nullptr;
  uint8_t* escaped_rows = nullptr;  // zeroed here, for each row
  int2* tile_counters = nullptr;    // of its two GEMMs; zeroed here, which saves a launch
};

int64_t sort_scratch_ints(int slots, int experts);
void sort_slots(const SortParams& params, const Stream& stream);

// The same with just the fused layer's outputs, for contiguous ids and at least one slot.
void sort_layer_slots(const SortParams& params, const Stream& stream);

}  // namespace ex
