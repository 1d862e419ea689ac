// The main loop of the warp-level kernels: scores, softmax and weighted values, one tile of keys at a time.
// In prefill the warps of a block share each tile and have their own rows; in decode it is the other way round.
#pragma once

#include "attention/common/gather.cuh"
#include "attention/common/softmax.cuh"
#include "tile/mma.cuh"

namespace ex::attention {

// Shape gives Mma, kHeadSize, kRowBlocks (of 16 rows, for each warp), kKeys (of a tile), kSharingWarps (of a tile),
// kKeyStep (from one tile to the next) and kHoldsQueries (in registers).
template <typename Shape>
class KeyLoop {
  using Mma = typename Shape::Mma;
  static constexpr int kRowBlocks = Shape::kRowBlocks, kKeyBlocks = Shape::kKeys / 16;
  static constexpr int kHeadBlocks = Shape::kHeadSize / 16;
  using Layout = RowLayout<Shape::kKeys, Shape::kHeadSize, Shape::kSharingWarps>;

 public:
  using Tile = SharedTile<Shape::kHeadSize>;
  static constexpr bool kAsync = Mma::kTier >= 80;
  // A warp that has the buffers to itself refills each as soon as it has read it, which keeps up to two tiles in
  // flight. For a block that would take twice the barriers, so it loads the values while it uses the keys, and back.
  static constexpr bool kEager = kAsync && Shape::kSharingWarps == 1;
  static constexpr bool kShortOfRegisters = !kAsync && Shape::kHeadSize == 256;

  float out[kRowBlocks][kHeadBlocks][8] = {};
  OnlineSoftmax<Mma> softmax[kRowBlocks];

  // `buffers` has room for one tile of keys, then one of values.
  EX_DEVICE KeyLoop(const Params& params, const Work& work, uint32_t buffers, int first_key)
      : params_(params),
        work_(work),
        keys_{buffers},
        values_{buffers + Shape::kKeys * Tile::kRowBytes},
        key_(first_key) {}

  // Starts the first loads. If `loads_queries`, the warp also fills `queries` with the rows from `first_row` on.
  EX_DEVICE void begin(Tile queries, int first_row, bool loads_queries) {
    using Rows = RowLayout<kRowBlocks * 16, Shape::kHeadSize, 1>;
    Gather<Rows, kAsync> gather;
    place_ = locate(key_);
    next_place_ = locate(key_ + Shape::kKeyStep);
    if (loads_queries) {
      gather.start(queries, row_address(params_, params_.query, work_, first_row + Rows::own_row()), params_.head_size);
      if constexpr (kShortOfRegisters) gather.template finish<0>(queries);
    }
    gather.commit();
    start(keys_, params_.key, place_, key_);
    if constexpr (kEager) start(values_, params_.value, place_, key_);
    if (!kShortOfRegisters && loads_queries) gather.template finish<kEager ? 2 : 1>(queries);
  }

  // This warp's rows start at `first_row` of the work, and at the top of `queries`.
  EX_DEVICE void run(Tile queries, int first_row) {
    if constexpr (Shape::kHoldsQueries) {
#pragma unroll
      for (int i = 0; i < kRowBlocks * kHeadBlocks; ++i) {
        held_[i / kHeadBlocks][i % kHeadBlocks] = Mma::load_a(queries, i / kHeadBlocks * 16, i % kHeadBlocks * 16);
      }
    }
    // The branches on this also stop ptxas from sinking loads to registers below the products that should hide them.
    const bool has_rows = kEager || first_row < work_.rows;
#pragma unroll 1
    for (; key_ < work_.key_end; key_ += Shape::kKeyStep) {
      float scores[kRowBlocks][kKeyBlocks][8];
      finish(keys_);
      if constexpr (!kEager) start(values_, params_.value, place_, key_);
      if (has_rows) multiply_keys(scores, queries);
      kEager ? synchronize() : finish(values_);
      place_ = next_place_;
      start(keys_, params_.key, place_, key_ + Shape::kKeyStep);
      next_place_ = locate(key_ + 2 * Shape::kKeyStep);
      if (!has_rows) continue;
      const bool is_edge = is_edge_tile(work_, key_, Shape::kKeys);
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m)
        adjust_scores<Mma>(scores[m], params_, work_, first_row + m * 16, key_, is_edge);
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) softmax[m].weigh(scores[m], params_.scoring);
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) softmax[m].rescale(out[m]);
      if constexpr (kEager) finish(values_);
      add_values(scores);
      if constexpr (kEager) {
        synchronize();
        start(values_, params_.value, place_, key_ + Shape::kKeyStep);
      }
    }
  }

 private:
  static EX_DEVICE void synchronize() { Shape::kSharingWarps == 1 ? __syncwarp() : __syncthreads(); }

  EX_DEVICE KeyPlace locate(int first_key) const { return locate_key(params_, work_, first_key + Layout::own_row()); }

  EX_DEVICE void start(Tile tile, const HeadView& view, KeyPlace place, int first_key) {
    if (!kAsync || first_key < work_.key_end) {
      gather_.start(tile, key_address(params_, view, work_.kv_head, place), params_.head_size);
    }
    gather_.commit();
  }

  EX_DEVICE void finish(Tile tile) {
    gather_.template finish<kEager ? 1 : 0>(tile);
    synchronize();
  }

  EX_DEVICE void multiply_keys(float (&scores)[kRowBlocks][kKeyBlocks][8], Tile queries) const {
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) for_each_accumulator(scores[m], [](int, int, float& score) { score = 0; });
#pragma unroll
    for (int d = 0; d < kHeadBlocks; ++d) {
      if (ends_head(d)) break;
      typename Mma::A a[kRowBlocks];
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) {
        a[m] = Shape::kHoldsQueries ? held_[m][d] : Mma::load_a(queries, m * 16, d * 16);
      }
#pragma unroll
      for (int n = 0; n < kKeyBlocks; ++n) {
        const auto b = Mma::load_b(keys_, n * 16, d * 16);
#pragma unroll
        for (int m = 0; m < kRowBlocks; ++m) Mma::step(scores[m][n], a[m], b);
      }
    }
  }

  EX_DEVICE void add_values(const float (&weights)[kRowBlocks][kKeyBlocks][8]) {
#pragma unroll
    for (int n = 0; n < kKeyBlocks; ++n) {
      typename Mma::A a[kRowBlocks];
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) a[m] = Mma::accumulators_to_a(weights[m][n]);
#pragma unroll
      for (int d = 0; d < kHeadBlocks; ++d) {
        if (ends_head(d)) break;
        const auto b = Mma::load_b_n_major(values_, n * 16, d * 16);
#pragma unroll
        for (int m = 0; m < kRowBlocks; ++m) Mma::step(out[m][d], a[m], b);
      }
    }
  }

  // Besides skipping padding, these branches keep ptxas from loading more fragments ahead than registers can hold.
  EX_DEVICE bool ends_head(int block) const {
    return kShortOfRegisters && block % (Mma::kTier == 70 ? 2 : 4) == 0 && block > 0 && block * 16 >= params_.head_size;
  }

  const Params& params_;
  const Work& work_;
  const Tile keys_, values_;
  int key_;
  KeyPlace place_, next_place_;
  Gather<Layout, kAsync> gather_;
  typename Mma::A held_[kRowBlocks][kHeadBlocks];
};

}  // namespace ex::attention
