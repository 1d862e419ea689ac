// Results over a part of the keys: how they are stored, merged and finished. Merges go in a fixed order.
#pragma once

#include "attention/common/softmax.cuh"

namespace ex::attention {

// Four neighbouring columns of one row.
struct Partial {
  RowWeight weight{kNoReference, 0};
  float4 values{};

  EX_DEVICE void merge(const Partial& other) {
    const float reference = fmaxf(weight.reference, other.weight.reference);
    const float own = ptx::exp2_approx(weight.reference - reference);
    const float added = ptx::exp2_approx(other.weight.reference - reference);
    const auto mix = [&](float a, float b) { return a * own + b * added; };
    weight = {reference, mix(weight.sum, other.weight.sum)};
    values = {mix(values.x, other.values.x), mix(values.y, other.values.y), mix(values.z, other.values.z),
              mix(values.w, other.values.w)};
  }

  static EX_DEVICE Partial load(const Params& params, const Partials& partials, int partial, int row, int column) {
    const int64_t index = int64_t{partial} * partials.rows + row;
    return {partials.weights[index],
            *reinterpret_cast<const float4*>(partials.values + index * params.value_size + column)};
  }

  EX_DEVICE void store(const Params& params, const Partials& partials, int partial, int row, int column) const {
    const int64_t index = int64_t{partial} * partials.rows + row;
    if (column == 0) partials.weights[index] = weight;
    *reinterpret_cast<float4*>(partials.values + index * params.value_size + column) = values;
  }

  template <typename T>
  EX_DEVICE void finish(const Params& params, const Work& work, int row, int column) const {
    const float scale = normalizer(params, work, row, weight);
    *reinterpret_cast<uint2*>(row_address(params, params.out, work, row) + column * sizeof(T)) = {
        pack_pair<T>(values.x * scale, values.y * scale), pack_pair<T>(values.z * scale, values.w * scale)};
    if (column == 0) store_log_sum(params, work, row, weight);
  }
};

// Merges load(first), load(first + step), ... below `end`, with kBatch loads in flight.
template <int kBatch, typename Load>
EX_DEVICE Partial merge_all(int first, int end, int step, Load load) {
  Partial merged;
#pragma unroll 1
  for (; first < end; first += kBatch * step) {
    Partial batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * step < end) batch[i] = load(first + i * step);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) merged.merge(batch[i]);
  }
  return merged;
}

// A warp's 16 rows, from its accumulators to the work's partial, at `first_column` and beyond.
template <typename Mma, int kBlocks>
EX_DEVICE void store_partial_rows(const float (&out)[kBlocks][8], const OnlineSoftmax<Mma>& softmax,
                                  const Params& params, const Partials& partials, const Work& work, int first_row,
                                  int first_column = 0) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const RowWeight weight = softmax.weight(r);
    const int row = first_row + Mma::row(r);
    if (row >= work.rows) continue;
    const int64_t index = int64_t{work.partial} * partials.rows + row;
    if (first_column + Mma::column(0) == 0) partials.weights[index] = weight;
    float* values = partials.values + index * params.value_size + first_column + Mma::column(0);
#pragma unroll
    for (int chunk = 0; chunk < 2 * kBlocks; ++chunk) {
      const float* pair = &out[chunk / 2][chunk % 2 * 4 + 2 * r];
      if (first_column + chunk * 8 < params.value_size)
        *reinterpret_cast<float2*>(values + chunk * 8) = {pair[0], pair[1]};
    }
  }
}

}  // namespace ex::attention
