// The fused layer's sort of a moderate number of slots, whose time is all latency: one launch, a thread for each slot,
// and two barriers. Each block counts the other blocks' slots for itself.
#include "core/numeric.cuh"
#include "moe/routing/peers.cuh"
#include "moe/routing/routing.h"
#include "ptx/arch.cuh"
#include "runtime/launch.cuh"

namespace ex {
namespace {

constexpr int kBlockSlots = 1024;  // and the most experts
constexpr int kMostBlocks = 8;
// One SM is slow at so many scattered stores. So this many blocks do the same work, and each stores a share.
constexpr int kTwins = 4;

// Of one expert, a byte for each warp of the block.
struct alignas(16) WarpCounts {
  uint32_t words[8];

  EX_DEVICE int below(int warp) const {
    unsigned sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = __dp4a(words[i], __funnelshift_lc(0x01010101, 0, max(8 * warp - 32 * i, 0)), sum);
    return sum;
  }
};

template <typename Id>
__global__ void __launch_bounds__(kBlockSlots) short_sort_kernel(const SortParams p) {
  EX_DYNAMIC_SHARED(WarpCounts, warp_counts);
  // An expert's slots in other blocks, and in the upper half those in earlier blocks alone.
  __shared__ unsigned elsewhere[kBlockSlots];
  // Where this block's slots of an expert start, within its run of 32 experts, and the slots of each run.
  __shared__ int starts[kBlockSlots], totals[32];
  const int thread = threadIdx.x, slot = blockIdx.x * kBlockSlots + thread;
  const auto expert_of = [&](int any) {
    const Id id = static_cast<const Id*>(p.ids.data)[min(any, p.slots - 1)];
    return any < p.slots && id >= 0 && id < p.experts ? static_cast<int>(id) : -1;
  };
  if (thread < p.experts) warp_counts[thread] = {};
  elsewhere[thread] = 0;
  const int token = slot / p.topk;
  __syncthreads();
  ptx::begin_kernel();

  const int expert = expert_of(slot);
  const float weight = load_float(p.slot_weights, min(slot, p.slots - 1));
  if (gridDim.x > 1) {
    int others[kMostBlocks];
#pragma unroll
    for (int block = 0; block < kMostBlocks; ++block) others[block] = expert_of(block * kBlockSlots + thread);
#pragma unroll
    for (int block = 0; block < kMostBlocks; ++block) {
      if (others[block] < 0 || block == blockIdx.x) continue;
      atomicAdd(elsewhere + others[block], block < blockIdx.x ? 0x10001 : 1);
    }
  }
  const unsigned peers = lanes_with(expert, p.experts);
  const int rank = __popc(peers & ((1u << lane_index()) - 1));
  if (expert >= 0 && rank == 0) reinterpret_cast<uint8_t*>(warp_counts + expert)[thread / 32] = __popc(peers);
  __syncthreads();

  const int size = thread < p.experts ? warp_counts[thread].below(32) + elsewhere[thread] % 0x10000 : 0;
  const int end = warp_inclusive_sum(size);
  starts[thread] = end - size + elsewhere[thread] / 0x10000;
  if (lane_index() == 31) totals[thread / 32] = end;
  __syncthreads();

  const int total = totals[lane_index()], reach = warp_inclusive_sum(total);
  const int first_row = shuffle(reach - total, expert / 32), placed = shuffle(reach, 31);
  const int warp_start = shuffle(reach - total, thread / 32);
  if (expert >= 0 && thread / 32 % kTwins == blockIdx.y) {
    const int row = first_row + starts[expert] + warp_counts[expert].below(thread / 32) + rank;
    static_cast<int*>(p.sorted_slots.data)[row] = slot;
    p.sorted_tokens[row] = token;
    p.sorted_weights[row] = weight;
  }
  if (blockIdx.y > 0) return;
  if (blockIdx.x == 0 && thread < p.experts) p.sizes[thread] = size, p.starts[thread] = warp_start + end - size;
  if (slot == 0) *p.tile_counters = {}, p.starts[p.experts] = placed;
  if (slot >= p.slots) return;
  if (slot >= placed) static_cast<int*>(p.sorted_slots.data)[slot] = p.filler;
  if (p.escaped_rows) p.escaped_rows[slot] = 0;
}

}  // namespace

void sort_layer_slots(const SortParams& p, const Stream& stream) {
  if (p.slots > kMostBlocks * kBlockSlots || p.experts > kBlockSlots) return sort_slots(p, stream);
  launch(p.ids.wide ? short_sort_kernel<int64_t> : short_sort_kernel<int32_t>,
         {dim3(ceil_div(p.slots, kBlockSlots), kTwins), dim3(kBlockSlots), p.experts * int{sizeof(WarpCounts)}}, stream,
         p);
}

}  // namespace ex
