// Masks, biases and the online softmax of 16 rows, for every tier. `Mma` says where a lane's accumulators are.
#pragma once

#include <cfloat>

#include "attention/common/work.cuh"
#include "core/numeric.cuh"
#include "ptx/arch.cuh"
#include "ptx/tanh.cuh"

namespace ex::attention {

// Which of a lane's two rows holds accumulator i of a 16x16 block.
EX_DEVICE constexpr int row_of_accumulator(int i) { return i / 2 % 2; }

// Its column, less that of accumulator 0; the same in every generation.
EX_DEVICE constexpr int column_of_accumulator(int block, int i) { return block * 16 + i / 4 * 8 + i % 2; }

// Calls body(row, column, sum) for each of a lane's accumulators.
template <int kBlocks, typename Body>
EX_DEVICE void for_each_accumulator(float (&acc)[kBlocks][8], Body body) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
    for (int i = 0; i < 8; ++i) body(row_of_accumulator(i), column_of_accumulator(block, i), acc[block][i]);
  }
}

template <typename Mma, int kBlocks>
EX_DEVICE void bias_scores(float (&scores)[kBlocks][8], const Params& params, const Work& work, int first_row,
                           int first_key) {
  const Scoring& scoring = params.scoring;
  for_each_accumulator(scores, [&](int, int, float& score) { score *= scoring.scale; });
  if (scoring.cap != 0) {
    for_each_accumulator(scores, [&](int, int, float& score) { score = scoring.cap * ptx::tanh_approx(score); });
  }
  if (!scoring.slopes) return;
  float slope[2], distance[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = first_row + Mma::row(r);
    slope[r] = load_float(scoring.slopes, head_of(params, work, row)) * kLog2E;
    distance[r] = position_of(params, work, row) - first_key - Mma::column(0);
  }
  for_each_accumulator(scores,
                       [&](int r, int column, float& score) { score -= slope[r] * fabsf(distance[r] - column); });
}

// Replaces a hidden score, and does not add to it, because it may be NaN. A lane has a bit for each of its columns of a
// row, since one instruction turns eight bits into predicates.
template <typename Mma, int kBlocks>
EX_DEVICE void mask_scores(float (&scores)[kBlocks][8], const Params& params, const Work& work, int first_row,
                           int first_key) {
  static_assert(kBlocks <= 8, "a lane has four columns of a block");
  const auto bits_before = [&](int key) {
    const int columns = max(key - first_key - Mma::column(0), 0);
    return __funnelshift_lc(~0u, 0, columns / 8 * 2 + min(columns % 8, 2));
  };
  uint32_t seen[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int position = position_of(params, work, first_row + Mma::row(r));
    seen[r] = bits_before(end_seen(params, position, first_key, work.key_end));
    if (first_key < work.clear_begin) seen[r] &= ~bits_before(first_seen(params, position, first_key, work.key_end));
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int bit = 0; bit < 4 * kBlocks; ++bit) {
      float& score = scores[bit / 4][bit / 2 % 2 * 4 + 2 * r + bit % 2];
      score = seen[r] & 1u << bit ? score : -INFINITY;
    }
  }
}

EX_DEVICE bool is_edge_tile(const Work& work, int first_key, int keys) {
  return (first_key < work.clear_begin) | (first_key + keys > work.clear_end);
}

// Turns the products of a tile into scores, up to Scoring::factor. An inner tile of plain attention needs nothing.
template <typename Mma, int kBlocks>
EX_DEVICE void adjust_scores(float (&scores)[kBlocks][8], const Params& params, const Work& work, int first_row,
                             int first_key, bool is_edge) {
  if (__builtin_expect(!params.scoring.plain, 0)) bias_scores<Mma>(scores, params, work, first_row, first_key);
  if (__builtin_expect(is_edge, 0)) mask_scores<Mma>(scores, params, work, first_row, first_key);
}

// The reference of a row that has seen no key. It is finite so that differences of references are never NaN;
// hidden scores are a true -inf, so they still get weight 0.
constexpr float kNoReference = -FLT_MAX;

template <typename Mma>
class OnlineSoftmax {
 public:
  // Replaces the scores by their weights. Call rescale before these are added to the output.
  template <int kBlocks>
  EX_DEVICE void weigh(float (&scores)[kBlocks][8], const Scoring& scoring) {
    float peak[2], factor[2];
    find_peaks(scores, peak);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float top = Mma::across_row(peak[r], [](float a, float b) { return fmaxf(a, b); });
      factor[r] = fabsf(top) > scoring.huge ? scoring.exact_factor : scoring.factor;
      const float highest = factor[r] * top;
      const float reference = highest > reference_[r] + kSlack ? highest : reference_[r];
      decay_[r] = ptx::exp2_approx(reference_[r] - reference);
      reference_[r] = reference;
    }
    exponentiate(scores, factor);
  }

  // Unless this holds in some lane, weigh would keep the references, and weigh_unmoved does the same without shuffles.
  template <int kBlocks>
  EX_DEVICE bool may_move(float (&scores)[kBlocks][8], const Scoring& scoring) const {
    float peak[2];
    find_peaks(scores, peak);
    const auto moves = [&](int r) {
      return (scoring.factor * peak[r] > reference_[r] + kSlack) | (fabsf(reference_[r]) > kHugeReference);
    };
    return moves(0) | moves(1);
  }

  template <int kBlocks>
  EX_DEVICE void weigh_unmoved(float (&scores)[kBlocks][8], const Scoring& scoring) {
    decay_[0] = decay_[1] = 1;
    exponentiate(scores, {scoring.factor, scoring.factor});
  }

  template <int kBlocks>
  EX_DEVICE void rescale(float (&out)[kBlocks][8]) const {
    if (!__any_sync(kAllLanes, fminf(decay_[0], decay_[1]) < 0.5f)) return;
    for_each_accumulator(out, [&](int r, int, float& value) { value *= decay_[r]; });
  }

  EX_DEVICE RowWeight weight(int r) const {
    return {reference_[r], Mma::across_row(sum_[r], [](float a, float b) { return a + b; })};
  }

 private:
  // The reference follows the maximum only when that has grown by this much. Weights then reach 16, which costs no
  // precision, and most tiles leave the output alone: a decay is 1 or below 1/16.
  static constexpr float kSlack = 4;
  static constexpr float kHugeReference = 0x1p25f;  // below any that came from a score past Scoring::huge

  // This lane's. Two chains for each row, here and below, because one warp has few others to hide its latency.
  template <int kBlocks>
  static EX_DEVICE void find_peaks(float (&scores)[kBlocks][8], float (&peak)[2]) {
    float chains[2][2] = {};
    for_each_accumulator(scores, [&](int r, int column, float score) {
      chains[r][column % 2] = column < 2 ? score : fmaxf(chains[r][column % 2], score);
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) peak[r] = fmaxf(chains[r][0], chains[r][1]);
  }

  template <int kBlocks>
  EX_DEVICE void exponentiate(float (&scores)[kBlocks][8], const float (&factor)[2]) {
    float sum[2][2] = {};
    for_each_accumulator(scores, [&](int r, int column, float& score) {
      score = ptx::exp2_approx(fmaf(score, factor[r], -reference_[r]));
      sum[r][column % 2] = column < 2 ? score : sum[r][column % 2] + score;
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) sum_[r] = fmaf(sum_[r], decay_[r], sum[r][0] + sum[r][1]);
  }

  float reference_[2] = {kNoReference, kNoReference};
  float sum_[2] = {0, 0};  // this lane's share
  float decay_[2];
};

// The factor that normalises a row which has seen all its keys; 0 if there were none.
EX_DEVICE float normalizer(const Params& params, const Work& work, int row, RowWeight weight) {
  float decay = 1, sum = weight.sum;
  if (params.scoring.sinks) {
    const float sink = load_float(params.scoring.sinks, head_of(params, work, row)) * kLog2E;
    const bool sink_leads = sink > weight.reference;
    const float lesser = ptx::exp2_approx(-fabsf(sink - weight.reference));
    decay = sink_leads ? lesser : 1;
    sum = sum * decay + (sink_leads ? 1 : lesser);
  }
  return weight.sum == 0 ? 0 : decay * ptx::reciprocal_approx(sum) * params.value_scale;
}

// By one of the threads that finish a row. Its sink counts as a score, and a row without any gets -inf.
EX_DEVICE void store_log_sum(const Params& params, const Work& work, int row, RowWeight weight) {
  const LogSums& sums = params.log_sums;
  if (!sums.data || row >= work.rows) return;
  const int head = head_of(params, work, row);
  float log_sum = weight.reference + __log2f(weight.sum);
  if (params.scoring.sinks) {
    const float sink = load_float(params.scoring.sinks, head) * kLog2E;
    const float top = sink > log_sum ? sink : log_sum;
    if (fabsf(top) < INFINITY) log_sum = __log2f(1 + ptx::exp2_approx(-fabsf(sink - log_sum))) + top;
    if (top == INFINITY) log_sum = top;
  }
  sums.data[query_of(params, work, row) * sums.token_stride + head * sums.head_stride] = log_sum * (1 / kLog2E);
}

}  // namespace ex::attention
