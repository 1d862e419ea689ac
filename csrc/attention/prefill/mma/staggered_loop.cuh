// The main loop of a block that has an SM to itself. In step, its warps would all leave the tensor cores idle during
// the softmax. So of the two warps that share them, one does a tile's softmax before the barriers, and one after:
//   early  multiply by keys n; softmax n;  EXCHANGE;                     multiply by values n; request
//   late   multiply by keys n;             EXCHANGE; request; softmax n; multiply by values n
// In the exchange, between two __syncthreads, all store values n and keys n + 1. Both were requested a tile before.
#pragma once

#include "attention/common/key_loop.cuh"

namespace ex::attention {

// A warp's 32 rows of 128 columns, in quarters of 16 by 64 that lie kDistance bytes apart.
template <int kDistance>
struct QuarteredTile {
  static constexpr int kRowBytes = 64;  // of the first quarter, for each of the 32 rows

  uint32_t base;

  EX_DEVICE uint32_t chunk(uint32_t row, uint32_t index) const {
    return SharedTile<64>{base}.chunk(row % 16, index % 8) + (row / 16 * 2 + index / 8) * kDistance;
  }

  EX_DEVICE uint32_t block_chunk(uint32_t first_row, uint32_t first_column, uint32_t row, uint32_t half) const {
    return SharedTile<64>{base}.block_chunk(0, first_column % 64, row, half) +
           (first_row / 8 + first_column / 64) * kDistance;
  }
};

template <typename Shape>
class StaggeredKeyLoop : public KeyLoop<Shape> {
  using Base = KeyLoop<Shape>;
  using Base::key_, Base::keys_, Base::values_, Base::params_, Base::work_, Base::place_, Base::next_place_;
  static_assert(Shape::kSharingWarps == 8 && !Base::kAsync);

 public:
  using Base::Base;

  EX_DEVICE void run(typename Base::QueryTile queries, int first_row) {
    this->hold(queries);
    __syncthreads();  // the buffers held a quarter of them
    keys_.gather.template finish<0>(keys_.tile);
    request(key_);
    __syncthreads();
    const bool has_rows = first_row < work_.rows, late = warp_index() >= 4;
#pragma unroll 1
    for (; key_ < work_.key_end; key_ += Shape::kKeys) {
      typename Base::Scores scores = {};
      if (has_rows) {
        this->multiply_keys(scores, queries);
        this->adjust(scores, first_row);
        if (!late) this->weigh(scores);
      }
      __syncthreads();
      values_.gather.template finish<0>(values_.tile);
      keys_.gather.template finish<0>(keys_.tile);
      __syncthreads();
      if (late) request(key_ + Shape::kKeys);
      if (has_rows) {
        if (late) this->weigh(scores);
        this->add_values(scores);
      }
      if (!late) request(key_ + Shape::kKeys);
    }
    __syncthreads();  // the results leave through the buffers
  }

 private:
  // The values from `key` on, and the next tile's keys.
  EX_DEVICE void request(int key) {
    this->start_values(key);
    place_ = next_place_;
    this->start_keys(key + Shape::kKeys);
    next_place_ = this->locate(key + 2 * Shape::kKeys);
  }
};

}  // namespace ex::attention
