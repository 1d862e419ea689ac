// The gated delta rule token by token, in fp32. The columns of a state are independent, so a block holds 32 or 64 of
// them in registers: 8 rows by 4 columns in each thread.
//
// With S the state before a token, out = decay * (q @ S) + (q . k) * delta. So both products with S, and the norms,
// share one reduction over the rows, and a token costs one barrier.
#include "core/caching.cuh"
#include "core/vector.cuh"
#include "linear_attention/gates.cuh"
#include "linear_attention/sequences.cuh"
#include "runtime/launch.cuh"
#ifndef EX_PORTABLE
#include "ptx/sm90.cuh"
#endif

namespace ex::linear_attention {
namespace {

constexpr int kRows = 8, kColumns = 4;            // of one thread
constexpr int kNarrowLanes = 8, kWideLanes = 16;  // across a block's columns
constexpr int kMaxThreads = kMaxHeadSize / kRows * kNarrowLanes;
constexpr int kWideBlocksPerSm = 8;   // from so many on, longer runs of memory gain more than smaller blocks
constexpr int kEarlyBlocksPerSm = 6;  // about as many as can start while the kernel ahead still runs

struct alignas(16) Products {
  float key_state[kColumns], query_state[kColumns];
  float key_key, query_query, query_key;

  template <typename Combine>
  EX_DEVICE void combine(const Products& other, Combine&& with) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      key_state[c] = with(key_state[c], other.key_state[c]);
      query_state[c] = with(query_state[c], other.query_state[c]);
    }
    key_key = with(key_key, other.key_key);
    query_query = with(query_query, other.query_query);
    query_key = with(query_key, other.query_key);
  }
};

// Sums over the block's rows, in one order for both widths; every thread of a column gets the same bits. Two buffers
// spare a second barrier.
template <int kLanesAcross>
EX_DEVICE Products sum_over_rows(Products own, int turn) {
  __shared__ Products by_warp[2][kMaxThreads / kWarpSize][kLanesAcross];
#pragma unroll
  for (int distance = kLanesAcross; distance < kWarpSize; distance *= 2) {
    own.combine(own, [&](float x, float) { return x + shuffle_xor(x, distance); });
  }
  if (lane_index() < kLanesAcross) by_warp[turn % 2][threadIdx.x / kWarpSize][lane_index()] = own;
  __syncthreads();
  Products total{};
  const auto add = [](float x, float y) { return x + y; };
  constexpr int kUnroll = kWideLanes / kLanesAcross;  // two parts in flight; more would spill
#pragma unroll kUnroll
  for (int warp = 0; warp < blockDim.x / kWarpSize; warp += kLanesAcross / kNarrowLanes) {
    Products part = by_warp[turn % 2][warp][threadIdx.x % kLanesAcross];
    if constexpr (kLanesAcross == kWideLanes)
      part.combine(by_warp[turn % 2][warp + 1][threadIdx.x % kLanesAcross], add);
    total.combine(part, add);
  }
  return total;
}

// By a whole warp. Each input has a lane that loads it: in turn, each load would wait for the last.
EX_DEVICE TokenGates gates_of(const DeltaRuleParams& p, int token, int head) {
  const unsigned last = p.has_raw_gates() ? kDtBias : kBeta;
  const float own = load_gate(p.gates[ptx::fresh_thread_index() & last], token, head);
  const auto input = [&](GateInput which) { return shuffle(own, which); };
  if (!p.has_raw_gates()) return {input(kLogDecay), input(kBeta)};
  return activate_gates(input(kLogDecay), input(kBeta), input(kALog), input(kDtBias));
}

// The id may still be unwritten. That costs at most a useless prefetch, and it is read again after the wait.
EX_DEVICE void prefetch_state(const DeltaRuleParams& p) {
#if EX_TIER == 90
  if (threadIdx.x != 0) return;
  const IndexView id = p.batch.state_ids.shifted(blockIdx.z * p.batch.state_ids.stride);
  const unsigned slot = *static_cast<const volatile unsigned*>(id.data);
  // A head's blocks take whole rows each, which lie together.
  const int each = ceil_div(p.key_size, gridDim.x), rows = min(each, p.key_size - static_cast<int>(blockIdx.x) * each);
  if (slot >= p.batch.slots || rows <= 0) return;
  ptx::prefetch_bytes(p.state.head<float>(slot, blockIdx.y, blockIdx.x * each), rows * p.value_size * sizeof(float));
#endif
}

template <typename T, int kLanesAcross>
__global__ void __launch_bounds__(kMaxThreads, 3)
    delta_rule_recurrent(const EX_GRID_CONSTANT DeltaRuleParams p, int max_tokens, bool prefetches) {
  constexpr int kBlockColumns = kLanesAcross * kColumns;
  constexpr bool kOutgrowsL2 = kLanesAcross == kWideLanes;  // those blocks are for large batches
  const int head = blockIdx.y, key_head = head / (p.value_heads / p.key_heads);
  const int row = threadIdx.x / kLanesAcross * kRows;
  const int column = blockIdx.x * kBlockColumns + threadIdx.x % kLanesAcross * kColumns;
  const bool has_rows = row < p.key_size, has_columns = column < p.value_size;
  if (prefetches) prefetch_state(p);
  converge_warp();
  ptx::begin_kernel();

  const Span span = whole_sequence(p.batch, blockIdx.z);
  if (span.slot < 0) {
    for (int token = span.begin + row / kRows; token < span.end; token += blockDim.x / kLanesAcross) {
      if (has_columns) Vector<T, kColumns>().store(p.out.head<T>(token, head, 0) + column);
    }
    return;
  }
  if (span.length() == 0 || span.length() > max_tokens) return;

  // Worked out anew after the tokens, whose loop has no registers to keep it.
  const auto stored = [&] {
    const unsigned thread = ptx::fresh_thread_index();
    return p.state.head<float>(span.slot, head, thread / kLanesAcross * kRows) + blockIdx.x * kBlockColumns +
           thread % kLanesAcross * kColumns;
  };
  const float* const source = stored();
  using StateRow = Vector<float, kColumns>;
  StateRow state[kRows];  // read and written once, so not through L1
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const auto* const words = reinterpret_cast<const uint4*>(source + r * p.state.inner_stride);
    if (has_rows && has_columns)
      state[r] = bit_cast<StateRow>(kOutgrowsL2 ? load_evict_first(words) : load_past_l1(words));
  }

#pragma unroll 1
  for (int t = span.begin; t < span.end; ++t) {
    Vector<T, kRows> query, key;
    Vector<T, kColumns> value;
    if (has_rows) {
      query.load(p.query.head<T>(t, key_head, 0) + row);
      key.load(p.key.head<T>(t, key_head, 0) + row);
    }
    if (has_columns) value.load(p.value.head<T>(t, head, 0) + column);
    __shared__ TokenGates shared_gates[2];  // not in registers, which the reduction needs
    if (ptx::fresh_thread_index() < kWarpSize) {
      const TokenGates gates = gates_of(p, t, head);
      if (ptx::fresh_thread_index() == 0) shared_gates[t % 2] = gates;
    }

    Products own{};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      own.key_key += key[r] * key[r];
      own.query_query += query[r] * query[r];
      own.query_key += query[r] * key[r];
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        own.key_state[c] += key[r] * state[r][c];
        own.query_state[c] += query[r] * state[r][c];
      }
    }
    const Products sum = sum_over_rows<kLanesAcross>(own, t);
    const TokenGates gates = shared_gates[t % 2];
    const float decay = expf(gates.log_decay);
    const float key_scale = p.normalize ? rsqrtf(sum.key_key + kNormEpsilon) : 1.0f;
    const float query_scale = p.normalize ? rsqrtf(sum.query_query + kNormEpsilon) : 1.0f;
    float delta[kColumns];  // with the key's scale in it
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      delta[c] = key_scale * gates.beta * (value[c] - decay * key_scale * sum.key_state[c]);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) state[r].fill([&](int c) { return decay * state[r][c] + key[r] * delta[c]; });
    value.fill(
        [&](int c) { return p.scale * (query_scale * (decay * sum.query_state[c] + sum.query_key * delta[c])); });
    if (row == 0 && has_columns) {
      value.store(p.out.head<T>(t, head, 0) + blockIdx.x * kBlockColumns + ptx::fresh_thread_index() * kColumns);
    }
  }

  float* const target = stored();
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    auto* const words = reinterpret_cast<uint4*>(target + r * p.state.inner_stride);
    if (has_rows && has_columns) (kOutgrowsL2 ? store_evict_first : store_past_l1)(words, bit_cast<uint4>(state[r]));
  }
}

template <int kLanesAcross>
void launch_blocks(const DeltaRuleParams& p, int max_tokens, const Stream& stream) {
  const dim3 grid(ceil_div(p.value_size, kLanesAcross * kColumns), p.value_heads, p.batch.count);
  const dim3 block(round_up(p.key_size / kRows, kWarpSize / kNarrowLanes) * kLanesAcross);
  // In a larger grid, prefetches only delay the loads of the blocks that run.
  const bool prefetches = stream.device.dependent_launch && p.state.inner_stride == p.value_size &&
                          int64_t{grid.x} * grid.y * grid.z <= stream.device.sm_count * kEarlyBlocksPerSm;
  dispatch_half(p.dtype, [&](auto zero) {
    launch(delta_rule_recurrent<decltype(zero), kLanesAcross>, {grid, block}, stream, p, max_tokens, prefetches);
  });
}

}  // namespace

void launch_recurrent(const DeltaRuleParams& p, int max_tokens, const Stream& stream) {
  const int64_t wide_blocks = int64_t{p.value_size} / (kWideLanes * kColumns) * p.value_heads * p.batch.count;
  const bool fits_wide = p.value_size % (kWideLanes * kColumns) == 0 && p.key_size / kRows * kWideLanes <= kMaxThreads;
  if (fits_wide && wide_blocks >= kWideBlocksPerSm * stream.device.sm_count)
    return launch_blocks<kWideLanes>(p, max_tokens, stream);
  launch_blocks<kNarrowLanes>(p, max_tokens, stream);
}

}  // namespace ex::linear_attention
