// A block takes some heads of one token: the queries', then the keys', then the values', which only go to the cache.
// A lane holds whole pairs, so the lanes of a head exchange nothing but the norm's sum.
#include <algorithm>

#include "core/any_floats.cuh"
#include "fused/rotary_cache.h"
#include "kv_cache/store.cuh"
#include "ptx/arch.cuh"
#include "runtime/launch.cuh"

namespace ex {
namespace {

using Heads = RotaryCacheParams::Heads;

constexpr int kHeadThreads = 128;
constexpr int kPairs = AnyFloats::kSize;  // of a lane, in two pieces of as many elements
constexpr int kHeadsInTurn = 4;           // of a lane in a large grid, which share its weights, angles and addresses
constexpr int kLargeGridThreadsPerSm = 2048;
static_assert(RotaryCacheParams::kMaxHeadSize <= 2 * kPairs * kWarpSize);

// The token's entry of the positions or the slots. Its words are loaded apart from their use, so that no load waits.
class TokenIndex {
 public:
  EX_DEVICE explicit TokenIndex(const IndexView& view)
      : entry_(static_cast<const uint32_t*>(view.shifted(blockIdx.x * view.stride).data)), wide_(view.wide) {}

  EX_DEVICE const uint32_t* address() const { return entry_; }

  EX_DEVICE void load() {
    low_ = entry_[0];
    if (wide_) high_ = entry_[1];
  }

  EX_DEVICE bool is_below(int limit) const { return high_ == 0 && low_ < static_cast<uint32_t>(limit); }
  EX_DEVICE int value() const { return low_; }

 private:
  const uint32_t* entry_;
  bool wide_;
  uint32_t low_ = ~0u, high_ = 0;
};

// In elements, from the same head's row in slot 0.
EX_DEVICE int64_t slot_offset(const HeadsView& cache, const Divisor& block_size, int slot) {
  return block_size.quotient(slot) * cache.outer_stride + block_size.remainder(slot) * cache.inner_stride;
}

EX_DEVICE void turn(float& x, float& y, float cos, float sin) {
  const float turned_x = fmaf(x, cos, -y * sin);
  y = fmaf(y, cos, x * sin);
  x = turned_x;
}

// Over the lanes of one head. All lanes of the warp call it.
EX_DEVICE float sum_of_squares(const float (&values)[2 * kPairs], int lanes) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kPairs; ++i) sums[i % 2] = fmaf(values[i], values[i], sums[i % 2]);
  float sum = sums[0] + sums[1];
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) sum += shuffle_xor(sum, distance);
  return sum;
}

struct Teams {
  int lane_bits;  // a team has 2^lane_bits lanes
  int heads;      // that a team takes in turn, all of one kind
  int of_queries, of_keys;
  bool prefetches;
};

// For aligned heads whose pieces turn whole or not at all. Addresses are worked out before the wait. After it all loads
// leave together, except the angles, which need the position.
template <typename T>
__global__ void __launch_bounds__(kHeadThreads, 1)
    prepare_aligned_heads(const EX_GRID_CONSTANT RotaryCacheParams p, const Teams teams) {
  const int thread = blockIdx.y * blockDim.x + threadIdx.x, lanes = 1 << teams.lane_bits;
  const int team = thread >> teams.lane_bits, first_pair = (thread & (lanes - 1)) * kPairs;
  const int kind = (team >= teams.of_queries) + (team >= teams.of_queries + teams.of_keys);
  const Heads& heads = p.heads[kind];
  const int head = (team - (kind > 0) * teams.of_queries - (kind > 1) * teams.of_keys) * teams.heads;
  const bool has_angles = first_pair < heads.pairs, in_halves = has_angles && p.neox;
  const int column = in_halves ? first_pair : 2 * first_pair, second = in_halves ? heads.pairs : kPairs;
  const bool has_second = column + second < heads.size, normalises = heads.weight && column < heads.size;
  int heads_left = column < heads.size ? min(heads.count - head, teams.heads) : 0;

  T* row = heads.rows.head<T>(blockIdx.x, head, 0) + column;
  const FloatView weights{AnyFloats::address(heads.weight, column), 1, heads.weight.dtype};
  const FloatView angles{AnyFloats::address(p.cos_sin, first_pair), 1, p.cos_sin.dtype};
  TokenIndex position(p.positions), slot(p.slots);
  const bool has_cache = heads.cache.data != nullptr;
  // A decode step's weights have pushed these out of L2 since the last layer. The position may still be unwritten: that
  // costs at most a useless prefetch, and it is read again after the wait.
  if (EX_TIER == 90 && teams.prefetches) {
    if (has_cache) ptx::prefetch_l2(slot.address());
    if (normalises) ptx::prefetch_l2(weights.data);
    if (normalises && has_second) ptx::prefetch_l2(AnyFloats::address(weights, second));
    const uint32_t early = *static_cast<const volatile uint32_t*>(position.address());
    if (has_angles && early < static_cast<uint32_t>(p.cos_sin_rows)) {
      ptx::prefetch_l2(AnyFloats::address(angles, early * p.cos_sin_row_stride));
      ptx::prefetch_l2(AnyFloats::address(angles, early * p.cos_sin_row_stride + heads.pairs));
    }
  }
  converge_warp();
  ptx::begin_kernel();

  Vector<T, kPairs> next[2];
  const auto load_head = [&](const T* source) {
    next[0].load(source);
    if (has_second) next[1].load(source + second);
  };
  AnyFloats raw_weights[2], raw_cos, raw_sin;
  position.load();
  if (heads_left > 0) load_head(row);
  if (has_cache) slot.load();
  if (normalises) raw_weights[0].load(weights, 0);
  if (normalises && has_second) raw_weights[1].load(weights, second);
  const bool turns = has_angles && position.is_below(p.cos_sin_rows);
  if (turns) {
    raw_cos.load(angles, position.value() * p.cos_sin_row_stride);
    raw_sin.load(angles, position.value() * p.cos_sin_row_stride + heads.pairs);
  }
  const bool caches = slot.is_below(p.capacity);
  int64_t in_cache =
      slot_offset(heads.cache, p.block_size, caches ? slot.value() : 0) + head * heads.cache.head_stride + column;
  float weight[2][kPairs], cos[kPairs], sin[kPairs];
  raw_weights[0].unpack(weights.dtype, weight[0]);
  raw_weights[1].unpack(weights.dtype, weight[1]);
#pragma unroll
  for (int i = 0; i < 2 * kPairs; ++i) weight[i / kPairs][i % kPairs] += p.weight_offset;
  raw_cos.unpack(angles.dtype, cos);
  raw_sin.unpack(angles.dtype, sin);

#pragma unroll 1
  for (int step = 0; step < teams.heads; ++step, --heads_left) {
    Vector<T, kPairs> pieces[2] = {next[0], next[1]};
    if (heads_left > 1) load_head(row + heads.rows.head_stride);
    float values[2 * kPairs];
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) values[i] = pieces[i / kPairs][i % kPairs];
    if (p.normalises) {
      const float factor = rsqrtf(fmaf(sum_of_squares(values, lanes), p.inverse_size, p.eps));
      if (normalises) {
#pragma unroll
        for (int i = 0; i < 2 * kPairs; ++i) values[i] = values[i] * factor * weight[i / kPairs][i % kPairs];
      }
    }
    if (turns && p.neox) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) turn(values[i], values[i + kPairs], cos[i], sin[i]);
    } else if (turns) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) turn(values[2 * i], values[2 * i + 1], cos[i], sin[i]);
    }
    const auto store_head = [&](auto* target) {
      store_piece(pieces[0], heads.scale, target);
      if (has_second) store_piece(pieces[1], heads.scale, target + second);
    };
    if (heads_left > 0 && (turns || normalises)) {
      pieces[0].fill([&](int i) { return values[i]; });
      pieces[1].fill([&](int i) { return values[i + kPairs]; });
      store_head(row);
    }
    if (heads_left > 0 && caches) {
      if (p.narrows) {
        store_head(static_cast<uint8_t*>(heads.cache.data) + in_cache);
      } else {
        store_head(static_cast<T*>(heads.cache.data) + in_cache);
      }
    }
    row += heads.rows.head_stride;
    in_cache += heads.cache.head_stride;
  }
}

// Any layout and size. A warp takes a head, and a lane one pair at a time: two neighbours, where nothing turns.
template <typename T>
EX_DEVICE void prepare_head(const RotaryCacheParams& p, const Heads& heads, int head) {
  TokenIndex position(p.positions), slot(p.slots);
  position.load();
  if (heads.cache.data) slot.load();
  T* const row = heads.rows.head<T>(blockIdx.x, head, 0);
  float factor = 1;
  if (heads.weight) {
    float sum = 0;
    for (int column = lane_index(); column < heads.size; column += kWarpSize) {
      const float x = to_float(row[column * heads.rows.column_stride]);
      sum = fmaf(x, x, sum);
    }
    factor = rsqrtf(fmaf(warp_sum(sum), p.inverse_size, p.eps));
    converge_warp();  // other lanes are about to write what this one read; the sum has waited for those reads
  }
#pragma unroll 1
  for (int pair = lane_index(); 2 * pair < heads.size; pair += kWarpSize) {
    const bool in_halves = pair < heads.pairs && p.neox,
               turns = pair < heads.pairs && position.is_below(p.cos_sin_rows);
    const int columns[2] = {in_halves ? pair : 2 * pair, in_halves ? pair + heads.pairs : 2 * pair + 1};
    Vector<T, 1> pieces[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (columns[i] < heads.size) pieces[i].load(row + columns[i] * heads.rows.column_stride);
    }
    const int64_t angles = position.value() * p.cos_sin_row_stride;
    const float cos = turns ? load_float(p.cos_sin, angles, pair) : 1;
    const float sin = turns ? load_float(p.cos_sin, angles, pair + heads.pairs) : 0;
    float values[2] = {pieces[0][0], pieces[1][0]};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!heads.weight || columns[i] >= heads.size) continue;
      values[i] = values[i] * factor * (load_float(heads.weight, columns[i]) + p.weight_offset);
    }
    if (turns) turn(values[0], values[1], cos, sin);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (columns[i] >= heads.size) continue;
      if (turns || heads.weight) {
        pieces[i].fill([&](int) { return values[i]; });
        pieces[i].store(row + columns[i] * heads.rows.column_stride);
      }
      if (!slot.is_below(p.capacity)) continue;
      const int64_t in_cache = slot_offset(heads.cache, p.block_size, slot.value()) + head * heads.cache.head_stride +
                               columns[i] * heads.cache.column_stride;
      if (p.narrows) {
        store_piece(pieces[i], heads.scale, static_cast<uint8_t*>(heads.cache.data) + in_cache);
      } else {
        store_piece(pieces[i], heads.scale, static_cast<T*>(heads.cache.data) + in_cache);
      }
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kHeadThreads, 1) prepare_any_heads(const EX_GRID_CONSTANT RotaryCacheParams p) {
  constexpr int kWarps = kHeadThreads / kWarpSize;
  const int queries = p.heads[p.kQuery].count, keys = p.heads[p.kKey].count;
  ptx::begin_kernel();
  for (int head = blockIdx.y * kWarps + warp_index(); head < p.head_count(); head += gridDim.y * kWarps) {
    const int kind = (head >= queries) + (head >= queries + keys);
    prepare_head<T>(p, p.heads[kind], head - (kind > 0) * queries - (kind > 1) * keys);
  }
}

template <typename T>
void launch_aligned(const RotaryCacheParams& p, const Stream& stream) {
  Teams teams{};
  while (2 * kPairs << teams.lane_bits < p.heads[p.kQuery].size) ++teams.lane_bits;
  const int64_t threads_per_sm = (int64_t{p.tokens} * p.head_count() << teams.lane_bits) / stream.device.sm_count;
  teams.heads = threads_per_sm >= kLargeGridThreadsPerSm ? kHeadsInTurn : 1;
  teams.of_queries = ceil_div(p.heads[p.kQuery].count, teams.heads);
  teams.of_keys = ceil_div(p.heads[p.kKey].count, teams.heads);
  // In a larger grid, prefetches only delay the loads of the blocks that run.
  teams.prefetches = stream.device.dependent_launch && threads_per_sm <= kHeadThreads;
  const int of_values = ceil_div(p.heads[p.kValue].count, teams.heads);
  const int threads = (teams.of_queries + teams.of_keys + of_values) << teams.lane_bits;
  const int blocks = ceil_div(threads, kHeadThreads);
  const LaunchShape shape{dim3(p.tokens, blocks), dim3(round_up(ceil_div(threads, blocks), kWarpSize))};
  launch(prepare_aligned_heads<T>, shape, stream, p, teams);
}

}  // namespace

void launch_rotary_and_cache(const RotaryCacheParams& p, const Stream& stream) {
  if (p.tokens == 0 || p.head_count() == 0) return;
  const Heads& query = p.heads[p.kQuery];
  dispatch_float(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (p.aligned && (query.size | query.pairs | p.heads[p.kValue].size) % kPairs == 0) {
      return launch_aligned<T>(p, stream);
    }
    const int blocks = std::min(ceil_div(p.head_count(), kHeadThreads / kWarpSize), 0xffff);
    launch(prepare_any_heads<T>, {dim3(p.tokens, blocks), dim3(kHeadThreads)}, stream, p);
  });
}

}  // namespace ex
