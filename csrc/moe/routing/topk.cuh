// One warp ranks one token's experts.
#pragma once

#include "core/numeric.cuh"
#include "moe/routing/routing.h"
#include "ptx/arch.cuh"

namespace ex {

// Keys order as the floats do, with NaN as -inf and -0 as 0. No float has key 0, which stands for "not a candidate".
EX_DEVICE uint32_t rank_key(float x) {
  const uint32_t bits = __float_as_uint(fmaxf(x, -INFINITY) + 0.0f);
  return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000u);
}

EX_DEVICE float key_value(uint32_t key) { return __uint_as_float(key & 0x80000000u ? key ^ 0x80000000u : ~key); }

// Lane j holds choices j and j + 32.
struct Choices {
  int ids[2];
  uint32_t keys[2];
  float weights[2];

  // Takes the best of the lanes' offers as choice `rank`; the lowest id wins a tie. Returns its id.
  EX_DEVICE int elect(int rank, uint32_t& key, int id) {
#if defined(EX_PORTABLE) || __CUDA_ARCH__ < 800  // one chain of shuffles, and not two in a row
    const uint64_t offer = warp_max_by_shuffles(uint64_t{key} << 32 | static_cast<uint32_t>(~id));
    const uint32_t best = offer >> 32;
    const int winner = ~static_cast<uint32_t>(offer);
#else
    const uint32_t best = warp_max(key);
    const int winner = ~warp_max(key == best ? ~id : 0);
#endif
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rank != lane_index() + 32 * half) continue;
      ids[half] = winner;
      keys[half] = best;
    }
    key = best;
    return winner;
  }
};

// Lane l looks after experts l, l + 32, ... and keeps their keys in registers, best first.
template <int kPerLane>
EX_DEVICE void choose_from_registers(uint32_t (&keys)[kPerLane], int topk, Choices& choices) {
  static_assert(kPerLane <= 16, "`order` has four bits for each");
  uint32_t places[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) places[i] = i;
#pragma unroll
  for (int round = 0; round < kPerLane; ++round) {  // odd-even transposition: stable, so ties keep the lower id first
#pragma unroll
    for (int i = round % 2; i + 1 < kPerLane; i += 2) {
      const uint32_t key = keys[i], place = places[i];
      const bool swaps = keys[i + 1] > key;
      keys[i] = max(key, keys[i + 1]);
      keys[i + 1] = min(key, keys[i + 1]);
      places[i] = swaps ? places[i + 1] : place;
      places[i + 1] = swaps ? place : places[i + 1];
    }
  }
  std::conditional_t<(kPerLane > 8), uint64_t, uint32_t> order = 0;
#pragma unroll
  for (int i = kPerLane - 1; i >= 0; --i) order = order * 16 + places[i];
#pragma unroll 1
  for (int rank = 0; rank < topk; ++rank) {
    uint32_t key = keys[0];
    const int id = order % 16 * 32 + lane_index();
    if (choices.elect(rank, key, id) != id) continue;
    order /= 16;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = i + 1 < kPerLane ? keys[i + 1] : 0;
  }
}

// For any number of experts: each round looks again for the best that ranks after the last choice.
template <typename KeyOf>
EX_DEVICE void choose_by_rescanning(KeyOf key_of, int experts, int topk, Choices& choices) {
  uint32_t last_key = ~0u;
  int last_id = -1;
  for (int rank = 0; rank < topk; ++rank) {
    uint32_t best = 0;
    int best_id = 0;
    for (int id = lane_index(); id < experts; id += 32) {
      const uint32_t key = key_of(id);
      if (key > best && (key < last_key || (key == last_key && id > last_id))) best = key, best_id = id;
    }
    last_id = choices.elect(rank, best, best_id);
    last_key = best;
  }
}

// Softmax's numerator. Logits of +inf share the whole weight, and a row of -inf has none.
EX_DEVICE float softmax_term(uint32_t key, float top) {
  const float x = key_value(key);
  return key == 0 || x == -INFINITY ? 0.0f : x == top ? 1.0f : expf(x - top);
}

EX_DEVICE uint32_t load_key(const Router& router, int64_t token, int id) {
  return rank_key(load_float(router.logits, token * router.token_stride, id));
}

// kPerLane is at least experts / 32, or 0 for any number. The bits do not depend on it.
template <int kPerLane>
EX_DEVICE Choices choose_experts(const Router& router, int64_t token, int experts, int topk) {
  Choices choices{};
  if constexpr (kPerLane == 0) {
    choose_by_rescanning([&](int id) { return load_key(router, token, id); }, experts, topk, choices);
  } else {
    uint32_t keys[kPerLane];
    with_float_type(router.logits.dtype, [&](auto zero) {  // outside the loop, so that all loads are in flight together
      const auto* row = static_cast<const decltype(zero)*>(router.logits.data) + token * router.token_stride;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int id = lane_index() + 32 * i;
        const uint32_t key = rank_key(to_float(row[min(id, experts - 1) * router.logits.stride]));
        keys[i] = id < experts ? key : 0;
      }
    });
    choose_from_registers(keys, topk, choices);
  }
  return choices;
}

EX_DEVICE void weigh_choices(const Router& router, int64_t token, int experts, int topk, Choices& choices) {
  const float top = key_value(shuffle(choices.keys[0], 0));
  const float terms[2] = {softmax_term(choices.keys[0], top), topk > 32 ? softmax_term(choices.keys[1], top) : 0.0f};
  float total = terms[0] + terms[1];
  if (!router.renormalize) {
    total = 0.0f;
    for (int id = lane_index(); id < experts; id += 32) total += softmax_term(load_key(router, token, id), top);
  }
  const float scale = 1.0f / fmaxf(warp_sum(total), 1.0f);  // the sum is 0, or holds the top's 1
  choices.weights[0] = terms[0] * scale;
  choices.weights[1] = terms[1] * scale;
}

// Calls body(std::integral_constant<int, kPerLane>) for this number of experts.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <typename Body>
EX_HOST_DEVICE void with_experts_per_lane(int experts, Body&& body) {
  if (experts <= 64) return body(std::integral_constant<int, 2>());
  if (experts <= 128) return body(std::integral_constant<int, 4>());
  if (experts <= 256) return body(std::integral_constant<int, 8>());
  if (experts <= 512) return body(std::integral_constant<int, 16>());
  body(std::integral_constant<int, 0>());
}

}  // namespace ex
