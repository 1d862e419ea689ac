#include "moe/routing/topk.cuh"
#include "runtime/launch.cuh"

namespace ex {
namespace {

constexpr int kWarps = 4;

template <int kPerLane>
__global__ void __launch_bounds__(32 * kWarps, EX_TIER == 70) topk_softmax_kernel(const TopkParams p) {
  const int token = blockIdx.x * kWarps + warp_index();
  ptx::begin_kernel();
  if (token >= p.tokens) return;
  Choices choices = choose_experts<kPerLane>(p.router, token, p.experts, p.topk);
  weigh_choices(p.router, token, p.experts, p.topk, choices);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int rank = lane_index() + 32 * half, slot = token * p.topk + rank;
    if (rank >= p.topk) return;
    p.weights[slot] = choices.weights[half];
    p.ids.set(slot, choices.ids[half]);
    if (p.token_expert_indices) p.token_expert_indices.set(slot, rank * p.tokens + token);
  }
}

}  // namespace

void topk_softmax(const TopkParams& params, const Stream& stream) {
  with_experts_per_lane(params.experts, [&](auto per_lane) {
    launch(topk_softmax_kernel<decltype(per_lane)::value>, {dim3(ceil_div(params.tokens, kWarps)), dim3(32 * kWarps)},
           stream, params);
  });
}

}  // namespace ex
