// The GEMV of every format and tier, for a dense product and for the experts of a few tokens. The time is that of
// reading the weights once, so it only has to keep enough loads in flight on every SM.
//
// An entry is one expert with the tokens that use it; a dense product has one. An item is a tile of 16 weight rows: of
// one entry in the experts' first product, and else of all entries, whose results are added. A block's warps form
// teams. A team takes items at a fixed stride, and each of its warps an equal stretch of an item's steps.
//
// Each warp loads for itself, one step ahead, also from one item into the next. Schedule, for each step:
//   wait for all loads; request the next step's weights into other registers; multiply; request its tokens' values.
// ptxas gives all these loads one scoreboard, so a wait anywhere else would also wait for the next step's.
// After an item, a team's warps meet at their own named barrier, and the first adds up their results and stores them.
#pragma once

#include "activation/overflow.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/gemv/mma.cuh"
#include "gemm/gemv/operands.cuh"
#include "runtime/launch.cuh"

namespace ex {

enum class GemvRole { kDense, kExpertsIn, kExpertsOut };

// The blocks that share a product's items. If kStagesX, the tokens are at `x`, in shared memory, and a block may have
// spare warps.
struct WholeGrid {
  static constexpr bool kStagesX = false;
  static EX_DEVICE unsigned block() { return blockIdx.x; }
  static EX_DEVICE unsigned blocks() { return gridDim.x; }
};

// Entries gives all that, kRole and count(), and for an entry expert(), and x_row(), out_row() and weight() of a token.
// A row is -1 if the token has none. Those of kExpertsOut also give has_escapes() and takes_escapes(entry): then each
// expert has two entries, of which one multiplies the escapes in x, and the other the rest (activation/overflow.cuh).
template <typename Mma, typename F, typename Entries>
class Gemv {
  using T = typename Mma::Element;
  using Product = GemvMma<Mma>;
  static constexpr bool kIn = Entries::kRole == GemvRole::kExpertsIn, kOut = Entries::kRole == GemvRole::kExpertsOut;
  static constexpr int kParts = gemv_parts(F::kFormat), kPartK = gemv_part_k(F::kFormat), kStepK = kParts * kPartK;

 public:
  EX_DEVICE Gemv(const GemvParams& p, const Entries& entries)
      : p_(p),
        w_(p.projection),
        entries_(entries),
        team_(p.team_warps.quotient(warp_index())),
        member_(warp_index() - team_ * p.team_warps.value),
        items_(p.tiles.value * (kIn ? entries.count() : 1)),
        steps_(p.k_steps.value * (kOut ? entries.count() : 1)),
        first_step_(p.team_warps.quotient(member_ * steps_)),
        end_step_(p.team_warps.quotient((member_ + 1) * steps_)),
        next_item_(first_step_ < end_step_ ? first_item() : items_),
        next_step_(first_step_) {
    move_cursor();
  }

  // Returns whether this thread stored an escape.
  EX_DEVICE bool run() {
    request_weights();
    return finish();
  }

  // The two halves of run(). The tokens need not be there before the second.
  EX_DEVICE void request_weights() {
#pragma unroll
    for (int part = 0; part < kParts; ++part) coming_[part] = cursor_.load_weights(p_, part);
  }

  EX_DEVICE bool finish() {
#pragma unroll
    for (int part = 0; part < kParts; ++part) cursor_.load_token(part, x_[part]);
    bool escaped = false;
#pragma unroll 1
    for (int item = first_item(), turn = 0; item < items_; item += item_stride(), turn ^= 1) {
      float4 total{};
#pragma unroll 1
      for (int step = first_step_; step < end_step_;) {
        const Place place = locate(item, step);
        add(place, multiply(place), total);
        step = kOut ? step + place.steps : end_step_;
      }
      if (p_.team_warps.value > 1) total = sum_over_team(total, turn);
      if (member_ == 0) escaped |= store(locate(item, 0), total);
    }
    return escaped;
  }

 private:
  // A warp's next steps, as far as they belong to one entry.
  struct Place {
    int entry, first_column, k, steps;
  };

  EX_DEVICE bool gated() const { return kIn && w_.gating; }
  EX_DEVICE int item_stride() const { return p_.teams * entries_.blocks(); }

  EX_DEVICE int first_item() const {
    return Entries::kStagesX && team_ >= p_.teams ? items_ : team_ * entries_.blocks() + entries_.block();
  }

  EX_DEVICE const void* tokens() const {
    if constexpr (Entries::kStagesX) return entries_.x;
    return p_.x;
  }

  EX_DEVICE Place locate(int item, int step) const {
    if constexpr (kOut) {
      const int entry = p_.k_steps.quotient(step), in_entry = step - entry * p_.k_steps.value;
      return {entry, item * p_.tile_columns, in_entry * kStepK, min(end_step_ - step, p_.k_steps.value - in_entry)};
    }
    const int entry = kIn ? p_.tiles.quotient(item) : 0;
    return {entry, (item - entry * p_.tiles.value) * p_.tile_columns, step * kStepK, end_step_ - step};
  }

  // Line i of the matrix instruction has weight rows 2i and 2i + 1. If gated, lines 4 to 7 have the up rows.
  EX_DEVICE LaneRows rows_of(const Place& place, int line) const {
    const int in_tile = gated() ? line % 4 * 2 : line * 2, column = place.first_column + in_tile;
    return {entries_.expert(place.entry), column, gated() && line >= 4,
            F::kPacked || kIn || in_tile < p_.tile_columns ? w_.columns - column : 0};
  }

  EX_DEVICE void move_cursor() {
    if (--cursor_steps_ > 0) return cursor_.advance(p_);
    if (next_item_ >= items_) return cursor_.stop();
    const Place place = locate(next_item_, kOut ? next_step_ : first_step_);
    const LaneRows rows = rows_of(place, Product::line());
    cursor_.seek(p_, tokens(), rows, entries_.x_row(place.entry, Product::line()), place.k + Product::run() * F::kRunK);
    // The bias is read after the last step, when nothing would hide its way from memory.
    if (w_.bias.data && place.k == 0 && rows.count > 0) {
      ptx::prefetch_l2(static_cast<const T*>(w_.bias.data) + w_.bias.offset(rows.expert, rows.column, rows.up));
    }
    cursor_steps_ = place.steps;
    next_step_ += place.steps;
    if (!kOut || next_step_ == end_step_) next_item_ += item_stride(), next_step_ = first_step_;
  }

  // Missing tokens multiply stale registers, and their results are dropped.
  EX_DEVICE float4 multiply(const Place& place) {
    int k_left = w_.size_k - place.k, steps = place.steps;
    Product product;
#pragma unroll 1
    do {
      move_cursor();
      WeightPart<F> weights[kParts];
#pragma unroll
      for (int part = 0; part < kParts; ++part) weights[part] = coming_[part];
      request_weights();
      if (__builtin_expect(k_left < kStepK || has_escapes(), 0)) mask(place, k_left - Product::run() * F::kRunK);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        uint4 rows[2][F::kPairs];
#pragma unroll
        for (int i = 0; i < 2; ++i) unpack_run(weights[part].template unpacker<T>(i), weights[part].runs[i], rows[i]);
#pragma unroll
        for (int j = 0; j < F::kPairs; ++j) product.step(rows[0][j], rows[1][j], x_[part][j]);
        cursor_.load_token(part, x_[part]);
      }
      k_left -= kStepK;
    } while (--steps > 0);
    return product.finish();
  }

  EX_DEVICE bool has_escapes() const {
    if constexpr (kOut && kIsHalf<T>) return entries_.has_escapes();
    return false;
  }

  EX_DEVICE bool takes_escapes(const Place& place) const {
    if constexpr (kOut && kIsHalf<T>) return entries_.takes_escapes(place.entry);
    return false;
  }

  // Zeroes the tokens' values that lie past K, or are another entry's to multiply.
  EX_DEVICE void mask(const Place& place, int k_left) {
#pragma unroll
    for (int i = 0; i < kParts * F::kPairs; ++i) {
      if (k_left <= i / F::kPairs * kPartK) x_[i / F::kPairs][i % F::kPairs] = {};
    }
    if (!has_escapes()) return;
#pragma unroll
    for (int i = 0; i < kParts * F::kPairs; ++i) {
      uint4& chunk = x_[i / F::kPairs][i % F::kPairs];
      chunk = keep_escapes(chunk, takes_escapes(place));
    }
  }

  EX_DEVICE void add(const Place& place, float4 part, float4& total) const {
    float values[2][2] = {{part.x, part.y}, {part.z, part.w}};  // by row and token
    const bool adds_bias = w_.bias.data && place.k == 0 && !takes_escapes(place);
    if (F::kHasGlobalScales || adds_bias) {
      const LaneRows rows = rows_of(place, Product::row());
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float scale = load_global_scale<F>(w_, rows.expert, rows.column + i, rows.up);
        const float bias = adds_bias ? load_bias<T>(w_, rows.expert, rows.column + i, rows.up) : 0.0f;
        values[i][0] = fmaf(values[i][0], scale, bias), values[i][1] = fmaf(values[i][1], scale, bias);
      }
    }
    if constexpr (kOut) {
      // Skipped, not scaled by zero: an expert's NaN must not reach a token that does not use it.
      const auto add_token = [&](int i, float& first, float& second) {
        const float weight = entries_.weight(place.entry, Product::token() + i);
        if (entries_.x_row(place.entry, Product::token() + i) < 0) return;
        first = fmaf(weight, values[0][i], first), second = fmaf(weight, values[1][i], second);
      };
      add_token(0, total.x, total.z);
      add_token(1, total.y, total.w);
    } else {
      total = {values[0][0], values[0][1], values[1][0], values[1][1]};
    }
  }

  // The first warp gets it, added in a fixed order. Items use two buffers in turn, so one barrier is enough.
  EX_DEVICE float4 sum_over_team(float4 own, int turn) const {
    __shared__ float4 partials[2][32 * gemv_max_warps(Mma::kTier)];
    float4* const partial = partials[turn] + threadIdx.x;
    *partial = own;
    ptx::barrier_sync(1 + team_, 32 * p_.team_warps.value);
    if (member_ > 0) return own;
#pragma unroll 5
    for (int member = 1; member < p_.team_warps.value; ++member) {
      const float4 other = partial[32 * member];
      own = {own.x + other.x, own.y + other.y, own.z + other.z, own.w + other.w};
    }
    return own;
  }

  // The experts' first product fills whole chunks, because the second reads its rows so.
  EX_DEVICE bool store(const Place& place, float4 total) const {
    float values[4] = {total.x, total.z, total.y, total.w};  // by token and row
    uint32_t pairs[2];
    bool escaped = false;
    const LaneRows rows = rows_of(place, Product::row());
    const int out_rows[2] = {entries_.out_row(place.entry, Product::token()),
                             entries_.out_row(place.entry, Product::token() + 1)};
    const bool stores = kIn ? !rows.up && rows.column < p_.out_stride : rows.count > 0;
    if constexpr (kIn) {
      float up[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) up[i] = __shfl_down_sync(kAllLanes, values[i], 16);
      w_.gating ? apply_gating<4>(w_.gating, values, up) : apply_relu_squared<4>(values);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = stores && out_rows[i / 2] >= 0 && i % 2 < rows.count ? values[i] : 0.0f;
      pack_products<T>(values, pairs, [&](int) { escaped = true; });
    } else {
      pairs[0] = pack_pair<T>(values[0], values[1]), pairs[1] = pack_pair<T>(values[2], values[3]);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (out_rows[i] < 0 || !stores) continue;
      *reinterpret_cast<uint32_t*>(static_cast<T*>(p_.out) + out_rows[i] * p_.out_stride + rows.column) = pairs[i];
    }
    __syncwarp();
    return escaped;
  }

  const GemvParams& p_;
  const Projection& w_;
  const Entries& entries_;
  const int team_, member_, items_, steps_, first_step_, end_step_;
  WeightPart<F> coming_[kParts];
  uint4 x_[kParts][F::kPairs] = {};
  // The cursor is at the first of this many steps, after which it seeks the next ones.
  GemvCursor<F, Entries::kStagesX> cursor_;
  int cursor_steps_ = 0, next_item_, next_step_;
};

inline LaunchShape gemv_shape(const GemmPlan& plan) { return {dim3(plan.blocks), dim3(32 * plan.teams * plan.splits)}; }

}  // namespace ex
