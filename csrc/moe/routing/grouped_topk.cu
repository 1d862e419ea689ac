// A block is one warp, which routes one token. Shared memory holds a key for each expert, then one for each group.
#include "moe/routing/grouped_topk.h"
#include "moe/routing/topk.cuh"
#include "runtime/launch.cuh"

namespace ex {
namespace {

EX_DEVICE float precise_sigmoid(float x) { return 1.0f / (1.0f + expf(-fmaxf(x, -INFINITY))); }  // NaN counts as -inf

// The sum of a group's two best scores. Without a bias the keys are of logits, which rank better than their sigmoids.
EX_DEVICE float group_score(const uint32_t* keys, int size, bool biased) {
  uint32_t best = 0, second = 0;
  for (int step = 0, i = lane_index() % size; step < size; ++step, i = i + 1 < size ? i + 1 : 0) {  // a bank a lane
    second = max(second, min(best, keys[i]));
    best = max(best, keys[i]);
  }
  const auto score = [&](uint32_t key) {
    return key == 0 ? 0.0f : biased ? key_value(key) : precise_sigmoid(key_value(key));
  };
  return score(best) + score(second);
}

// Takes the experts of all but the best groups out of the running.
EX_DEVICE void drop_groups(const GroupedTopkParams& p, uint32_t* keys) {
  const int size = p.experts / p.groups;
  uint32_t* group_keys = keys + p.experts;
  for (int group = lane_index(); group < p.groups; group += 32) {
    group_keys[group] = rank_key(group_score(keys + group * size, size, static_cast<bool>(p.bias)));
  }
  sync_every_warp();
  Choices kept{};
  choose_by_rescanning([&](int group) { return group_keys[group]; }, p.groups, p.kept_groups, kept);
  const int last = shuffle(p.kept_groups > 32 ? kept.ids[1] : kept.ids[0], (p.kept_groups - 1) % 32);
  const uint32_t last_key = group_keys[last];
  for (int id = lane_index(); id < p.experts; id += 32) {
    const int group = id / size;
    if (group_keys[group] < last_key || (group_keys[group] == last_key && group > last)) keys[id] = 0;
  }
}

__global__ void __launch_bounds__(32) grouped_topk_kernel(const GroupedTopkParams p) {
  EX_DYNAMIC_SHARED(uint32_t, expert_keys);
  const int64_t token = blockIdx.x;
  const auto logit = [&](int id) { return load_float(p.router.logits, token * p.router.token_stride, id); };
  ptx::begin_kernel();
#pragma unroll 4
  for (int id = lane_index(); id < p.experts; id += 32) {
    expert_keys[id] = rank_key(p.bias ? precise_sigmoid(logit(id)) + load_float(p.bias, id) : logit(id));
  }
  sync_every_warp();
  if (p.kept_groups < p.groups) drop_groups(p, expert_keys);
  Choices choices{};
  choose_by_rescanning([&](int id) { return expert_keys[id]; }, p.experts, p.topk, choices);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    choices.weights[half] = lane_index() + 32 * half < p.topk ? precise_sigmoid(logit(choices.ids[half])) : 0.0f;
  }
  const float total = p.router.renormalize ? warp_sum(choices.weights[0] + choices.weights[1]) + 1e-20f : 1.0f;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int rank = lane_index() + 32 * half;
    if (rank >= p.topk) return;
    p.weights[token * p.topk + rank] = choices.weights[half] / total * p.scale;
    p.ids[token * p.topk + rank] = choices.ids[half];
  }
}

}  // namespace

void grouped_topk(const GroupedTopkParams& params, const Stream& stream) {
  const int shared_bytes = (params.experts + params.groups) * sizeof(uint32_t);
  launch(grouped_topk_kernel, {dim3(params.tokens), dim3(32), shared_bytes}, stream, params);
}

}  // namespace ex
