// The main loop of a block that has an SM to itself. In step, its warps would all leave the tensor cores idle during
// the softmax. So of the two warps that share them, one does a tile's softmax before the barriers, and one after:
//   early  multiply by keys n; softmax n;  EXCHANGE;             request; multiply by values n
//   late   multiply by keys n;             EXCHANGE; softmax n;  request; multiply by values n
// In the exchange, between two barriers, the late warps store values n, and the early ones keys n + 1. Both were
// requested a tile before. Each kind of warp has a loop of its own, since a common one would spill.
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
  using Base::key_, Base::keys_, Base::values_, Base::params_, Base::work_, Base::place_;
  using Layout = RowLayout<Shape::kKeys, Shape::kKeySize, Shape::kSharingWarps / 2>;
  static_assert(Shape::kSharingWarps == 8 && Shape::kRowBlocks == 2 && !Base::kAsync &&
                Shape::kKeySize == Shape::kValueSize);

 public:
  using Base::Base;

  EX_DEVICE void run(typename Base::QueryTile queries, int first_row) {
    this->hold(queries);
    __syncthreads();  // the buffers held a quarter of them
    keys_.gather.template finish<0>(keys_.tile);
    const bool late = warp_index() >= Shape::kSharingWarps / 2;
    locate(key_, late);
    request(key_, late);
    __syncthreads();
    late ? loop<true>(queries, first_row) : loop<false>(queries, first_row);
    __syncthreads();  // the results leave through the buffers
  }

 private:
  static EX_DEVICE void meet_other_loop() { ptx::barrier_sync(1, Shape::kThreads); }

  template <bool kLate>
  EX_DEVICE void loop(typename Base::QueryTile queries, int first_row) {
#pragma unroll 1
    for (; key_ < work_.key_end; key_ += Shape::kKeys) {
      typename Base::Scores scores;
      this->multiply_keys(scores, queries);
      this->adjust(scores, first_row);
      if constexpr (!kLate) weigh(scores);
      meet_other_loop();
      gather_.template finish<0>(kLate ? values_.tile : keys_.tile);
      meet_other_loop();
      if constexpr (kLate) weigh(scores);
      request(key_ + Shape::kKeys, kLate);
      this->add_values(scores);
    }
  }

  // Most tiles move no row's reference, and so need neither shuffles nor a rescaled output.
  EX_DEVICE void weigh(typename Base::Scores& scores) {
    const Scoring& scoring = params_.scoring;
    const bool moves = this->softmax[0].may_move(scores[0], scoring) | this->softmax[1].may_move(scores[1], scoring);
    if (__builtin_expect(__any_sync(kAllLanes, moves), 0)) return Base::weigh(scores);
#pragma unroll
    for (int m = 0; m < 2; ++m) this->softmax[m].weigh_unmoved(scores[m], scoring);
  }

  // Both are about what this thread brings to the exchange of the tile at `key`.
  EX_DEVICE void locate(int key, bool late) {
    place_ = locate_key(params_, work_, key + (late ? 0 : Shape::kKeys) + Layout::own_row());
  }

  EX_DEVICE void request(int key, bool late) {
    char* const address = key_address(params_, late ? params_.value : params_.key, work_.kv_head, place_);
    gather_.start(late ? values_.tile : keys_.tile, address, late ? params_.value_size : params_.key_size);
    locate(key + Shape::kKeys, late);
  }

  Gather<Layout, /*kAsync=*/false, typename Shape::Cache, typename Shape::Mma::Element> gather_;
};

}  // namespace ex::attention
