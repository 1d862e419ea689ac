// One row of logits as every pass sees it: its tokens' scores, and the masses and bins that its settings give them.
#pragma once

#include <cmath>

#include "core/any_floats.cuh"
#include "sampling/histogram.cuh"
#include "sampling/sample.h"

namespace ex::sampling {

constexpr int kPieceSize = AnyFloats::kSize, kTileSize = kThreads * kPieceSize;
constexpr int kMaxPeaks = 2 * kWarpSize;  // of a row, one from each of its blocks

// A mass is a token's probability as a whole number, so a sum is the same in any order. The best token's is this.
constexpr float kWholeMass = 0x1p40f;
constexpr float kMassReach = 28;  // further below the best score, in temperatures, a mass is zero

// Keys are ordered as their scores.
EX_DEVICE uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

EX_DEVICE float score_of_key(uint32_t key) { return __uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key); }

// No two tokens have one rank. Among ties the higher id ranks higher, as in transformers' top-p.
using Rank = Amount;
EX_DEVICE Rank rank_of(float score, int id) { return Rank{key_of(score)} << kTokenIdBits | id; }
EX_DEVICE float score_of(Rank rank) { return score_of_key(static_cast<uint32_t>(rank >> kTokenIdBits)); }
EX_DEVICE int id_of(Rank rank) { return static_cast<int>(rank % kMaxVocabulary); }

// The block's row is blockIdx.x.
EX_DEVICE float row_setting(const FloatView& view, float neutral) {
  return view ? static_cast<const float*>(view.data)[blockIdx.x * view.stride] : neutral;
}

// A thread's neighbouring tokens in one tile of the row.
class Piece {
 public:
  EX_DEVICE Piece(const SampleParams& p, int tile) : first_(tile * kTileSize + threadIdx.x * kPieceSize) {
    const auto is_whole_vector = [&](const void* start, int64_t stride, int alignment) {
      return first_ + kPieceSize <= p.vocabulary && stride == 1 && reinterpret_cast<uintptr_t>(start) % alignment == 0;
    };
    const int64_t offset = blockIdx.x * p.logits_row_stride + first_ * p.logits.stride;
    if (is_whole_vector(AnyFloats::address(p.logits, offset), p.logits.stride, 16)) {
      logits_.load(p.logits, offset);
    } else {
      logits_.gather(p.logits, offset, p.vocabulary - first_);
    }
    if (!p.penalty) return;
    const uint8_t* seen = p.seen + blockIdx.x * p.seen_row_stride + first_ * p.seen_stride;
    if (is_whole_vector(seen, p.seen_stride, sizeof(seen_))) {
      seen_ = *reinterpret_cast<const uint64_t*>(seen);
    } else {
#pragma unroll
      for (int i = 0; i < kPieceSize; ++i) {
        if (id(i) < p.vocabulary) seen_ |= uint64_t{seen[i * p.seen_stride]} << 8 * i;
      }
    }
  }

  EX_DEVICE int id(int i) const { return first_ + i; }

  // The logits after the penalty. NaN, and what lies past the row's end, become -inf, and -0 becomes 0.
  EX_DEVICE void scores(const SampleParams& p, float penalty, float (&scores)[kPieceSize]) const {
    logits_.unpack(p.logits.dtype, scores);
    if (seen_ != 0 && penalty > 0 && penalty < INFINITY) {
#pragma unroll
      for (int i = 0; i < kPieceSize; ++i) {
        if (seen_ >> 8 * i & 0xff) scores[i] = scores[i] < 0 ? __fmul_rn(scores[i], penalty) : scores[i] / penalty;
      }
    }
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) {
      scores[i] = id(i) < p.vocabulary && scores[i] > -INFINITY ? __fadd_rn(scores[i], 0) : -INFINITY;
    }
  }

 private:
  int first_;
  AnyFloats logits_;
  uint64_t seen_ = 0;  // a byte for each token
};

// Calls body(piece, tile) for the tiles of this block. `piece` is the first, loaded while the block prepared.
template <typename Body>
EX_DEVICE void for_own_tiles(const SampleParams& p, Piece piece, Body&& body) {
  for (int tile = blockIdx.y;;) {
    body(piece, tile);
    tile += gridDim.y;
    if (tile * kTileSize >= p.vocabulary) return;
    piece = Piece(p, tile);
  }
}

// The extremes of some tokens. The default is that of none.
struct alignas(16) Peak {
  uint32_t best_key = 0;
  uint32_t id = ~0u;         // the first with that key
  uint32_t least_key = ~0u;  // above -inf

  EX_DEVICE Peak joined(const Peak& other) const {
    const bool leads = best_key > other.best_key || (best_key == other.best_key && id < other.id);
    return {max(best_key, other.best_key), leads ? id : other.id, min(least_key, other.least_key)};
  }

  EX_DEVICE Peak of_warp() const {
    const uint32_t best = warp_max(best_key);
    return {best, ~warp_max(best_key == best ? ~id : 0), ~warp_max(~least_key)};
  }
};

// Each warp joins the peaks of the row's blocks for itself.
EX_DEVICE Peak row_peak(const Peak* peaks, int count) {
  const Peak* own = peaks + int64_t{blockIdx.x} * kMaxPeaks;
  const Peak first = own[min(lane_index(), count - 1)], second = own[min(lane_index() + kWarpSize, count - 1)];
  return first.joined(second).of_warp();
}

struct Row {
  EX_DEVICE Row(const SampleParams& p, const Peak* peaks, int peak_count) {
    const float temperature = row_setting(p.temperature, 1), min_p = row_setting(p.min_p, 0);
    penalty = row_setting(p.penalty, 1);
    top_p = row_setting(p.top_p, 1);
    const int64_t count = p.top_k ? p.top_k[blockIdx.x] : 0;
    const Peak peak = row_peak(peaks, peak_count);
    top_k = count > 0 && count < p.vocabulary ? static_cast<int>(count) : 0;
    largest = peak.id;
    best = score_of_key(peak.best_key);
    draws = temperature > 0 && best > -INFINITY;
    exponent_scale = kLog2E / temperature;
    bin_scale = kBins / fminf(best - score_of_key(peak.least_key), kMassReach * temperature);
    least_mass = max(whole_number(fminf(fmaxf(min_p, 0), 1)), Amount{1});
  }

  static EX_DEVICE Amount whole_number(float weight) { return static_cast<Amount>(weight * kWholeMass); }

  EX_DEVICE bool has_top_p() const { return top_p < 1; }
  EX_DEVICE bool has_cut() const { return top_k > 0 || has_top_p(); }

  // Here and in `bin`, fmaxf makes 0 of the NaN that infinite scores or temperatures give.
  EX_DEVICE Amount mass(float score) const {
    return whole_number(score == best ? 1 : fmaxf(exp2f((score - best) * exponent_scale), 0));
  }

  // Equal steps down from the best score, over the scores that have a mass.
  EX_DEVICE int bin(float score) const {
    return static_cast<int>(fminf(fmaxf((best - score) * bin_scale, 0), kBins - 1));
  }

  // The mass that top-p must reach, if top-k keeps `total`.
  EX_DEVICE Amount nucleus(Amount total) const {
    const double share = ceil(static_cast<double>(fmaxf(top_p, 0)) * static_cast<double>(total));
    return max(min(static_cast<Amount>(share), total), Amount{1});
  }

  float penalty, top_p;
  int top_k;    // or 0
  int largest;  // the greedy choice
  bool draws;   // or is greedy
  float best, exponent_scale, bin_scale;
  Amount least_mass;  // that min-p keeps
};

}  // namespace ex::sampling
