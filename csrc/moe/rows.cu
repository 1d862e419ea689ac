#include <algorithm>

#include "activation/gating.cuh"
#include "core/caching.cuh"
#include "core/vector.cuh"
#include "moe/rows.h"
#include "ptx/arch.cuh"
#include "runtime/launch.cuh"
#ifndef EX_PORTABLE
#include "activation/overflow.cuh"
#endif

namespace ex {
namespace {

constexpr int kThreads = 256;

template <typename T>
EX_DEVICE const T* input(const RowMap& map, int64_t row, int64_t column) {
  return static_cast<const T*>(map.in) + row * map.in_stride + column;
}

// Each of these computes one vector of the output.
struct Gate {
  Gating gating;

  template <typename T, int kSize>
  EX_DEVICE void operator()(const RowMap& map, int64_t row, int64_t column, Vector<T, kSize>& result) const {
    Vector<T, kSize> gate, up;
    gate.load(input<T>(map, row, column));
    up.load(input<T>(map, row, map.width + column));
    result.fill([&](int i) { return apply_gating(gating, gate[i], up[i]); });
  }
};

struct Combine {
  Combination how;

  EX_DEVICE int row_of(int slot, int slots) const {
    if (how.ids && how.ids.in_range(slot, how.experts) < 0) return -1;
    return how.slot_rows ? how.slot_rows.in_range(slot, slots) : slot;
  }

  template <typename T, int kSize>
  EX_DEVICE void operator()(const RowMap& map, int64_t token, int64_t column, Vector<T, kSize>& result) const {
    constexpr int kBatch = 8;  // loads in flight
    float sums[kSize] = {};
    for (int first = 0; first < how.topk; first += kBatch) {
      const int slot = token * how.topk + first;
      int rows[kBatch];
      Vector<T, kSize> values[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) rows[j] = first + j < how.topk ? row_of(slot + j, map.out_rows * how.topk) : -1;
#pragma unroll
      for (int j = 0; j < kBatch; ++j) values[j].load(input<T>(map, max(rows[j], 0), column));
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (rows[j] < 0) continue;
        const float weight = how.weights ? load_float(how.weights, slot + j) : 1.0f;
#pragma unroll
        for (int i = 0; i < kSize; ++i) sums[i] += weight * values[j][i];
      }
    }
#pragma unroll 4
    for (int j = 0; how.bias.rows && j < how.topk; ++j) {
      const int slot = token * how.topk + j, expert = how.ids.in_range(slot, how.experts);
      Vector<T, kSize> bias;
      bias.load(static_cast<const T*>(how.bias.rows) + max(expert, 0) * how.bias.stride + column);
      const float weight = load_float(how.bias.weights, slot);
#pragma unroll
      for (int i = 0; i < kSize; ++i) sums[i] += expert < 0 ? 0.0f : weight * bias[i];
    }
    result.fill([&](int i) { return sums[i]; });
  }
};

template <typename T, int kSize, typename Compute>
__global__ void __launch_bounds__(kThreads, 2) map_rows_kernel(const RowMap map, const Compute compute) {
  ptx::begin_kernel();
  const int64_t row_vectors = map.width / kSize, index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= map.out_rows * row_vectors) return;
  Vector<T, kSize> result;
  compute(map, index / row_vectors, index % row_vectors * kSize, result);
  result.store(static_cast<T*>(map.out) + index * kSize);
}

template <typename T>
bool has_whole_vectors(const RowMap& map) {
  return map.width % kVectorSize<T> == 0 && map.in_stride % kVectorSize<T> == 0 &&
         reinterpret_cast<uintptr_t>(map.in) % 16 == 0;
}

template <typename Compute>
void map_rows(const RowMap& map, const Compute& compute, const Stream& stream) {
  dispatch_float(map.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWide = kVectorSize<T>;
    const bool wide = has_whole_vectors<T>(map);
    const dim3 grid(ceil_div(map.out_rows * map.width / (wide ? kWide : 1), kThreads));
    launch(wide ? map_rows_kernel<T, kWide, Compute> : map_rows_kernel<T, 1, Compute>, {grid, dim3(kThreads)}, stream,
           map, compute);
  });
}

// A warp for each row, which moves in Pieces: 16 bytes where the layout allows it, and else one element.
template <typename Piece>
__global__ void __launch_bounds__(kThreads)
    expand_rows_kernel(const RowMap map, const IndexView sorted_slots, const int topk, const UnusedRows unused) {
  ptx::begin_kernel();
  const int64_t row = int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32;
  if (row >= map.out_rows) return;
  const int slot = sorted_slots.in_range(row, map.out_rows);
  if (slot < 0 && unused == UnusedRows::kLeftAlone) return;
  const Piece* source = input<Piece>(map, slot / topk, 0);
  Piece* target = static_cast<Piece*>(map.out) + row * map.width;
  constexpr int kBatch = 4;  // loads in flight
  for (int64_t first = lane_index(); first < map.width; first += kBatch * 32) {
    Piece pieces[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (slot >= 0 && first + 32 * i < map.width) pieces[i] = source[first + 32 * i];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + 32 * i < map.width) store_write_back(target + first + 32 * i, pieces[i]);
    }
  }
}

#ifndef EX_PORTABLE
// A lane looks at four rows' marks, and a warp shrinks the rows that its lanes found. The block is small enough to wait
// beside a GEMM's.
__global__ void __launch_bounds__(128, EX_TIER == 90 ? 16 : 1)
    shrink_rows_kernel(uint4* rows, const int count, const int chunks, const uint8_t* escaped, float* weights) {
  ptx::release_dependents();
  ptx::wait_for_inputs();
  for (int first = 4 * (blockIdx.x * blockDim.x + threadIdx.x / 32 * 32); first < count;
       first += 4 * gridDim.x * blockDim.x) {
    bool marks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      marks[i] = first + 32 * i + lane_index() < count && escaped[first + 32 * i + lane_index()];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (marks[i]) weights[first + 32 * i + lane_index()] *= kShrink;
      for (unsigned left = lanes_where(marks[i]); left; left &= left - 1) {
        uint4* const row = rows + int64_t{first + 32 * i + __ffs(left) - 1} * chunks;
#pragma unroll 1
        for (int chunk = lane_index(); chunk < chunks; chunk += 32) row[chunk] = shrink(row[chunk]);
      }
    }
  }
}
#endif

}  // namespace

#ifndef EX_PORTABLE
void shrink_rows(void* rows, int count, int width, const uint8_t* escaped, float* weights, const Stream& stream) {
  const int blocks = std::min(ceil_div(count, 1024), 64);
  launch(shrink_rows_kernel, {dim3(blocks), dim3(128)}, stream, static_cast<uint4*>(rows), count, width / 8, escaped,
         weights);
}
#endif

void expand_rows(RowMap map, IndexView sorted_slots, int topk, UnusedRows unused, const Stream& stream) {
  dispatch_float(map.dtype, [&](auto zero) {
    using T = decltype(zero);
    auto* kernel = expand_rows_kernel<std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;
    if (has_whole_vectors<T>(map)) {
      kernel = expand_rows_kernel<uint4>;
      map.width /= kVectorSize<T>;
      map.in_stride /= kVectorSize<T>;
    }
    launch(kernel, {dim3(ceil_div(map.out_rows, kThreads / 32)), dim3(kThreads)}, stream, map, sorted_slots, topk,
           unused);
  });
}

void gate_rows(const RowMap& map, const Gating& gating, const Stream& stream) { map_rows(map, Gate{gating}, stream); }

void combine_rows(const RowMap& map, const Combination& combination, const Stream& stream) {
  map_rows(map, Combine{combination}, stream);
}

}  // namespace ex
