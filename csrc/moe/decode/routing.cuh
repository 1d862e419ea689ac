// The routing of a few tokens. Each block works it out for itself, which is quicker than a launch.
#pragma once

#include "moe/layer.h"
#include "moe/routing/topk.cuh"
#include "ptx/memory.cuh"

namespace ex {

// An entry is one expert that some token uses.
struct alignas(16) EntryTable {
  int entries;
  int expert[kMaxDecodeSlots];
  alignas(8) int8_t slot[kMaxDecodeSlots][kMaxDecodeTokens];  // the token's first slot with this expert, or -1
  float weight[kMaxDecodeSlots][kMaxDecodeTokens];            // summed over its slots with this expert

  // By the whole block.
  EX_DEVICE void copy_from(const EntryTable& other) {
    for (int i = threadIdx.x; i < sizeof(EntryTable) / sizeof(uint4); i += blockDim.x) {
      reinterpret_cast<uint4*>(this)[i] = reinterpret_cast<const uint4*>(&other)[i];
    }
  }
};

// Lives in shared memory. Both steps are by the whole block, which has at least kMaxDecodeSlots threads.
struct DecodeRouting : EntryTable {
  // May come before the wait for the kernel ahead.
  static EX_DEVICE void prefetch(const LayerRouting& p) {
    const FloatView& logits = p.router.logits;
    const int token = warp_index(), expert = lane_index() * 8;
    if (p.ids || token >= p.tokens || expert >= p.experts) return;
    const int64_t index = token * p.router.token_stride + expert * logits.stride;
    ptx::prefetch_l2(static_cast<const char*>(logits.data) + index * (logits.dtype == DType::kFloat32 ? 4 : 2));
  }

  // Reads no global memory.
  EX_DEVICE void clear() {
    static_assert(kMaxExperts / 32 == kMaxDecodeSlots);
    if (threadIdx.x < kMaxDecodeSlots) *reinterpret_cast<int2*>(slot[threadIdx.x]) = {-1, -1}, used_[threadIdx.x] = 0;
    __syncthreads();
  }

  // Unless it `weighs`, the weights may be left zero.
  EX_DEVICE void build(const LayerRouting& p, bool weighs) {
    const bool distinct = !p.ids && p.tokens == 1;  // so each choice is an entry
    read_slots(p, weighs, [&](int own, int id, float share) {
      if (distinct) {
        expert[own] = id, slot[own][0] = own, weight[own][0] = share;
        if (own == 0) entries = p.topk;
      } else {
        slot_id_[own] = id, slot_weight_[own] = share;
        if (id >= 0) atomicOr(used_ + id / 32, 1u << id % 32);
      }
    });
    __syncthreads();
    if (distinct) return;
    const int own = threadIdx.x, id = own < p.slots() ? slot_id_[own] : -1;
    if (own == blockDim.x - 1) entries = used_below(p.experts);
    if (id >= 0) enter(p, own, id);
    __syncthreads();
  }

 private:
  // Calls body(slot, id, weight) once for each slot.
  template <typename Body>
  static EX_DEVICE void read_slots(const LayerRouting& p, bool weighs, Body body) {
    if (p.ids) {
      if (threadIdx.x < p.slots())
        body(threadIdx.x, p.ids.in_range(threadIdx.x, p.experts), load_float(p.weights, threadIdx.x));
      return;
    }
    for (int token = warp_index(); token < p.tokens; token += blockDim.x / 32) {
      Choices choices;
      with_experts_per_lane(p.experts, [&](auto per_lane) {
        choices = choose_experts<decltype(per_lane)::value>(p.router, token, p.experts, p.topk);
      });
      if (weighs) weigh_choices(p.router, token, p.experts, p.topk, choices);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int rank = lane_index() + 32 * half;
        if (rank < p.topk) body(token * p.topk + rank, choices.ids[half], choices.weights[half]);
      }
    }
  }

  EX_DEVICE int used_below(int id) const {
    int count = 0;
#pragma unroll 1
    for (int first = 0; first < id; first += 128) {
      const uint4 bits = *reinterpret_cast<const uint4*>(used_ + first / 32);
      const auto below = [&](uint32_t word, int i) {
        return __popc(word & __funnelshift_lc(~0u, 0, max(id - first - 32 * i, 0)));
      };
      count += below(bits.x, 0) + below(bits.y, 1) + below(bits.z, 2) + below(bits.w, 3);
    }
    return count;
  }

  EX_DEVICE void enter(const LayerRouting& p, int own, int id) {
    const int entry = used_below(id), token = __float2int_rz(__fdividef(own + 0.5f, p.topk));
    float total = slot_weight_[own];
    if (p.ids) {  // a token may name one expert twice
      total = 0.0f;
      bool first = true;
#pragma unroll 4
      for (int other = token * p.topk; other < (token + 1) * p.topk; ++other) {
        const bool same = slot_id_[other] == id;
        total += same ? slot_weight_[other] : 0.0f;
        first = first && !(same && other < own);
      }
      if (!first) return;
    }
    atomicExch(&expert[entry], id);  // several tokens may write the same
    slot[entry][token] = own;
    weight[entry][token] = total;
  }

  int slot_id_[kMaxDecodeSlots];
  float slot_weight_[kMaxDecodeSlots];
  alignas(16) uint32_t used_[kMaxExperts / 32];  // a bit for each expert
};

}  // namespace ex
