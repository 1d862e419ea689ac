// One row of 4-bit weights in global memory.
#pragma once

#include "formats/int4.cuh"
#include "gemm/gemm.h"
#include "ptx/memory.cuh"

namespace ex {

// A run past K reads as zeros. A row past the edge borrows the last row's scales, which saves predicates: it
// feeds a column that is not stored, since a 4-bit weight's sizes are whole chunks.
template <typename T>
class Int4Row {
 public:
  EX_DEVICE Int4Row(const Projection& projection, int group, int column, bool up)
      : codes_(column < projection.columns ? static_cast<const uint16_t*>(projection.weights.data) +
                                                 projection.weights.offset(group, column, up)
                                           : nullptr),
        first_scale_(int64_t{group} * (projection.size_k >> projection.int4.shift) * projection.int4.rows +
                     (min(column, projection.columns - 1) + (up ? projection.columns : 0))) {}

  // The run at first + ahead. Kept apart, a constant `ahead` becomes an immediate offset.
  EX_DEVICE Int4Run<T> fetch(const Projection& projection, unsigned first, unsigned ahead) const {
    const Int4Scales& int4 = projection.int4;
    const bool within = first + ahead < projection.size_k;
    const uint64_t index = first_scale_ + uint64_t{(first + ahead) >> int4.shift} * static_cast<unsigned>(int4.rows);
    return {ptx::load_streaming(codes_ + first / 4 + ahead / 4, codes_ && within),
            within ? static_cast<const uint16_t*>(int4.scales)[index] : uint16_t{0},
            within && int4.zeros ? int4.zeros[index] : kDefaultZero};
  }

  EX_DEVICE void prefetch(const Projection& projection, unsigned k) const {
    if (codes_ && k < projection.size_k) ptx::prefetch_l2(codes_ + k / 4);
  }

 private:
  const uint16_t* codes_;
  int64_t first_scale_;
};

}  // namespace ex
