// A stable counting sort of slots by expert. Blocks take runs of slots in order, and so do the warps of a block.
#include <algorithm>

#include "core/numeric.cuh"
#include "moe/routing/peers.cuh"
#include "moe/routing/routing.h"
#include "ptx/arch.cuh"
#include "runtime/launch.cuh"

namespace ex {
namespace {

constexpr int kSortThreads = 1024;
constexpr int kMaxBlocks = 64;  // each reads the counts of all

int block_count(int slots) { return std::clamp(ceil_div(slots, kSortThreads), 1, kMaxBlocks); }

struct SlotRun {
  int first, end;

  EX_DEVICE SlotRun part(int index, int parts) const {
    const int64_t length = round_up(ceil_div(end - first, parts), 32);
    return {static_cast<int>(min(first + index * length, int64_t{end})),
            static_cast<int>(min(first + (index + 1) * length, int64_t{end}))};
  }
};

EX_DEVICE void count_experts(const SortParams& p, SlotRun run, int thread, int threads, int* counts) {
#pragma unroll 4
  for (int slot = run.first + thread; slot < run.end; slot += threads) {
    const int expert = p.ids.in_range(slot, p.experts);
    if (expert >= 0) atomicAdd(counts + expert, 1);
  }
}

__global__ void __launch_bounds__(kSortThreads) count_slots_kernel(const SortParams p) {
  EX_DYNAMIC_SHARED(int, counts);
  for (int expert = threadIdx.x; expert < p.experts; expert += kSortThreads) counts[expert] = 0;
  __syncthreads();
  ptx::begin_kernel();
  count_experts(p, SlotRun{0, p.slots}.part(blockIdx.x, gridDim.x), threadIdx.x, kSortThreads, counts);
  __syncthreads();
  for (int expert = threadIdx.x; expert < p.experts; expert += kSortThreads) {
    p.scratch[blockIdx.x * p.experts + expert] = counts[expert];
  }
}

// By one warp: starts[e] is expert e's first row, and starts[experts] the padded total.
EX_DEVICE void find_starts(const SortParams& p, const int* sizes, int* starts) {
  const int share = ceil_div(p.experts, 32), first = lane_index() * share, end = min(first + share, p.experts);
  const auto padded = [&](int expert) {
    return p.block_size == 1 ? sizes[expert] : static_cast<int>(round_up(int64_t{sizes[expert]}, p.block_size));
  };
  int own = 0;
  for (int expert = first; expert < end; ++expert) own += padded(expert);
  int start = warp_inclusive_sum(own) - own;
  for (int expert = first; expert < end; ++expert) {
    starts[expert] = start;
    start += padded(expert);
  }
  if (lane_index() == 31) starts[p.experts] = start;
}

// By one warp. placed[e] counts the slots of expert e that come before.
EX_DEVICE void place_slots(const SortParams& p, SlotRun run, const int* starts, int* placed) {
  for (int first = run.first; first < run.end; first += 32) {
    const int slot = first + lane_index();
    const bool exists = slot < run.end;
    const int expert = exists ? p.ids.in_range(slot, p.experts) : -1;
    const float weight = exists && p.sorted_weights ? load_float(p.slot_weights, slot) : 0.0f;
    const unsigned peers = lanes_with(expert, p.experts);
    const int rank = __popc(peers & ((1u << lane_index()) - 1));
#ifdef EX_PORTABLE  // no barrier for one warp, so the first of the peers counts for them all
    const int taken = expert >= 0 && rank == 0 ? atomicAdd(placed + expert, __popc(peers)) : 0;
    const int before = shuffle(taken, expert < 0 ? 0 : __ffs(peers) - 1);
    const int row = expert < 0 ? -1 : starts[expert] + before + rank;
#else
    const int row = expert < 0 ? -1 : starts[expert] + placed[expert] + rank;
    __syncwarp();
    if (expert >= 0 && rank == 0) placed[expert] += __popc(peers);
    __syncwarp();
#endif
    if (exists && p.slot_rows) p.slot_rows[slot] = row;
    if (exists && p.escaped_rows) p.escaped_rows[slot] = 0;
    if (row < 0) continue;
    p.sorted_slots.set(row, slot);
    if (p.sorted_tokens) p.sorted_tokens[row] = slot / p.topk;
    if (p.sorted_weights) p.sorted_weights[row] = weight;
  }
}

// Everything that no slot writes: sizes, padding and tails.
EX_DEVICE void describe_experts(const SortParams& p, const int* sizes, const int* starts) {
  const int thread = blockIdx.x * kSortThreads + threadIdx.x, threads = gridDim.x * kSortThreads,
            total = starts[p.experts];
  for (int expert = thread; expert < p.experts; expert += threads) {
    if (p.sizes) p.sizes[expert] = sizes[expert];
    if (p.ends) p.ends[expert] = starts[expert + 1];
  }
  for (int expert = thread; p.starts && expert <= p.experts; expert += threads) p.starts[expert] = starts[expert];
  for (int row = total + thread; row < p.sorted_length; row += threads) p.sorted_slots.set(row, p.filler);
  if (p.tile_counters && thread == 0) *p.tile_counters = {};
  if (!p.padded_total) return;
  if (thread == 0) p.padded_total.set(0, total);
  for (int expert = thread / 32; expert < p.experts; expert += threads / 32) {
    const int start = starts[expert], end = starts[expert + 1];
    for (int row = start + sizes[expert] + lane_index(); row < end; row += 32) p.sorted_slots.set(row, p.filler);
    for (int block = start / p.block_size + lane_index(); block < end / p.block_size; block += 32) {
      p.block_experts.set(block, expert);
    }
  }
  for (int block = total / p.block_size + thread; block < p.block_experts_length; block += threads) {
    p.block_experts.set(block, -1);
  }
}

// Only the first `warps` warps place slots, because each needs a counter for every expert.
__global__ void __launch_bounds__(kSortThreads, EX_TIER == 60) place_slots_kernel(const SortParams p, const int warps) {
  EX_DYNAMIC_SHARED(int, counts);
  int* const sizes = counts + warps * p.experts;
  int* const earlier = sizes + p.experts;  // slots of earlier blocks; the starts take its place
  for (int i = threadIdx.x; i < (warps + 2) * p.experts; i += kSortThreads) counts[i] = 0;
  __syncthreads();
  ptx::begin_kernel();

  const int warp = warp_index();
  const SlotRun run = SlotRun{0, p.slots}.part(blockIdx.x, gridDim.x).part(warp, warps);
  if (warp < warps) count_experts(p, run, lane_index(), 32, counts + warp * p.experts);
  if (gridDim.x > 1) {
#pragma unroll 8
    for (unsigned i = threadIdx.x; i < gridDim.x * p.experts; i += kSortThreads) {
      const unsigned block = i / p.experts, expert = i % p.experts;
      const int count = p.scratch[i];
      if (block != blockIdx.x) atomicAdd(sizes + expert, count);
      if (block < blockIdx.x) atomicAdd(earlier + expert, count);
    }
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < p.experts; expert += kSortThreads) {
    const int before = earlier[expert];
    int placed = before;
#pragma unroll 8
    for (int w = 0; w < warps; ++w) {
      const int count = counts[w * p.experts + expert];
      counts[w * p.experts + expert] = placed;
      placed += count;
    }
    sizes[expert] += placed - before;
  }
  __syncthreads();
  int* const starts = earlier;
  if (warp == 0) find_starts(p, sizes, starts);
  __syncthreads();
  if (warp < warps) place_slots(p, run, starts, counts + warp * p.experts);
  describe_experts(p, sizes, starts);
}

}  // namespace

int64_t sort_scratch_ints(int slots, int experts) { return block_count(slots) > 1 ? block_count(slots) * experts : 0; }

void sort_slots(const SortParams& p, const Stream& stream) {
  constexpr int kCounters = 3 * kMaxTabledExperts;  // 48 KB, or 24 on the portable tier
  const int blocks = block_count(p.slots);
  const int warps = std::clamp(ceil_div(p.slots, 32), 1, std::min(kSortThreads / 32, kCounters / p.experts - 2));
  if (blocks > 1) launch(count_slots_kernel, {dim3(blocks), dim3(kSortThreads), 4 * p.experts}, stream, p);
  launch(place_slots_kernel, {dim3(blocks), dim3(kSortThreads), 4 * ((warps + 2) * p.experts + 1)}, stream, p, warps);
}

}  // namespace ex
