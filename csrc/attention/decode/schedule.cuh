// How decode blocks share the keys. A unit is one KV head of one sequence.
#pragma once

#include "attention/common/work.cuh"
#include "core/numeric.cuh"

namespace ex::attention {

struct DecodePlan {
  // Each unit has this many blocks, which form a cluster; or 0 for a BalancedSchedule and a merge kernel.
  int cluster;
  WorkList list;
  // If not 0, the clusters are dealt to the units on the GPU (dealing.cuh), which has this many SMs.
  int dealing_sms;
  bool prefetches;
};

// Lays the units end to end, by their real lengths in tiles, and gives each block an equal stretch of that line.
// A block's first and last unit may be shared with its neighbours. Block b puts a unit's first piece in partial
// gridDim.x + b and any other piece in partial b. The merge kernel gets the shorter of two lists: every unit, or the
// last unit that each block began.
template <int kWarps, int kTeams, int kTileKeys>
class BalancedSchedule {
  static constexpr int kUnitCost = 2 * kTeams;  // in tiles: of filling the pipeline and merging the warps
  static constexpr int kLeastShare = 3 * kTeams;

 public:
  // Only thread 0 touches this after begin(). It is in shared memory to spare the main loop's registers.
  struct State {
    int64_t warp_costs[kWarps];
    uint32_t warp_longest[kWarps];
    int64_t share, left;
    int sequence, kv_head, done;  // where the rest of this block's stretch starts
  };

  // By the whole block.
  static EX_DEVICE void begin(State& state, const Params& params, const DecodePlan& plan) {
    const int each = ceil_div(params.sequences, kWarps * 32);
    const int first = min(static_cast<int>(threadIdx.x) * each, params.sequences);
    const int end = min(first + each, params.sequences);
    const auto cost_of = [&](int sequence) { return cost(make_work(params, sequence, 0, 0, kDecodeRows)); };
    int64_t own = 0;
    uint32_t longest = 0;
    for (int sequence = first; sequence < end; ++sequence) {
      const uint32_t unit = cost_of(sequence);
      own += unit;
      longest = max(longest, unit);
    }
    int64_t before = warp_inclusive_sum(own), total = 0;
    longest = warp_max(longest);
    if (lane_index() == 31) {
      state.warp_costs[threadIdx.x / 32] = before;
      state.warp_longest[threadIdx.x / 32] = longest;
    }
    if (threadIdx.x == 0) {
      state.left = 0;
      if (!lists_units(plan)) plan.list.works[blockIdx.x] = {};
    }
    __syncthreads();
    before -= own;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp < threadIdx.x / 32) before += state.warp_costs[warp];
      total += state.warp_costs[warp];
      longest = max(longest, state.warp_longest[warp]);
    }
    const int64_t share = max(ceil_div(total * params.kv_heads, int64_t{gridDim.x}), int64_t{kLeastShare});
    int64_t offset = blockIdx.x * share - before * params.kv_heads;
    if (lists_units(plan) && longest <= share + share / 4) {
      // A block for each unit: the bandwidth that the short ones leave goes to the long ones.
      const int sequence = blockIdx.x / params.kv_heads;
      if (sequence >= first && sequence < end) {
        state.share = state.left = each == 1 ? own : cost_of(sequence);
        state.sequence = sequence;
        state.kv_head = blockIdx.x % params.kv_heads;
        state.done = 0;
      }
    } else if (offset >= 0 && offset < own * params.kv_heads) {
      int sequence = first;
      int64_t unit = each == 1 ? own : cost_of(sequence);
      while (offset >= unit * params.kv_heads) {
        offset -= unit * params.kv_heads;
        unit = cost_of(++sequence);
      }
      state.share = state.left = share;
      state.sequence = sequence;
      state.kv_head = offset / unit;
      state.done = offset % unit;
    }
    __syncthreads();
  }

  // By one thread. A work without rows ends the stretch.
  static EX_DEVICE Work next(State& state, const Params& params, const DecodePlan& plan) {
    while (state.left > 0 && state.sequence < params.sequences) {
      Work work = make_work(params, state.sequence, state.kv_head, 0, kDecodeRows);
      const int unit = cost(work), from = state.done, to = min(from + state.left, int64_t{unit});
      work.rows = min(work.rows, plan.list.partials.rows);
      keep_tiles(work, max(from - kUnitCost, 0), max(to - kUnitCost, 0), kTileKeys);
      if (from > 0) {
        work.pieces = 2;  // or more; here it matters only that there are others
        work.partial = blockIdx.x;
      } else {
        if (to < unit) work.pieces += ceil_div(unit - to, static_cast<int>(min(state.share, int64_t{unit})));
        work.partial = gridDim.x + blockIdx.x;
        plan.list.works[lists_units(plan) ? state.sequence * params.kv_heads + state.kv_head : blockIdx.x] = work;
      }
      state.left -= to - from;
      state.done = 0;
      if (++state.kv_head == params.kv_heads) {
        state.kv_head = 0;
        ++state.sequence;
      }
      if (work.rows > 0) return work;
    }
    return {};
  }

 private:
  static EX_DEVICE int cost(const Work& work) { return kUnitCost + count_tiles(work, kTileKeys); }
  static EX_DEVICE bool lists_units(const DecodePlan& plan) { return plan.list.count < gridDim.x; }
};

}  // namespace ex::attention
