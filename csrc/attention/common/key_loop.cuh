// The main loop of the warp-level kernels: scores, softmax and weighted values, one tile of keys at a time.
// In prefill the warps of a block share each tile and have their own rows; in decode it is the other way round.
#pragma once

#include "attention/common/code_fragments.cuh"
#include "attention/common/gather.cuh"
#include "attention/common/softmax.cuh"
#include "tile/mma.cuh"

namespace ex::attention {

// Shape gives Mma, Cache, kKeySize and kValueSize (of a slice), kRowBlocks (of 16 rows, for each warp), kKeys (of a
// tile), kSharingWarps (of a tile), kKeyStep (from one tile to the next), QueryTile, and kHeldBlocks (the last
// 16x16 blocks of a warp's queries, which stay in registers).
//
// A head whose output one warp cannot hold is cut into kSlices runs of columns, each with its own warps and buffers.
// slice() says which is this warp's. Its scores need all of them: in decode add_slices(scores) brings in the other
// warps' sums, and in prefill, which has no room for that, a warp reads every slice's buffers, kSliceBytes apart.
template <typename Shape>
class KeyLoop {
  using Mma = typename Shape::Mma;
  using Cache = typename Shape::Cache;
  using Codes = CodeFragments<Mma, Cache>;
  static constexpr int kRowBlocks = Shape::kRowBlocks, kKeyBlocks = Shape::kKeys / 16;
  static constexpr int kQueryBlocks = Shape::kKeySize / 16, kOutBlocks = Shape::kValueSize / 16;
  static constexpr int kFirstHeld = kRowBlocks * kQueryBlocks - Shape::kHeldBlocks;

 public:
  using QueryTile = typename Shape::QueryTile;
  static constexpr bool kAsync = Mma::kTier >= 80;
  // A warp that has the buffers to itself refills each as soon as it has read it, which keeps up to two tiles in
  // flight. For a block that would take twice the barriers, so it loads the values while it uses the keys, and back.
  static constexpr bool kEager = kAsync && Shape::kSharingWarps == 1;
  static constexpr bool kShortOfRegisters = !kAsync && Shape::kValueSize == 256;
  // Whether the buffers hold an 8-bit cache's codes as they are, which leaves `out` in the order of CodeFragments.
  static constexpr bool kKeepsCodes = kEager && Cache::kBytes == 1;

  float out[kRowBlocks][kOutBlocks][8] = {};
  OnlineSoftmax<Mma> softmax[kRowBlocks];

  // `buffers` has room for one tile of keys, then one of values.
  EX_DEVICE KeyLoop(const Params& params, const Work& work, uint32_t buffers, int first_key)
      : params_(params), work_(work), keys_{{buffers}}, values_{{buffers + Keys::kBytes}}, key_(first_key) {}

  // Starts the first loads. If `loads_queries`, the warp also fills `queries` with the rows from `first_row` on.
  EX_DEVICE void begin(QueryTile queries, int first_row, bool loads_queries) {
    using Rows = RowLayout<kRowBlocks * 16, Shape::kKeySize, 1>;
    Gather<Rows, kAsync> gather;
    place_ = locate(key_);
    next_place_ = locate(key_ + Shape::kKeyStep);
    if (loads_queries) {
      const int column = Shape::slice() * Shape::kKeySize;
      const HeadView view = params_.query.from_byte(column * 2);
      gather.start(queries, row_address(params_, view, work_, first_row + Rows::own_row()), params_.key_size - column);
      if constexpr (kShortOfRegisters) gather.template finish<0>(queries);
    }
    gather.commit();
    start_keys(key_);
    if constexpr (kEager) start_values(key_);
    if (!kShortOfRegisters && loads_queries) {
      gather.template finish<kEager ? 2 : 1>(queries);
      if constexpr (kKeepsCodes) Codes::reorder_queries(queries);
    }
  }

  // This warp's rows start at `first_row` of the work, and at the top of `queries`.
  EX_DEVICE void run(QueryTile queries, int first_row) {
    hold(queries);
    // The branches on this also stop ptxas from sinking loads to registers below the products that should hide them.
    const bool has_rows = kEager || first_row < work_.rows;
#pragma unroll 1
    for (; key_ < work_.key_end; key_ += Shape::kKeyStep) {
      Scores scores;
      // Left undefined for a warp without rows, they would hold their registers from tile to tile.
      if constexpr (kRowBlocks > 1 && !kAsync) clear(scores);
      finish(keys_);
      if constexpr (!kEager) start_values(key_);
      if (has_rows) multiply_keys(scores, queries);
      kEager ? synchronize() : finish(values_);
      place_ = next_place_;
      start_keys(key_ + Shape::kKeyStep);
      next_place_ = locate(key_ + 2 * Shape::kKeyStep);
      if (!has_rows) continue;
      if constexpr (Shape::kSlices > 1 && Shape::kSharingWarps == 1) Shape::add_slices(scores[0]);
      adjust(scores, first_row);
      weigh(scores);
      if constexpr (kEager) finish(values_);
      add_values(scores);
      if constexpr (kEager) {
        synchronize();
        start_values(key_ + Shape::kKeyStep);
      }
    }
  }

 protected:
  // Two codes that are kept count as one column.
  template <int kSliceSize>
  struct Buffer {
    static constexpr int kSize = kSliceSize, kColumns = kKeepsCodes ? std::max(kSize / 2, 64) : kSize;
    static constexpr int kBytes = Shape::kKeys * kColumns * 2;
    using Tile = SharedTile<kColumns>;
    using Layout = RowLayout<Shape::kKeys, kColumns, Shape::kSharingWarps>;

    Tile tile;
    Gather<Layout, kAsync, std::conditional_t<kKeepsCodes, PlainCache, Cache>, typename Mma::Element> gather;
  };
  using Keys = Buffer<Shape::kKeySize>;
  using Values = Buffer<Shape::kValueSize>;
  using Scores = float[kRowBlocks][kKeyBlocks][8];

  static EX_DEVICE void synchronize() { Shape::kSharingWarps == 1 ? __syncwarp() : __syncthreads(); }

  EX_DEVICE void hold(QueryTile queries) {
#pragma unroll
    for (int i = kFirstHeld; i < kRowBlocks * kQueryBlocks; ++i) {
      held_[i / kQueryBlocks][i % kQueryBlocks] = Mma::load_a(queries, i / kQueryBlocks * 16, i % kQueryBlocks * 16);
    }
  }

  EX_DEVICE void adjust(Scores& scores, int first_row) const {
    const bool is_edge = is_edge_tile(work_, key_, Shape::kKeys);
    if constexpr (kRowBlocks > 1 && !kAsync) {  // no register is free for what the rare path would work out ahead
      static_assert(Shape::kSlices == 1);
      if (__builtin_expect(!is_edge && params_.scoring.plain, 1)) return;
      first_row = ptx::fresh_thread_index() / 32 * kRowBlocks * 16;
    }
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
      adjust_scores<Mma>(scores[m], params_, work_, first_row + m * 16, key_, is_edge);
    }
  }

  EX_DEVICE void weigh(Scores& scores) {
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) softmax[m].weigh(scores[m], params_.scoring);
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) softmax[m].rescale(out[m]);
  }

  EX_DEVICE KeyPlace locate(int first_key) const {
    return locate_key(params_, work_, first_key + Keys::Layout::own_row());
  }

  template <typename AnyBuffer>
  EX_DEVICE void start(AnyBuffer& buffer, const HeadView& view, int size, int first_key) {
    if (!kAsync || first_key < work_.key_end) {
      const int column = Shape::slice() * AnyBuffer::kSize;
      char* address = key_address(params_, view.from_byte(column * Cache::kBytes), work_.kv_head, place_);
      buffer.gather.start(buffer.tile, address, (size - column) / (kKeepsCodes ? 2 : 1));
    }
    buffer.gather.commit();
  }

  EX_DEVICE void start_keys(int first_key) { start(keys_, params_.key, params_.key_size, first_key); }
  EX_DEVICE void start_values(int first_key) { start(values_, params_.value, params_.value_size, first_key); }

  template <typename AnyBuffer>
  EX_DEVICE void finish(AnyBuffer& buffer) {
    buffer.gather.template finish<kEager ? 1 : 0>(buffer.tile);
    synchronize();
  }

  static EX_DEVICE void clear(Scores& scores) {
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) for_each_accumulator(scores[m], [](int, int, float& score) { score = 0; });
  }

  EX_DEVICE void multiply_keys(Scores& scores, QueryTile queries) const {
    clear(scores);
    if constexpr (Shape::kSlices > 1 && Shape::kSharingWarps > 1) {
#pragma unroll 1
      for (int slice = 0; slice < Shape::kSlices; ++slice) {
        const int offset = (slice - Shape::slice()) * Shape::kSliceBytes;
        add_products(scores, {queries.base + offset}, {keys_.tile.base + offset});
      }
    } else {
      add_products(scores, queries, keys_.tile);
    }
  }

  EX_DEVICE void add_products(Scores& scores, QueryTile queries, typename Keys::Tile keys) const {
    typename Mma::B loaded[kKeyBlocks];
#pragma unroll
    for (int d = 0; d < kQueryBlocks; ++d) {
      if (ends_head(d)) break;
      typename Mma::A a[kRowBlocks];
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) {
        a[m] = m * kQueryBlocks + d >= kFirstHeld ? held_[m][d] : Mma::load_a(queries, m * 16, d * 16);
      }
#pragma unroll
      for (int n = 0; n < kKeyBlocks; ++n) {
        if constexpr (kKeepsCodes) {
          if (d % 2 == 0) loaded[n] = Mma::load_b(keys, n * 16, d * 8);
          Mma::step(scores[0][n], a[0], Codes::keys(loaded[n], d % 2));
        } else {
          const auto b = Mma::load_b(keys, n * 16, d * 16);
#pragma unroll
          for (int m = 0; m < kRowBlocks; ++m) Mma::step(scores[m][n], a[m], b);
        }
      }
    }
  }

  EX_DEVICE void add_values(const Scores& weights) {
    // It spills without one more branch like those of ends_head.
    constexpr bool kVoltaDecode = kShortOfRegisters && Mma::kTier == 70 && Shape::kSharingWarps == 1;
#pragma unroll
    for (int n = 0; n < kKeyBlocks; ++n) {
      typename Mma::A a[kRowBlocks];
      typename Mma::NMajorB loaded;
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) a[m] = Mma::accumulators_to_a(weights[m][n]);
#pragma unroll
      for (int d = 0; d < kOutBlocks; ++d) {
        if (ends_head(d) || (kVoltaDecode && d == 1 && params_.key_size <= 16)) break;
        if constexpr (kKeepsCodes) {
          if (d % 2 == 0) loaded = Mma::load_b_n_major(values_.tile, n * 16, d * 8);
          Mma::step(out[0][d], a[0], Codes::values(loaded, d % 2));
        } else {
          const auto b = Mma::load_b_n_major(values_.tile, n * 16, d * 16);
#pragma unroll
          for (int m = 0; m < kRowBlocks; ++m) Mma::step(out[m][d], a[m], b);
        }
      }
    }
  }

  // Besides skipping padding, these branches keep ptxas from loading more fragments ahead than registers can hold.
  EX_DEVICE bool ends_head(int block) const {
    return kShortOfRegisters && block % (Mma::kTier == 70 ? 2 : 4) == 0 && block > 0 && block * 16 >= params_.key_size;
  }

  const Params& params_;
  const Work& work_;
  Keys keys_;
  Values values_;
  int key_;
  KeyPlace place_, next_place_;
  typename Mma::A held_[kRowBlocks][kQueryBlocks];
};

}  // namespace ex::attention
