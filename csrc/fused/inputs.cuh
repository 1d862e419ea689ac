// How a block works out the inputs of inputs.h. Each function calls `meanwhile()` once, as soon as its first loads are
// on their way, and `store(row, chunk, values)` with each chunk of the result.
#pragma once

#include "activation/gating.cuh"
#include "core/any_floats.cuh"
#include "core/vector.cuh"
#include "fused/inputs.h"

namespace ex {

EX_DEVICE void apply_norm(const NormWeight& weight, const AnyFloats& chunk, float factor, float (&values)[8]) {
  float own[8];
  chunk.unpack(weight.values.dtype, own);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = values[i] * factor * (own[i] + weight.offset);
}

EX_DEVICE float sum_of_squares(const float (&values)[8]) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < 8; ++i) sum = fmaf(values[i], values[i], sum);
  return sum;
}

EX_DEVICE float inverse_rms(const NormWeight& weight, float squares) {
  return rsqrtf(__fdividef(squares, weight.width) + weight.eps);
}

template <typename T>
EX_DEVICE Vector<T, 8> rounded(const float (&values)[8]) {
  Vector<T, 8> vector;
  vector.fill([&](int i) { return values[i]; });
  return vector;
}

template <typename T>
class ResidualChunk {
 public:
  EX_DEVICE void load(const ResidualNorm& p, int64_t row, int chunk) {
    x_.load(static_cast<const T*>(p.x) + row * p.x_stride + 8 * chunk);
    if (p.extra) extra_.load(static_cast<const T*>(p.extra) + row * p.extra_stride + 8 * chunk);
    if (p.residual) residual_.load(p.residual + row * p.residual_stride + 8 * chunk);
  }

  EX_DEVICE void add_up(const ResidualNorm& p, float (&total)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) total[i] = fmaf(p.scale, x_[i] + extra_[i], residual_[i]);
  }

 private:
  Vector<T, 8> x_, extra_;
  Vector<float, 8> residual_;
};

// By the whole block, whose warps share `rows` rows evenly. A thread keeps its first chunk, and reads any others twice.
// If it `publishes`, it also writes `normed` and `total`.
template <typename T, typename Meanwhile, typename Store>
EX_DEVICE void normalize_rows(const ResidualNorm& p, int64_t first_row, int rows, int row_warps, bool publishes,
                              Meanwhile meanwhile, Store store) {
  __shared__ float warp_squares[kWarpSize];
  const int warp = threadIdx.x / kWarpSize, own_row = __float2int_rz(__fdividef(warp + 0.5f, row_warps));
  const int64_t row = first_row + own_row;
  const int threads = row_warps * kWarpSize, first = own_row < rows ? threadIdx.x - own_row * threads : p.chunks;
  ResidualChunk<T> held;
  AnyFloats weight;
  if (first < p.chunks) held.load(p, row, first), weight.load(p.weight.values, 8 * first);
  meanwhile();

  float total[8];
  held.add_up(p, total);
  float squares = sum_of_squares(total);
#pragma unroll 2
  for (int chunk = first + threads; chunk < p.chunks; chunk += threads) {
    ResidualChunk<T> next;
    float values[8];
    next.load(p, row, chunk);
    next.add_up(p, values);
    squares += sum_of_squares(values);
  }
  squares = warp_sum(squares);
  if (lane_index() == 0) warp_squares[warp] = squares;
  __syncthreads();
  squares = warp_sum(own_row < rows && lane_index() < row_warps ? warp_squares[own_row * row_warps + lane_index()] : 0);

  const float factor = inverse_rms(p.weight, squares);
#pragma unroll 1
  for (int chunk = first; chunk < p.chunks; chunk += threads) {
    if (chunk != first) held.load(p, row, chunk), weight.load(p.weight.values, 8 * chunk), held.add_up(p, total);
    const int64_t place = 8 * (row * p.chunks + chunk);
    if (publishes) rounded<float>(total).store(p.total + place);
    apply_norm(p.weight, weight, factor, total);
    const Vector<T, 8> normed = rounded<T>(total);
    if (publishes) normed.store(static_cast<T*>(p.normed) + place);
    store(own_row, chunk, normed);
  }
}

template <typename T>
class GatedChunk {
 public:
  EX_DEVICE void load(const GatedRows& p, int64_t row, int chunk) {
    const int head = p.head_chunks.quotient(chunk), in_head = chunk - head * p.head_chunks.value;
    head_ = p.x.head<T>(row, head, 0);
    x_.load(head_ + 8 * in_head);
    gate_.load(p.gate.head<T>(row, head, 0) + 8 * in_head);
    if (p.weight.values) weight_.load(p.weight.values, 8 * in_head);
    if (p.row_gate) row_gate_ = load_float(p.row_gate, row);
  }

  // By whole warps, whose lanes have neighbouring chunks or none.
  EX_DEVICE Vector<T, 8> finish(const GatedRows& p) const {
    float values[8], gates[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = x_[i], gates[i] = gate_[i];
    if (p.weight.values) apply_norm(p.weight, weight_, inverse_rms(p.weight, head_squares(p, values)), values);
    if (p.gating) {
      apply_gating<8>(p.gating, gates, values);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) gates[i] = sigmoid(gates[i]) * values[i];
    }
    const float factor = p.row_gate ? sigmoid(row_gate_) : 1.0f;
#pragma unroll
    for (int i = 0; i < 8; ++i) gates[i] *= factor;
    return rounded<T>(gates);
  }

 private:
  EX_DEVICE float head_squares(const GatedRows& p, const float (&own)[8]) const {
    const int chunks = p.head_chunks.value;
    float squares = 0.0f;
    if (kWarpSize % chunks == 0) {
      squares = sum_of_squares(own);
      for (int distance = chunks / 2; distance > 0; distance /= 2) squares += shuffle_xor(squares, distance);
      return squares;
    }
#pragma unroll 1
    for (int chunk = 0; head_ && chunk < chunks; ++chunk) {
      Vector<T, 8> other;
      other.load(head_ + 8 * chunk);
#pragma unroll
      for (int i = 0; i < 8; ++i) squares = fmaf(other[i], other[i], squares);
    }
    return squares;
  }

  const T* head_ = nullptr;
  Vector<T, 8> x_, gate_;
  AnyFloats weight_;
  float row_gate_ = 0.0f;
};

// By the whole block, whose warps share `rows` rows evenly.
template <typename T, typename Meanwhile, typename Store>
EX_DEVICE void gate_rows(const GatedRows& p, int64_t first_row, int rows, int row_warps, Meanwhile meanwhile,
                         Store store) {
  const int own_row = __float2int_rz(__fdividef(threadIdx.x / kWarpSize + 0.5f, row_warps));
  const int threads = row_warps * kWarpSize, end = own_row < rows ? p.chunks : 0;
  int chunk = threadIdx.x - own_row * threads;
  GatedChunk<T> coming;
  if (chunk < end) coming.load(p, first_row + own_row, chunk);
  meanwhile();
#pragma unroll 1
  for (; chunk - lane_index() < end; chunk += threads) {
    const GatedChunk<T> current = coming;
    if (chunk + threads < end) coming.load(p, first_row + own_row, chunk + threads);
    const Vector<T, 8> result = current.finish(p);
    if (chunk < end) store(own_row, chunk, result);
  }
}

}  // namespace ex
