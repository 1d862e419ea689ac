// Deals a grid of clusters to a small batch by its real lengths, so that one launch serves whatever the bound allows.
//
// A unit gets 1, 2, 4 or 8 blocks. The units with most come first, so each one's blocks lie in one cluster.
#pragma once

#include "attention/common/work.cuh"

namespace ex::attention {

constexpr int kMaxCluster = 8;
constexpr int kMostDealtSequences = 32;  // a lane for each

// By one warp: leaves this block's work in `target`, which gets no rows if the block is spare. The grid has at least
// a block for each unit.
template <int kTileKeys, int kStepKeys>
EX_DEVICE void deal_work(Work& target, const Params& params, int sm_count) {
  constexpr uint32_t kUnsplitSteps = 2;  // take no longer than one step and a merge within the cluster
  Work work = make_work(params, min(lane_index(), params.sequences - 1), 0, 0, kDecodeRows);
  const bool used = lane_index() < params.sequences && work.rows > 0;
  const uint32_t steps = used ? ceil_div(work.key_end - work.key_begin, kStepKeys) : 0, longest = warp_max(steps);

  // Pieces may be a little longer than an SM's share, and need not be shorter than the longest unit's.
  const float share = warp_sum(steps) * params.kv_heads * __fdividef(1.25f, sm_count);
  uint32_t most_steps =
      longest <= kUnsplitSteps ? kUnsplitSteps : max(ceil_div(longest, kMaxCluster), static_cast<uint32_t>(share));
  int pieces, first_block;
  while (true) {
    pieces = !used ? 0 : steps <= most_steps ? 1 : steps <= 2 * most_steps ? 2 : steps <= 4 * most_steps ? 4 : 8;
    int blocks = first_block = 0;
#pragma unroll
    for (int size = kMaxCluster; size > 0; size /= 2) {
      const uint32_t alike = __ballot_sync(kAllLanes, pieces == size);
      if (pieces == size) first_block = blocks + __popc(alike & ((1u << lane_index()) - 1)) * params.kv_heads * size;
      blocks += __popc(alike) * params.kv_heads * size;
    }
    if (blocks <= gridDim.x) break;
    most_steps += most_steps / 4 + 1;
  }

  const uint32_t local = blockIdx.x - first_block;
  const bool owns = local < pieces * params.kv_heads;
  if (!__any_sync(kAllLanes, owns) && lane_index() == 0) target.rows = 0;
  if (!owns) return;
  work.kv_head = local >> (__ffs(pieces) - 1);
  if (pieces > 1) keep_piece(work, local & (pieces - 1), pieces, kTileKeys);
  target = work;
}

}  // namespace ex::attention
