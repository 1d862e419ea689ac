// One block looks the experts up and updates the cache's table. The whole GPU then makes the copies that it listed.
#include <algorithm>

#include "moe/fetch.h"
#include "moe/routing/routing.h"
#include "ptx/arch.cuh"
#include "runtime/launch.cuh"

namespace ex {
namespace {

constexpr int kLookupThreads = 512;
constexpr int kCopyThreads = 256;
constexpr int kLoads = 4;  // that a thread has in flight
constexpr int kChunkUnits = kCopyThreads * kLoads;
constexpr int kMaxAge = 1 << 30;
constexpr int kHits = 0, kMisses = 1;
constexpr int kNotNamed = -2, kNotCached = -1;  // in place of an expert's line
static_assert(sizeof(uint4) == kFetchUnit);

// A hit is read from its line. A miss is also written to its line, unless that is -1.
struct Move {
  int expert, line;
};

struct Moves {
  int* counts;  // of hits and misses
  Move* lists;  // [2][experts]
};

// By one warp. `victims` has the lines that may be replaced, in order, and then -1.
EX_DEVICE void list_moves(const FetchParams& p, const Moves& moves, const int* line_of, const int16_t* victims) {
  const unsigned lanes_before = (1u << lane_index()) - 1;
  int hits = 0, misses = 0;
  for (int first = 0; first < p.experts; first += 32) {
    const int expert = first + lane_index();
    const bool wanted = expert < p.experts && line_of[expert] != kNotNamed, hit = wanted && line_of[expert] >= 0;
    const unsigned hit_lanes = lanes_where(hit), miss_lanes = lanes_where(wanted && !hit);
    if (hit) {
      moves.lists[hits + __popc(hit_lanes & lanes_before)] = {expert, line_of[expert]};
    } else if (wanted) {
      const int number = misses + __popc(miss_lanes & lanes_before), line = number < p.lines ? victims[number] : -1;
      moves.lists[p.experts + number] = {expert, line};
      if (line >= 0) p.held.set(line, expert), p.ages.set(line, 0);
    }
    hits += __popc(hit_lanes);
    misses += __popc(miss_lanes);
  }
  if (const int kind = lane_index(); kind <= kMisses) {
    const int count = kind == kHits ? hits : misses;
    moves.counts[kind] = count;
    p.counts.set(kind, p.counts[kind] + count);
  }
}

__global__ void __launch_bounds__(kLookupThreads, 1) look_up_experts_kernel(const FetchParams p, const Moves moves) {
  __shared__ int line_of[kMaxTabledExperts];
  __shared__ int staleness[kMaxTabledExperts];  // by line; -1 if this call needs it
  __shared__ int16_t victims[kMaxTabledExperts];
  for (int expert = threadIdx.x; expert < p.experts; expert += kLookupThreads) line_of[expert] = kNotNamed;
  __syncthreads();
  ptx::begin_kernel();
  for (int slot = threadIdx.x; slot < p.slots; slot += kLookupThreads) {
    if (const int expert = p.ids.in_range(slot, p.experts); expert >= 0) atomicMax(line_of + expert, kNotCached);
  }
  __syncthreads();
  for (int line = threadIdx.x; line < p.lines; line += kLookupThreads) {
    const int expert = p.held.in_range(line, p.experts), age = p.ages.clamped(line, 0, kMaxAge);
    const bool needed = expert >= 0 && line_of[expert] != kNotNamed;
    if (needed) atomicMax(line_of + expert, line);
    staleness[line] = needed ? -1 : expert < 0 ? kMaxAge + 1 : age;
    victims[line] = -1;
    p.ages.set(line, needed ? 0 : min(age + 1, kMaxAge));
  }
  __syncthreads();
  for (int line = threadIdx.x; line < p.lines; line += kLookupThreads) {
    const int own = staleness[line];
    if (own < 0) continue;
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < p.lines; ++other) rank += staleness[other] > own - (other < line);
    victims[rank] = static_cast<int16_t>(line);
  }
  __syncthreads();
  if (threadIdx.x < 32) list_moves(p, moves, line_of, victims);
}

// Hits and misses have blocks of their own (y), so that copies within the GPU do not wait for the bus.
__global__ void __launch_bounds__(kCopyThreads, 4) copy_experts_kernel(const FetchParams p, const Moves moves) {
  __shared__ int starts[kMaxExpertParts + 1];  // in units
  ptx::begin_kernel();
  const int kind = blockIdx.y, chunks = ceil_div(p.units, kChunkUnits), items = moves.counts[kind] * chunks;
  if (blockIdx.x >= items) return;
  if (threadIdx.x < p.parts) {
    starts[threadIdx.x + 1] = p.part_sizes.clamped(threadIdx.x, 0, p.units * kFetchUnit) / kFetchUnit;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    starts[0] = 0;
    for (int part = 0; part < p.parts; ++part) starts[part + 1] = min(starts[part] + starts[part + 1], p.units);
  }
  __syncthreads();
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const Move move = moves.lists[kind * p.experts + item / chunks];
    const int first = item % chunks * kChunkUnits + threadIdx.x;
    uint4* const line = move.line < 0 ? nullptr : static_cast<uint4*>(p.cache) + int64_t{move.line} * p.units;
    const uint4* const row = kind == kHits ? line : static_cast<const uint4*>(p.store) + int64_t{move.expert} * p.units;
    uint4 values[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * kCopyThreads < p.units) values[i] = row[first + i * kCopyThreads];
    }
    int part = 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int unit = first + i * kCopyThreads;
      if (unit >= p.units) continue;
      if (kind == kMisses && line) line[unit] = values[i];
      while (part < p.parts && unit >= starts[part + 1]) ++part;
      if (part == p.parts) continue;
      const int64_t start = starts[part], size = starts[part + 1] - start;
      static_cast<uint4*>(p.out)[start * p.experts + move.expert * size + (unit - start)] = values[i];
    }
  }
}

}  // namespace

int64_t fetch_scratch_bytes(const FetchParams& p) { return 2 * sizeof(int) + 2 * sizeof(Move) * p.experts; }

void fetch_experts(const FetchParams& p, void* scratch, const Stream& stream) {
  if (p.slots == 0) return;
  int* const counts = static_cast<int*>(scratch);
  const Moves moves{counts, reinterpret_cast<Move*>(counts + 2)};
  launch(look_up_experts_kernel, {dim3(1), dim3(kLookupThreads)}, stream, p, moves);
  const int items = std::min(p.slots, p.experts) * ceil_div(p.units, kChunkUnits);
  launch(copy_experts_kernel, {dim3(std::min(items, 2 * stream.device.sm_count), 2), dim3(kCopyThreads)}, stream, p,
         moves);
}

}  // namespace ex
