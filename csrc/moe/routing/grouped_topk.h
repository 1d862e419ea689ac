// Sigmoid routing within each token's best groups of experts, as in DeepSeek-V3.
#pragma once

#include "moe/routing/routing.h"

namespace ex {

// The outputs are contiguous [tokens][topk].
struct GroupedTopkParams {
  Router router;
  FloatView bias;  // optional; it changes the choice, not the weights
  float scale;
  int tokens, experts, topk, groups, kept_groups;
  float* weights;
  int* ids;
};

void grouped_topk(const GroupedTopkParams& params, const Stream& stream);

}  // namespace ex
