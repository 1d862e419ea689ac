#include <algorithm>

#include "gemm/gating.cuh"
#include "moe/rows.h"
#include "ptx/memory.cuh"
#include "runtime/launch.cuh"

namespace ex {
namespace {

constexpr int kThreads = 256;

template <typename T>
EX_DEVICE const T* input(const RowMap& map, int64_t row, int64_t column) {
  return static_cast<const T*>(map.in) + row * map.in_stride + column;
}

// Each of these computes one vector of the output.
struct Expand {
  IndexView sorted_slots;
  int topk;

  template <typename T, int kSize>
  EX_DEVICE void operator()(const RowMap& map, int64_t row, int64_t column, Vector<T, kSize>& result) const {
    const int slot = sorted_slots.in_range(row, map.out_rows);
    result = slot < 0 ? Vector<T, kSize>{} : Vector<T, kSize>::load(input<T>(map, slot / topk, column));
  }
};

struct Gate {
  Gating gating;

  template <typename T, int kSize>
  EX_DEVICE void operator()(const RowMap& map, int64_t row, int64_t column, Vector<T, kSize>& result) const {
    const auto gate = Vector<T, kSize>::load(input<T>(map, row, column));
    const auto up = Vector<T, kSize>::load(input<T>(map, row, map.width + column));
#pragma unroll
    for (int i = 0; i < kSize; ++i) result.set(i, apply_gating(gating, gate.get(i), up.get(i)));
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
      for (int j = 0; j < kBatch; ++j) values[j] = Vector<T, kSize>::load(input<T>(map, max(rows[j], 0), column));
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (rows[j] < 0) continue;
        const float weight = how.weights ? load_float(how.weights, slot + j) : 1.0f;
#pragma unroll
        for (int i = 0; i < kSize; ++i) sums[i] += weight * values[j].get(i);
      }
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) result.set(i, sums[i]);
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

template <typename Compute>
void map_rows(const RowMap& map, const Compute& compute, const Stream& stream) {
  dispatch_float(map.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWide = Vector<T>::size;
    const bool wide =
        map.width % kWide == 0 && map.in_stride % kWide == 0 && reinterpret_cast<uintptr_t>(map.in) % 16 == 0;
    const dim3 grid(ceil_div(map.out_rows * map.width / (wide ? kWide : 1), kThreads));
    launch(wide ? map_rows_kernel<T, kWide, Compute> : map_rows_kernel<T, 1, Compute>, {grid, dim3(kThreads)}, stream,
           map, compute);
  });
}

// A warp for each row.
__global__ void __launch_bounds__(kThreads)
    copy_sorted_rows_kernel(const RowMap map, const int* sorted_slots, const int topk) {
  ptx::begin_kernel();
  const int64_t row = int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32;
  const int slot = row < map.out_rows ? sorted_slots[row] : -1;
  if (slot < 0) return;
  const uint16_t* source = input<uint16_t>(map, slot / topk, 0);
  uint16_t* target = static_cast<uint16_t*>(map.out) + row * map.width;
  constexpr int kBatch = 4, kStride = 32 * 8;  // loads in flight, and the values between them
  for (int64_t first = lane_index() * 8; first < map.width; first += kBatch * kStride) {
    uint4 chunks[kBatch];
#pragma unroll
    for (int64_t i = 0, at = first; i < kBatch; ++i, at += kStride) {
      chunks[i] = ptx::load_streaming(source + at, at < map.width);
    }
#pragma unroll
    for (int64_t i = 0, at = first; i < kBatch; ++i, at += kStride)
      ptx::store_global(target + at, chunks[i], at < map.width);
  }
}

}  // namespace

void copy_sorted_rows(const RowMap& map, const int* sorted_slots, int topk, const Stream& stream) {
  launch(copy_sorted_rows_kernel, {dim3(ceil_div(map.out_rows, kThreads / 32)), dim3(kThreads)}, stream, map,
         sorted_slots, topk);
}

void expand_rows(const RowMap& map, IndexView sorted_slots, int topk, const Stream& stream) {
  map_rows(map, Expand{sorted_slots, topk}, stream);
}

void gate_rows(const RowMap& map, const Gating& gating, const Stream& stream) { map_rows(map, Gate{gating}, stream); }

void combine_rows(const RowMap& map, const Combination& combination, const Stream& stream) {
  map_rows(map, Combine{combination}, stream);
}

}  // namespace ex
