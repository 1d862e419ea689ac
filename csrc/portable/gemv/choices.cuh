#pragma once

#include "moe/routing/topk.cuh"
#include "portable/gemv/gemv.h"

namespace ex::portable {

// Weighs a token's choices. The whole warp calls it, and if it `writes`, stores their ids and weights.
EX_DEVICE void publish_choices(const Slots& p, int token, Choices& choices, bool writes) {
  weigh_choices(p.router, token, p.experts, p.topk, choices);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int rank = lane_index() + kWarpSize * half;
    if (!writes || rank >= p.topk) continue;
    p.weights[token * p.topk + rank] = choices.weights[half];
    p.ids.set(token * p.topk + rank, choices.ids[half]);
  }
}

}  // namespace ex::portable
