// The routing of a few tokens. Each block works it out for itself, which is quicker than a launch.
#pragma once

#include "moe/layer.h"
#include "moe/routing/topk.cuh"

namespace ex {

// Lives in shared memory. An entry is one expert that some token uses.
struct DecodeRouting {
  int entries;
  int16_t expert[kMaxDecodeSlots];
  alignas(8) int8_t slot[kMaxDecodeSlots][kMaxDecodeTokens];  // the token's first slot with this expert, or -1
  float weight[kMaxDecodeSlots][kMaxDecodeTokens];            // summed over its slots with this expert

  // By the whole block, which has at least kMaxDecodeSlots threads.
  EX_DEVICE void build(const LayerRouting& p) {
    const int own = threadIdx.x;
    if (own < kMaxDecodeSlots) *reinterpret_cast<int2*>(slot[own]) = {-1, -1};
    read_slots(p);
    __syncthreads();

    const int id = own < p.slots() ? slot_id_[own] : -1;
    int leader = own;
    if (id >= 0) {
#pragma unroll 8
      for (int other = 0; other < p.slots(); ++other) leader = slot_id_[other] == id ? min(leader, other) : leader;
    }
    const unsigned leaders = __ballot_sync(kAllLanes, id >= 0 && leader == own);
    if (own < kMaxDecodeSlots && lane_index() == 0) leaders_[own / 32] = leaders;
    __syncthreads();

    if (own == 0) entries = leaders_before(kMaxDecodeSlots);
    if (id >= 0) enter(p, own, id, leaders_before(leader), leader == own);
    __syncthreads();
  }

 private:
  EX_DEVICE void read_slots(const LayerRouting& p) {
    if (p.ids) {
      if (threadIdx.x >= p.slots()) return;
      slot_id_[threadIdx.x] = p.ids.in_range(threadIdx.x, p.experts);
      slot_weight_[threadIdx.x] = load_float(p.weights, threadIdx.x);
      return;
    }
    for (int token = warp_index(); token < p.tokens; token += blockDim.x / 32) {
      Choices choices;
      with_experts_per_lane(p.experts, [&](auto per_lane) {
        choices = route_token<decltype(per_lane)::value>(p.router, token, p.experts, p.topk);
      });
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int rank = lane_index() + 32 * half;
        if (rank >= p.topk) break;
        slot_id_[token * p.topk + rank] = choices.ids[half];
        slot_weight_[token * p.topk + rank] = choices.weights[half];
      }
    }
  }

  EX_DEVICE int leaders_before(int end) const {
    int count = 0;
#pragma unroll
    for (int word = 0; word < kMaxDecodeSlots / 32; ++word) {
      const int bits = min(max(end - 32 * word, 0), 32);
      count += __popc(leaders_[word] & static_cast<unsigned>((uint64_t{1} << bits) - 1));
    }
    return count;
  }

  EX_DEVICE void enter(const LayerRouting& p, int own, int id, int entry, bool leads) {
    if (leads) expert[entry] = id;
    const int token = own / p.topk;
    float total = 0.0f;
    bool first = true;
#pragma unroll 8
    for (int other = token * p.topk; other < (token + 1) * p.topk; ++other) {
      const bool same = slot_id_[other] == id;
      total += same ? slot_weight_[other] : 0.0f;
      first = first && !(same && other < own);
    }
    if (!first) return;
    slot[entry][token] = own;
    weight[entry][token] = total;
  }

  int slot_id_[kMaxDecodeSlots];
  float slot_weight_[kMaxDecodeSlots];
  unsigned leaders_[kMaxDecodeSlots / 32];
};

}  // namespace ex
