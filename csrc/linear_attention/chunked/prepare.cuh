// Makes the records of one chunk for the value heads of one key head; layout.cuh has the algebra.
//
// Warp w owns tokens 16w to 16w + 15. It keeps their rows of K K' and Q K' in registers, and for each value head
//   weighs them with the decays, which gives its rows of L and P;
//   inverts its diagonal block of I + L by substitution in fp32 (a power series would cancel badly on repeated keys);
//   and, behind a barrier, carries that substitution on through the blocks below, on tensor cores.
#pragma once

#include "core/vector.cuh"
#include "linear_attention/chunked/layout.cuh"
#include "linear_attention/gates.cuh"

namespace ex::linear_attention {

// A stronger decay leaves nothing either, but would cost G its precision, and -inf would make its differences NaN.
constexpr float kLowestLog2Decay = -48.0f;

// By one warp.
EX_DEVICE void list_long_sequences(const Sequences& batch, const ChunkScratch& scratch) {
  int listed = 0;
  for (int first = 0; first < batch.count; first += kWarpSize) {
    const int index = first + lane_index();
    const Span span = index < batch.count ? whole_sequence(batch, index) : Span{};
    const unsigned lanes = __ballot_sync(kAllLanes, goes_in_chunks(span));
    const int place = listed + __popc(lanes & ((1u << lane_index()) - 1));
    if (goes_in_chunks(span) && place < scratch.max_sequences) scratch.sequences[place] = span;
    listed += __popc(lanes);
  }
  for (int place = listed + lane_index(); place < scratch.max_sequences; place += kWarpSize) {
    scratch.sequences[place] = {};
  }
  if (lane_index() == 0) *scratch.claimed = 0;
}

// Two numbers as packed pairs whose sum has twice the precision of T.
struct SplitPair {
  uint32_t rounded, remainder;
};

template <typename T>
EX_DEVICE SplitPair split_pair(float first, float second) {
  const uint32_t rounded = pack_pair<T>(first, second);
  const auto pair = bit_cast<Pair<T>>(rounded);
  return {rounded, pack_pair<T>(first - to_float(pair.x), second - to_float(pair.y))};
}

template <typename T>
EX_DEVICE void store_split(uint32_t rounded, uint32_t remainder, const float* eight, float factor) {
  SplitPair pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = split_pair<T>(eight[2 * i] * factor, eight[2 * i + 1] * factor);
  ptx::store_shared(rounded, uint4{pairs[0].rounded, pairs[1].rounded, pairs[2].rounded, pairs[3].rounded});
  ptx::store_shared(remainder, uint4{pairs[0].remainder, pairs[1].remainder, pairs[2].remainder, pairs[3].remainder});
}

// The left operand of a product that is nearly as exact as fp32.
template <typename HalfMma>
struct SplitOperand {
  typename HalfMma::A rounded, remainder;

  static EX_DEVICE SplitOperand of(const float (&block)[8]) {
    float rest[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) rest[i] = block[i] - to_float(from_float<__half>(block[i]));
    return {HalfMma::accumulators_to_a(block), HalfMma::accumulators_to_a(rest)};
  }

  template <typename B>
  EX_DEVICE void multiply(float (&sum)[8], const B& right, const B& right_remainder) const {
    HalfMma::step(sum, remainder, right);
    HalfMma::step(sum, rounded, right_remainder);
    HalfMma::step(sum, rounded, right);
  }
};

template <typename Shape>
class Preparer {
  using T = typename Shape::Element;
  using WarpMma = typename Shape::WarpMma;
  using HalfMma = Mma<WarpMma::kTier, __half>;  // for the inverse, which needs precision more than range
  static constexpr int kTokens = Shape::kTokens, kBlocks = Shape::kTokenBlocks, kKeySize = Shape::kKeySize;
  static constexpr int kGatesPerLane = kTokens / kWarpSize;
  using WideTile = SharedTile<kKeySize>;
  using SquareTile = SharedTile<kTokens>;

 public:
  static constexpr int kThreads = kBlocks * kWarpSize;

  struct Shared {
    struct Rows {
      uint16_t queries[kTokens][kKeySize], keys[kTokens][kKeySize];
    };
    struct Matrices {
      // Below the diagonal the blocks of -L, and on it the transposed inverses of those of I + L.
      uint16_t rounded[kTokens][kTokens], remainder[kTokens][kTokens];
      float diagonal[kTokens][20];  // the diagonal blocks of L, padded against bank conflicts
      char records[kTokens][Shape::kRecordBytes];
    };
    union {
      Rows rows;
      Matrices matrices;
    };
    float query_scale[kTokens], key_scale[kTokens];
    float log2_decay[kTokens], beta[kTokens];  // log2_decay is G, in base 2
  };

  EX_DEVICE Preparer(const DeltaRuleParams& p, const ChunkScratch& scratch, Shared& shared, const Span& span)
      : p_(p),
        scratch_(scratch),
        shared_(shared),
        begin_(span.begin),
        count_(min(span.length(), kTokens)),
        warp_(warp_index()) {}

  // A block that starts a little later takes the rows that lie `lead` before these.
  EX_DEVICE void run(int key_head, int lead) {
    const int group = p_.value_heads / p_.key_heads, end = (key_head + 1) * group;
    if (warp_ == 0) fetch_gates(key_head * group);
    load_rows(key_head);
    prefetch_rows(key_head, begin_ - lead);
    __syncthreads();
    multiply();
#pragma unroll 1
    for (int head = key_head * group; head < end; ++head) {
      warp_ = warp_index();  // anew, or the compiler would keep every address of the loop in a register, and spill
      if (warp_ == 0) publish_gates();
      __syncthreads();
      if (warp_ == 0 && head + 1 < end) fetch_gates(head + 1);
      weigh();
      __syncwarp();
      invert_diagonal_block();
      __syncthreads();
      solve_blocks_below();
      __syncwarp();
      store_records(head);
      __syncthreads();
    }
  }

 private:
  EX_DEVICE void fetch_gates(int head) {
#pragma unroll
    for (int i = 0; i < kGatesPerLane; ++i) {
      const int row = lane_index() * kGatesPerLane + i;
      const int64_t token = begin_ + row;
      log_decay_[i] = row < count_ ? load_gate(p_.gates[kLogDecay], token, head) : 0.0f;
      beta_[i] = row < count_ ? load_gate(p_.gates[kBeta], token, head) : 0.0f;
    }
  }

  EX_DEVICE void publish_gates() {
    float running[kGatesPerLane], sum = 0;
#pragma unroll
    for (int i = 0; i < kGatesPerLane; ++i) {
      const float own = log_decay_[i] * kLog2E;
      running[i] = sum += own < kLowestLog2Decay ? kLowestLog2Decay : own;  // fmaxf would hide a NaN
    }
    const float before = warp_inclusive_sum(sum) - sum;
#pragma unroll
    for (int i = 0; i < kGatesPerLane; ++i) {
      shared_.log2_decay[lane_index() * kGatesPerLane + i] = before + running[i];
      shared_.beta[lane_index() * kGatesPerLane + i] = beta_[i];
    }
  }

  EX_DEVICE WideTile queries() const { return {ptx::shared_address(shared_.rows.queries)}; }
  EX_DEVICE WideTile keys() const { return {ptx::shared_address(shared_.rows.keys)}; }

  template <int kLanes>
  EX_DEVICE float normalising_factor(const Vector<T, 8>& piece) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(piece[i], piece[i], sum);
    sum = warp_sum<kLanes>(sum);
    return p_.normalize ? rsqrtf(sum + kNormEpsilon) : 1.0f;
  }

  EX_DEVICE void load_rows(int key_head) {
    constexpr int kLanes = kKeySize / 8, kRowStep = kThreads / kLanes, kInFlight = 8;
    constexpr uint32_t kExponent = 0x7f800000, kOne = 0x3f800000;
    const int piece = threadIdx.x % kLanes;
    T* const scaled_keys =
        reinterpret_cast<T*>(scratch_.keys) + (int64_t{key_head} * p_.batch.tokens + begin_) * kKeySize + piece * 8;
#pragma unroll 1
    for (int first = threadIdx.x / kLanes; first < kTokens; first += kInFlight * kRowStep) {
      uint4 query[kInFlight], key[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int row = first + i * kRowStep;
        const bool valid = row < count_ && piece * 8 < p_.key_size;
        query[i] = ptx::load_streaming(p_.query.head<T>(begin_ + row, key_head, 0) + piece * 8, valid);
        key[i] = ptx::load_streaming(p_.key.head<T>(begin_ + row, key_head, 0) + piece * 8, valid);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int row = first + i * kRowStep;
        auto scaled = bit_cast<Vector<T, 8>>(key[i]);
        const float query_scale = normalising_factor<kLanes>(bit_cast<Vector<T, 8>>(query[i]));
        const uint32_t key_scale = __float_as_uint(normalising_factor<kLanes>(scaled));
        scaled.fill([&](int c) { return scaled[c] * __uint_as_float(key_scale & kExponent); });
        ptx::store_shared(queries().chunk(row, piece), query[i]);
        ptx::store_shared(keys().chunk(row, piece), bit_cast<uint4>(scaled));
        ptx::store_global(scaled_keys + row * kKeySize, bit_cast<uint4>(scaled), row < count_);
        if (piece == 0) {
          shared_.query_scale[row] = query_scale;
          shared_.key_scale[row] = __uint_as_float((key_scale & ~kExponent) | kOne);
        }
      }
    }
  }

  // Few blocks fit an SM, and each loads for a small part of its life, which alone would leave the memory idle.
  EX_DEVICE void prefetch_rows(int key_head, int first) const {
    const int token = first + static_cast<int>(threadIdx.x / 2);
    for (int column = threadIdx.x % 2 * 64; token >= 0 && token < begin_ && column < p_.key_size; column += 128) {
      ptx::prefetch_l2(p_.query.head<T>(token, key_head, 0) + column);
      ptx::prefetch_l2(p_.key.head<T>(token, key_head, 0) + column);
    }
  }

  EX_DEVICE void multiply() {
#pragma unroll 2
    for (int k = 0; k < kKeySize; k += 16) {
      const auto query = WarpMma::load_a(queries(), 16 * warp_, k), key = WarpMma::load_a(keys(), 16 * warp_, k);
#pragma unroll
      for (int n = 0; n < kBlocks; ++n) {
        if (n > warp_) break;
        const auto earlier = WarpMma::load_b(keys(), 16 * n, k);
        WarpMma::step(query_key_[n], query, earlier);
        WarpMma::step(key_key_[n], key, earlier);
      }
    }
  }

  EX_DEVICE SquareTile rounded() const { return {ptx::shared_address(shared_.matrices.rounded)}; }
  EX_DEVICE SquareTile remainder() const { return {ptx::shared_address(shared_.matrices.remainder)}; }
  EX_DEVICE uint32_t record(int row) const { return ptx::shared_address(shared_.matrices.records[row]); }

  EX_DEVICE void weigh() {
    float own_decay[2], query_scale[2], strength[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int row = 16 * warp_ + WarpMma::row(which);
      own_decay[which] = shared_.log2_decay[row];
      query_scale[which] = shared_.query_scale[row];
      strength[which] = shared_.beta[row] * shared_.key_scale[row];
    }
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      if (n > warp_) break;
#pragma unroll
      for (int half = 0; half < 8; half += 4) {
        const int column = 16 * n + WarpMma::column(half);
        const float2 decay = *reinterpret_cast<const float2*>(shared_.log2_decay + column);
        const float2 scale = *reinterpret_cast<const float2*>(shared_.key_scale + column);
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          const int row = 16 * warp_ + WarpMma::row(which), i = half + 2 * which;
          const float first = column <= row ? ptx::exp2_approx(own_decay[which] - decay.x) * scale.x : 0.0f;
          const float second = column < row ? ptx::exp2_approx(own_decay[which] - decay.y) * scale.y : 0.0f;
          ptx::store_shared(record(row) + 2 * column, pack_pair<T>(query_scale[which] * first * query_key_[n][i],
                                                                   query_scale[which] * second * query_key_[n][i + 1]));
          const float2 lower{strength[which] * first * key_key_[n][i], strength[which] * second * key_key_[n][i + 1]};
          if (n == warp_) {
            *reinterpret_cast<float2*>(&shared_.matrices.diagonal[row][WarpMma::column(half)]) = lower;
          } else {
            const SplitPair pair = split_pair<__half>(-lower.x, -lower.y);
            ptx::store_shared(rounded().chunk(row, 2 * n + half / 4) + 2 * WarpMma::column(0), pair.rounded);
            ptx::store_shared(remainder().chunk(row, 2 * n + half / 4) + 2 * WarpMma::column(0), pair.remainder);
          }
        }
      }
    }
  }

  // Lanes j and j + 16 both find column j. The first stores it for the blocks below, and the second in the record.
  EX_DEVICE void invert_diagonal_block() {
    const int row = 16 * warp_ + lane_index() % 16;
    float x[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      x[i] = i == lane_index() % 16 ? 1.0f : 0.0f;
#pragma unroll
      for (int j = 0; j < i; j += 4) {
        const auto lower =
            bit_cast<Vector<float, 4>>(*reinterpret_cast<const float4*>(&shared_.matrices.diagonal[16 * warp_ + i][j]));
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          if (j + c < i) x[i] -= lower[c] * x[j + c];
        }
      }
    }
    if (lane_index() < 16) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int piece = 2 * warp_ + half;
        store_split<__half>(rounded().chunk(row, piece), remainder().chunk(row, piece), x + 8 * half, 1.0f);
      }
      return;
    }
    const float beta = shared_.beta[row];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_split<T>(record(row) + Shape::kSolverOffset + (2 * warp_ + half) * 16,
                     record(row) + Shape::kRemainderOffset + half * 16, x + 8 * half, beta);
    }
    const float own = shared_.log2_decay[row], last = shared_.log2_decay[kTokens - 1];
    const float since_start = ptx::exp2_approx(own), key_scale = shared_.key_scale[row];
    const TokenFactors factors{since_start * key_scale, since_start * shared_.query_scale[row],
                               ptx::exp2_approx(last - own) * key_scale, ptx::exp2_approx(last)};
    ptx::store_shared(record(row) + Shape::kFactorsOffset, bit_cast<uint4>(factors));
  }

  // Block i of this warp's column of the inverse X is X[i][i] * sum over m < i of -L[i][m] * X[m]. Transposed, each
  // result is the left operand of the next products, and stays in registers.
  EX_DEVICE void solve_blocks_below() {
    using Operand = SplitOperand<HalfMma>;
    const int own = 16 * warp_;
    Operand solved[kBlocks] = {{HalfMma::load_a(rounded(), own, own), HalfMma::load_a(remainder(), own, own)}};
#pragma unroll
    for (int distance = 1; distance < kBlocks; ++distance) {
      const int corner = own + 16 * distance;
      if (corner >= kTokens) break;
      float sum[8] = {}, block[8] = {};
#pragma unroll
      for (int m = 0; m < distance; ++m) {
        solved[m].multiply(sum, HalfMma::load_b(rounded(), corner, own + 16 * m),
                           HalfMma::load_b(remainder(), corner, own + 16 * m));
      }
      Operand::of(sum).multiply(block, HalfMma::load_b_n_major(rounded(), corner, corner),
                                HalfMma::load_b_n_major(remainder(), corner, corner));
      solved[distance] = Operand::of(block);
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const int row = own + HalfMma::row(i / 2 % 2);
        const float beta = shared_.beta[row];
        ptx::store_shared(record(row) + Shape::kSolverOffset + 2 * (corner + HalfMma::column(i)),
                          pack_pair<T>(block[i] * beta, block[i + 1] * beta));
      }
    }
  }

  EX_DEVICE void store_records(int head) {
    const int first = 16 * warp_, bytes = min(count_ - first, 16) * Shape::kRecordBytes;
    char* const target = scratch_.records + (int64_t{head} * p_.batch.tokens + begin_ + first) * Shape::kRecordBytes;
#pragma unroll
    for (int turn = 0; turn < ceil_div(Shape::kRecordBytes, kWarpSize); ++turn) {
      const int offset = (turn * kWarpSize + lane_index()) * 16;
      if (offset < bytes) ptx::store_global(target + offset, ptx::load_shared(record(first) + offset), true);
    }
  }

  const DeltaRuleParams& p_;
  const ChunkScratch& scratch_;
  Shared& shared_;
  const int begin_, count_;
  int warp_;
  float log_decay_[kGatesPerLane], beta_[kGatesPerLane];  // of the next head, in warp 0
  float query_key_[kBlocks][8] = {}, key_key_[kBlocks][8] = {};
};

template <typename Shape>
__global__ void __launch_bounds__(Preparer<Shape>::kThreads, 3)
    delta_rule_prepare(const __grid_constant__ DeltaRuleParams p, const __grid_constant__ ChunkScratch scratch,
                       int lead) {
  if constexpr (builds_tier(Shape::kTier)) {
    extern __shared__ __align__(128) char prepare_shared[];
    // Backwards, so that the chunks which the scan needs first are still in L2.
    const int work = gridDim.x - 1 - blockIdx.x;
    ptx::begin_kernel();
    if (blockIdx.x == 0 && warp_index() == 0) list_long_sequences(p.batch, scratch);
    const Span span = rest_from_tile<Shape::kTokens>(p.batch, work / p.key_heads);
    if (span.length() == 0 || !goes_in_chunks(span)) return;
    auto& shared = *reinterpret_cast<typename Preparer<Shape>::Shared*>(prepare_shared);
    Preparer<Shape>(p, scratch, shared, span).run(work % p.key_heads, lead);
  } else {
    __trap();
  }
}

}  // namespace ex::linear_attention
