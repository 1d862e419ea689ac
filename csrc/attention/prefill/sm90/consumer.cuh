// A warpgroup of the Hopper prefill kernel that computes 64 rows of each work.
//
// A step starts two products: the scores of tile n and the weighted values of tile n - 1. The softmax of tile n then
// runs beside the second, and beside the other warpgroups' products, since the groups take turns to start theirs.
// Steps run on from one work into the next, so the tensor cores do not drain between works.
#pragma once

#include "attention/common/partial.cuh"
#include "attention/prefill/sm90/output.cuh"
#include "ptx/wgmma.cuh"
#include "tile/mma.cuh"

namespace ex::attention {

template <typename Shape>
class Consumer {
  using T = typename Shape::Element;
  using WarpMma = Mma<80, T>;  // a warp's part of a wgmma is laid out like its 16x16 steps
  using Shared = Sm90Shared<Shape>;
  static constexpr int kKeys = Shape::kKeys, kKeyBlocks = kKeys / 16;
  static constexpr int kQueryBlocks = Shape::kKeySize / 16, kOutBlocks = Shape::kValueSize / 16;

 public:
  EX_DEVICE Consumer(const Params& params, const OutputMap& output, bool gathered)
      : params_(params),
        output_(output),
        gathered_(gathered),
        group_(warp_index() / 4 - 1),
        first_row_((warp_index() - 4) * 16) {}

  EX_DEVICE void run(const Partials& partials) {
    if (!begin_work()) return;
    if (group_ == Shape::kGroups - 1) pass_turn();
    start_scores();
    pass_turn();
    finish_scores<0>();
    narrow_weights();
    while (true) {
      bool accumulate = false;
#pragma unroll 1
      while (key_ < key_end_) {
        step(accumulate);
        softmax_.rescale(out_);
        accumulate = true;
      }
      const OnlineSoftmax<WarpMma> finished = softmax_;
      ++work_;
      if (!begin_work()) {
        ptx::wgmma_fence();
        start_values(accumulate);
        finish_values();
        store(finished, Shared::work(work_ - 1), partials);
        break;
      }
      step(accumulate);
      store(finished, Shared::work(work_ - 1), partials);
      __syncwarp();
    }
    if (Shape::kStagesOutput) ptx::wait_for_box_reads();
    if (group_ == 0) wait_for_turn();  // the last group has passed it once more
  }

 private:
  EX_DEVICE void wait_for_turn() const { ptx::barrier_sync(kFirstTurnBarrier + group_, 2 * kGroupThreads); }

  EX_DEVICE void pass_turn() const {
    ptx::barrier_arrive(kFirstTurnBarrier + (group_ + 1 == Shape::kGroups ? 0 : group_ + 1), 2 * kGroupThreads);
  }

  EX_DEVICE bool begin_work() {
    Shared::queries(group_)[work_].wait_until_full();
    if (!Shape::kHoldsQueries) ptx::fence_async_proxy();
    const Work& work = Shared::work(work_);
    key_ = __shfl_sync(kAllLanes, work.key_begin, 0);
    key_end_ = __shfl_sync(kAllLanes, work.key_end, 0);
    softmax_ = {};
    if constexpr (Shape::kHoldsQueries) {
      const auto tile = tile_of(Shared::queries(group_)[work_]);
#pragma unroll
      for (int d = 0; d < kQueryBlocks; ++d) {
        held_[d] = WarpMma::load_a(SharedTile<64>{tile.base + d / 4 * tile.kPanelBytes}, first_row_ % 64, d % 4 * 16);
      }
      Shared::queries(group_)[work_].release_own();
    }
    return __shfl_sync(kAllLanes, work.rows, 0) > 0;
  }

  EX_DEVICE void step(bool accumulate) {
    start_scores();
    start_values(accumulate);
    pass_turn();
    finish_scores<1>();
    // Passes at once. It is a loop, which ptxas does not lift the next wait across, as it would across the softmax.
    Shared::values()[tile_ - 2].wait_until_full();
    finish_values(2);
    narrow_weights();
  }

  EX_DEVICE void start_scores() {
    const auto queries = tile_of(Shared::queries(group_)[work_]);
    const auto keys = tile_of(Shared::keys()[tile_]);
    const uint64_t a = ptx::wgmma_descriptor(queries.base), b = ptx::wgmma_descriptor(keys.base);
    Shared::keys()[tile_].wait_until_full();
    if (gathered_) ptx::fence_async_proxy();
    wait_for_turn();
    ptx::wgmma_fence();
#pragma unroll
    for (int d = 0; d < kQueryBlocks; ++d) {
      const uint64_t b_step = advance(b, d / 4 * keys.kPanelBytes + d % 4 * 32);
      if constexpr (Shape::kHoldsQueries) {
        ptx::Wgmma<kKeys>::template from_registers<T>(scores_[0], held_[d].r, b_step, d > 0);
      } else {
        ptx::Wgmma<kKeys>::template from_shared<T>(scores_[0], advance(a, d / 4 * queries.kPanelBytes + d % 4 * 32),
                                                   b_step, d > 0);
      }
    }
    ptx::wgmma_commit();
  }

  EX_DEVICE void start_values(bool accumulate) {
    const auto values = tile_of(Shared::values()[tile_ - 1]);
    const uint64_t b = ptx::wgmma_descriptor(values.base, values.kPanelBytes);
    Shared::values()[tile_ - 1].wait_until_full();
    if (gathered_) ptx::fence_async_proxy();
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < kKeyBlocks; ++n) {
      ptx::Wgmma<Shape::kValueSize>::template from_registers<T, true>(out_[0], weights_[n].r, advance(b, n * 16 * 128),
                                                                      accumulate || n > 0);
    }
    ptx::wgmma_commit();
  }

  // Moves on to the next tile.
  template <int kLaterProducts>
  EX_DEVICE void finish_scores() {
    const Work& work = Shared::work(work_);
    const bool needs_mask = is_edge_tile(work, key_, kKeys);
    ptx::wgmma_wait<kLaterProducts>();
    ptx::pin_accumulators<kKeys / 2>(scores_[0]);
    Shared::keys()[tile_].release();
    if (!Shape::kHoldsQueries && key_ + kKeys >= key_end_) Shared::queries(group_)[work_].release();
    adjust_scores<WarpMma>(scores_, params_, work, first_row_, key_, needs_mask);
    softmax_.weigh(scores_, params_.scoring);
    ptx::pin_accumulators<kKeys / 2>(scores_[0]);
    key_ += kKeys;
    ++tile_;
  }

  EX_DEVICE void finish_values(int tiles_back = 1) {
    ptx::wgmma_wait<0>();
    ptx::pin_accumulators<Shape::kValueSize / 2>(out_[0]);
    Shared::values()[tile_ - tiles_back].release();
  }

  EX_DEVICE void narrow_weights() {
#pragma unroll
    for (int n = 0; n < kKeyBlocks; ++n) weights_[n] = WarpMma::accumulators_to_a(scores_[n]);
  }

  // An address within a tile never carries out of its field of the descriptor.
  static EX_DEVICE uint64_t advance(uint64_t descriptor, uint32_t bytes) {
    return descriptor >> 32 << 32 | static_cast<uint32_t>(descriptor) + bytes / 16;
  }

  EX_DEVICE void store(const OnlineSoftmax<WarpMma>& softmax, const Work& work, const Partials& partials) const {
    if (work.pieces > 1) return store_partial_rows(out_, softmax, params_, partials, work, first_row_);
    float scales[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowWeight weight = softmax.weight(r);
      scales[r] = normalizer(params_, work, first_row_ + WarpMma::row(r), weight);
      if (lane_index() % 4 == 0) store_log_sum(params_, work, first_row_ + WarpMma::row(r), weight);
    }
    if (Shape::kStagesOutput && __builtin_expect(output_.used && first_row_ + 16 <= work.rows, 1)) {
      store_by_tma<T>(out_, scales, params_, output_, work, first_row_, Shared::output(first_row_));
    } else {
      store_from_registers<T>(out_, scales, params_, work, first_row_);
    }
  }

  const Params& params_;
  const OutputMap& output_;
  const bool gathered_;
  const int group_, first_row_;
  uint32_t work_ = 0, tile_ = 0;  // how many have gone before
  int key_, key_end_;
  OnlineSoftmax<WarpMma> softmax_;
  float scores_[kKeyBlocks][8];
  typename WarpMma::A weights_[kKeyBlocks], held_[kQueryBlocks];
  float out_[kOutBlocks][8];
};

}  // namespace ex::attention
