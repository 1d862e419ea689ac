// How a part of a step reaches a lane of the GEMV: a run from each of two neighbouring weight rows, their scales, and
// the same stretch of one token.
#pragma once

#include "formats/policy.cuh"
#include "gemm/gemv/gemv.h"
#include "ptx/memory.cuh"

namespace ex {

// The first of a lane's two rows.
struct LaneRows {
  int expert, column;
  bool up;
  int count;  // how many of the two exist
};

template <typename F>
struct WeightPart {
  uint4 runs[2] = {};
  uint2 scales = {}, zeros = {F::kDefaultZero * 0x0101};  // of both rows, as they lie in memory

  template <typename T>
  EX_DEVICE auto unpacker(int row) const {
    const auto byte_of = [&](uint32_t word) { return __byte_perm(word, 0, 0x4440 + row); };
    const uint32_t scale = F::kScaleBytes == 1   ? byte_of(scales.x)
                           : F::kScaleBytes == 2 ? scales.x >> 16 * row
                           : row                 ? scales.y
                                                 : scales.x;
    return typename F::template Unpacker<T>(scale, byte_of(zeros.x));
  }
};

// Where a lane's operands of one step lie. A part holds a run for each of a line's four lanes. What lies past an edge
// is not read: weights are then zero, and a token's registers keep their values.
template <typename F, bool kSharedX>
class GemvCursor {
 public:
  // `x_row` is -1 if the lane has no token.
  EX_DEVICE void seek(const GemvParams& p, const void* x, const LaneRows& rows, int x_row, unsigned k) {
    const Projection& w = p.projection;
    x_ = static_cast<const uint16_t*>(x) + (static_cast<unsigned>(x_row) * p.x_stride + k);
    x_left_ = x_row >= 0 ? w.size_k - k : 0;
    rows_[0] = static_cast<const uint16_t*>(w.weights.data) + w.weights.offset(rows.expert, rows.column, rows.up) +
               k / F::kPairs;
    rows_[1] = rows_[0] + (rows.count > 1 ? w.weights.column_stride : 0);
    k_left_ = rows.count > 0 ? w.size_k - k : 0;
    if constexpr (F::kPacked) {
      const unsigned group = rows.expert * w.scaling.groups + (k >> F::group_shift(w.scaling));
      const uint64_t index = uint64_t{group} * static_cast<unsigned>(w.scaling.pitch) +
                             static_cast<unsigned>(rows.column + (rows.up ? w.columns : 0));
      scales_ = static_cast<const uint8_t*>(w.scaling.scales) + index * F::kScaleBytes;
      zeros_ = w.scaling.zeros + index;
    }
  }

  EX_DEVICE void advance(const GemvParams& p) {
    rows_[0] += 32 * kParts, rows_[1] += 32 * kParts, x_ += kParts * kPartK;
    k_left_ -= kParts * kPartK, x_left_ -= kParts * kPartK;
    scales_ += p.scale_offsets[kParts], zeros_ += p.zero_offsets[kParts];
  }

  EX_DEVICE void stop() { k_left_ = x_left_ = 0; }

  EX_DEVICE void load_token(int part, uint4 (&x)[F::kPairs]) const {
#pragma unroll
    for (int j = 0; j < F::kPairs; ++j) {
      const bool valid = x_left_ > part * kPartK;
      const int k = part * kPartK + 8 * j;
      x[j] = kSharedX ? ptx::load_shared(ptx::shared_address(x_) + 2 * k, valid, x[j])
                      : ptx::load_cached(x_ + k, valid, x[j]);
    }
  }

  EX_DEVICE WeightPart<F> load_weights(const GemvParams& p, int part) const {
    WeightPart<F> loaded;
    const bool valid = k_left_ > part * kPartK;
    if constexpr (F::kPacked) {
      loaded.scales =
          ptx::load_few<2 * F::kScaleBytes>(scales_ + (part ? p.scale_offsets[part] : 0), valid, loaded.scales);
    }
    if constexpr (F::kHasZeros) {
      const bool given = p.projection.scaling.zeros;
      loaded.zeros = ptx::load_few<2>(zeros_ + (part ? p.zero_offsets[part] : 0), valid && given, loaded.zeros);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      loaded.runs[row] = ptx::load_once(rows_[row] + 32 * part, valid);
    }
    return loaded;
  }

 private:
  static constexpr int kParts = gemv_parts(F::kFormat), kPartK = gemv_part_k(F::kFormat);

  const uint16_t *rows_[2] = {}, *x_ = nullptr;
  const uint8_t *scales_ = nullptr, *zeros_ = nullptr;
  int k_left_ = 0, x_left_ = 0;
};

}  // namespace ex
