// The GEMV of every format and tier, for a dense product and for the experts of a few tokens. The time is that of
// reading the weights once, so it only has to keep enough loads in flight on every SM.
//
// An entry is one expert with the tokens that use it; a dense product has one. An item is a tile of 16 weight rows: of
// one entry if the product is gated, and else of all entries, whose results are added. A block's warps form teams. A
// team takes items at a fixed stride, and each of its warps an equal stretch of an item's steps.
//
// Each warp loads for itself, and its queue of weights runs on from one item into the next. Schedule, for each step:
//   load the tokens' values; pop this step's weights; push those of a later step; multiply.
// After an item, a team's warps meet at their own named barrier, and the first adds up their results and stores them.
#pragma once

#include "activation/overflow.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/gemv/mma.cuh"
#include "gemm/gemv/weights.cuh"

namespace ex {

EX_DEVICE void trace(const GemvParams& p, int point) {  // TUNING
#if EX_TRACE
  if (!p.trace || threadIdx.x) return;
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  p.trace[((p.projection.gating ? 0 : 132) + blockIdx.x) * 8 + point] = now;
#endif
}

// Entries gives count(), and for an entry expert(), and x_row(), out_row() and weight() of a token. A row is -1 if the
// token has none. kRouted is false if there is no gating and no escape.
template <typename Mma, typename F, typename Entries>
class Gemv {
  using T = typename Mma::Element;
  using Product = GemvMma<Mma>;
  static constexpr bool kAsync = Mma::kTier >= 80 && EX_ASYNC;
  static constexpr int kParts = gemv_parts(F::kFormat), kStepK = gemv_step_k(F::kFormat), kPartK = kStepK / kParts;
  static constexpr int kChunks = F::kPairs;  // of a token, for each run

 public:
  // `shared` has each warp's partial results, then each warp's stages.
  EX_DEVICE Gemv(const GemvParams& p, const Entries& entries, uint8_t* shared)
      : p_(p),
        w_(p.projection),
        entries_(entries),
        partials_(reinterpret_cast<float4*>(shared)),
        queue_(ptx::shared_address(shared) + blockDim.x / 32 * kGemvPartialBytes +
                   warp_index() * p.stages * gemv_stage_bytes(F::kFormat),
               p.stages),
        team_(p.team_warps.quotient(warp_index())),
        member_(warp_index() - team_ * p.team_warps.value),
        items_(p.tiles.value * (gated() ? entries.count() : 1)),
        steps_(p.k_steps.value * (gated() ? 1 : entries.count())),
        first_step_(member_ * warp_steps()),
        end_step_(min(steps_, first_step_ + warp_steps())),
        next_item_(first_step_ < steps_ ? first_item() : items_),
        next_step_(first_step_) {}

  // Requests the first weights before it waits for the kernel ahead.
  EX_DEVICE void run() {
#pragma unroll 1
    for (int stage = 0; stage < queue_.stages(); ++stage) push_next();
    trace(p_, 3);
    ptx::begin_kernel();
    trace(p_, 4);
#pragma unroll 1
    for (int item = first_item(), turn = 0; item < items_; item += item_stride(), turn ^= 1) {
      float4 total{};
#pragma unroll 1
      for (int step = first_step_; step < end_step_;) step += multiply(locate(item, step), total);
      trace(p_, 5);
      if (p_.team_warps.value > 1) total = sum_over_team(total, turn);
      if (member_ == 0) store(locate(item, 0), total);
    }
    trace(p_, 6);
  }

 private:
  // A warp's next steps, as far as they belong to one entry.
  struct Place {
    int entry, first_column, k, steps;
  };

  EX_DEVICE bool gated() const { return Entries::kRouted && w_.gating; }
  EX_DEVICE int first_item() const { return team_ * gridDim.x + blockIdx.x; }
  EX_DEVICE int item_stride() const { return p_.teams * gridDim.x; }
  EX_DEVICE int warp_steps() const { return p_.team_warps.quotient(steps_ + p_.team_warps.value - 1); }

  EX_DEVICE Place locate(int item, int step) const {
    if constexpr (!Entries::kRouted) return {0, item * p_.tile_columns, step * kStepK, end_step_ - step};
    const int by_item = p_.tiles.quotient(item), by_step = p_.k_steps.quotient(step);  // one of them is 0
    const int in_entry = step - by_step * p_.k_steps.value;
    return {by_item + by_step, (item - by_item * p_.tiles.value) * p_.tile_columns, in_entry * kStepK,
            min(end_step_ - step, p_.k_steps.value - in_entry)};
  }

  // Line i of the matrix instruction has weight rows 2i and 2i + 1. If gated, lines 4 to 7 have the up rows.
  EX_DEVICE LaneRows rows_of(const Place& place, int line) const {
    const int in_tile = gated() ? line % 4 * 2 : line * 2, column = place.first_column + in_tile;
    return {entries_.expert(place.entry), column, gated() && line >= 4,
            F::kPacked || in_tile < p_.tile_columns ? w_.columns - column : 0};
  }

  EX_DEVICE void push_next() {
    if (cursor_steps_ == 0) {
      if (next_item_ >= items_) return queue_.push_nothing();
      const Place place = locate(next_item_, next_step_);
      cursor_.seek(w_, rows_of(place, Product::line()), place.k + Product::run() * F::kRunK);
      cursor_steps_ = place.steps;
      next_step_ += place.steps;
      if (next_step_ == end_step_) next_item_ += item_stride(), next_step_ = first_step_;
    }
    --cursor_steps_;
    queue_.push(p_, cursor_);
  }

  // Returns how many steps it took: all, unless other tokens have escapes in the next.
  EX_DEVICE int multiply(const Place& place, float4& total) {
    const int k = place.k + Product::run() * F::kRunK, x_row = entries_.x_row(place.entry, Product::line());
    const uint16_t* token = static_cast<const uint16_t*>(p_.x) + x_row * p_.x_stride + k;
    int k_left = x_row >= 0 ? w_.size_k - k : 0, step = 0;
    unsigned shrunk = 0;
    Product product;
#pragma unroll 1
    do {
      uint4 x[kParts][kChunks];
#pragma unroll
      for (int i = 0; i < kParts * kChunks; ++i) {
        const int part = i / kChunks, j = i % kChunks;
        x[part][j] = ptx::load_cached(token + part * kPartK + 8 * j, k_left > part * kPartK);
      }
      if constexpr (Entries::kRouted && kIsHalf<T>) {
        if (p_.x_has_escapes) {
          const unsigned lanes = shrink_escaped_tokens(x);
          if (step > 0 && lanes != shrunk) break;
          shrunk = lanes;
        }
      }
      const StepWeights<F> weights = queue_.pop();
      push_next();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        uint4 rows[2][kChunks];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          unpack_run(weights.template unpacker<T>(part, i, Product::line() % 2 * 2), weights.runs[part][i], rows[i]);
        }
#pragma unroll
        for (int j = 0; j < kChunks; ++j) product.step(rows[0][j], rows[1][j], x[part][j]);
      }
      token += kStepK, k_left -= kStepK;
    } while (++step < place.steps);
    add(place, product.finish(), shrunk, total);
    return step;
  }

  // Returns the lanes that met an escape.
  static EX_DEVICE unsigned shrink_escaped_tokens(uint4 (&x)[kParts][kChunks]) {
    __half2 probe{};  // finite unless there is one, or large values
#pragma unroll
    for (int i = 0; i < kParts * kChunks; ++i) {
      const uint4 chunk = x[i % kParts][i / kParts];
      probe = __hfma2(bit_cast<__half2>(chunk.x), bit_cast<__half2>(chunk.y), probe);
      probe = __hfma2(bit_cast<__half2>(chunk.z), bit_cast<__half2>(chunk.w), probe);
    }
    if (__builtin_expect(!__any_sync(kAllLanes, escaped_halves(bit_cast<uint32_t>(probe))), 1)) return 0;
    probe = {};
#pragma unroll
    for (int i = 0; i < kParts * kChunks; ++i) {
      const uint4 chunk = x[i % kParts][i / kParts];
      for (const uint32_t pair : {chunk.x, chunk.y, chunk.z, chunk.w})
        probe = __hfma2(bit_cast<__half2>(pair), {}, probe);
    }
    const unsigned lanes = __ballot_sync(kAllLanes, escaped_halves(bit_cast<uint32_t>(probe)));
    if (lanes & Product::lanes_of(Product::line())) {
#pragma unroll
      for (int i = 0; i < kParts * kChunks; ++i) x[i % kParts][i / kParts] = shrink(x[i % kParts][i / kParts]);
    }
    __syncwarp();
    return lanes;
  }

  EX_DEVICE void add(const Place& place, float4 part, unsigned shrunk, float4& total) const {
    float values[2][2] = {{part.x, part.y}, {part.z, part.w}};  // by row and token
    if (__builtin_expect(shrunk, 0)) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i / 2][i % 2] *= shrunk & Product::lanes_of(Product::token() + i % 2) ? kShrink : 1;
    }
    const bool adds_bias = w_.bias.data && place.k == 0;
    if (F::kHasGlobalScales || adds_bias) {
      const LaneRows rows = rows_of(place, Product::row());
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float scale = load_global_scale<F>(w_, rows.expert, rows.column + i, rows.up);
        const float bias = adds_bias ? load_bias<T>(w_, rows.expert, rows.column + i, rows.up) : 0.0f;
        values[i][0] = fmaf(values[i][0], scale, bias), values[i][1] = fmaf(values[i][1], scale, bias);
      }
    }
    // Skipped, not scaled by zero: an expert's NaN must not reach a token that does not use it.
    const auto add_token = [&](int i, float& first, float& second) {
      if (Entries::kRouted && entries_.x_row(place.entry, Product::token() + i) < 0) return;
      const float weight = entries_.weight(place.entry, Product::token() + i);
      first = fmaf(weight, values[0][i], first), second = fmaf(weight, values[1][i], second);
    };
    add_token(0, total.x, total.z);
    add_token(1, total.y, total.w);
  }

  // The first warp gets it, added in a fixed order. Items use two buffers in turn, so one barrier is enough.
  EX_DEVICE float4 sum_over_team(float4 own, int turn) const {
    float4* const partial = partials_ + (2 * (threadIdx.x / 32) + turn) * 32 + lane_index();
    *partial = own;
    ptx::barrier_sync(1 + team_, 32 * p_.team_warps.value);
    if (member_ > 0) return own;
#pragma unroll 4
    for (int member = 1; member < p_.team_warps.value; ++member) {
      const float4 other = partial[64 * member];
      own = {own.x + other.x, own.y + other.y, own.z + other.z, own.w + other.w};
    }
    return own;
  }

  // A gated product fills its whole tile, because the next one reads its rows in whole chunks.
  EX_DEVICE void store(const Place& place, float4 total) const {
    float values[4] = {total.x, total.z, total.y, total.w};  // by token and row
    uint32_t pairs[2];
    const LaneRows rows = rows_of(place, Product::row());
    if (gated()) {
      float up[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) up[i] = __shfl_down_sync(kAllLanes, values[i], 16);
      apply_gating<4>(w_.gating, values, up);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = i % 2 < rows.count ? values[i] : 0.0f;
      pack_products<T>(values, pairs, [](int) {});
    } else {
      pairs[0] = pack_pair<T>(values[0], values[1]), pairs[1] = pack_pair<T>(values[2], values[3]);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int out_row = entries_.out_row(place.entry, Product::token() + i);
      if (out_row < 0 || (gated() ? rows.up : rows.count <= 0)) continue;
      *reinterpret_cast<uint32_t*>(static_cast<T*>(p_.out) + out_row * p_.out_stride + rows.column) = pairs[i];
    }
    __syncwarp();
  }

  const GemvParams& p_;
  const Projection& w_;
  const Entries& entries_;
  float4* const partials_;
  WeightQueue<F, kAsync> queue_;
  const int team_, member_, items_, steps_, first_step_, end_step_;
  // The cursor has this many steps to go, and then seeks the next ones.
  WeightCursor<F> cursor_;
  int cursor_steps_ = 0, next_item_, next_step_;
};

inline LaunchShape gemv_shape(const GemmPlan& plan) {
  return {dim3(plan.blocks), dim3(32 * plan.teams * plan.splits), plan.shared_bytes};
}

}  // namespace ex
