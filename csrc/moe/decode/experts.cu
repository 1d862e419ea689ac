// The expert layer for a few tokens: the GEMV twice, without a sort. The first launch routes, and the second also sums
// over a token's experts.
#include "formats/dispatch.cuh"
#include "gemm/gemv/kernel.cuh"
#include "moe/decode/routing.cuh"
#include "ptx/sm90.cuh"

namespace ex {
namespace {

// What the first launch leaves for the second, ahead of the rows.
struct alignas(256) Handover {
  EntryTable table;
  uint8_t escaped[kMaxSms];  // by block
};

constexpr int kUpcomingBytes = 8 << 20;

// The second product's weights, codes and scales, of which L2 can take some while the GPU changes launches.
struct Upcoming {
  const uint8_t* data[2];
  int64_t expert_stride[2];
  int expert_bytes[2];
  int most_experts;
};

// Reads rows by token, and writes them by slot.
struct EntriesIn : WholeGrid {
  static constexpr GemvRole kRole = GemvRole::kExpertsIn;
  const EntryTable& table;

  EX_DEVICE int count() const { return table.entries; }
  EX_DEVICE int expert(int entry) const { return table.expert[entry]; }
  EX_DEVICE int x_row(int entry, int token) const { return table.slot[entry][token] >= 0 ? token : -1; }
  EX_DEVICE int out_row(int entry, int token) const { return table.slot[entry][token]; }
};

// The other way round. With escapes, the odd entries take them.
struct EntriesOut : WholeGrid {
  static constexpr GemvRole kRole = GemvRole::kExpertsOut;
  const EntryTable& table;
  int tokens, escapes;  // 0 or 1

  EX_DEVICE bool has_escapes() const { return escapes; }
  EX_DEVICE bool takes_escapes(int entry) const { return entry & escapes; }
  EX_DEVICE int count() const { return table.entries << escapes; }
  EX_DEVICE int expert(int entry) const { return table.expert[entry >> escapes]; }
  EX_DEVICE int x_row(int entry, int token) const { return table.slot[entry >> escapes][token]; }
  EX_DEVICE int out_row(int, int token) const { return token < tokens ? token : -1; }

  EX_DEVICE float weight(int entry, int token) const {
    return table.weight[entry >> escapes][token] * (takes_escapes(entry) ? kShrink : 1.0f);
  }
};

// A warp takes its block's share of one expert. The experts are spread over the entries, as the second product's warps
// are.
EX_DEVICE void prefetch(const Upcoming& next, const EntryTable& table) {
#if EX_TIER == 90
  const unsigned experts = min(table.entries, next.most_experts);
  if (!ptx::elect_lane()) return;
  for (unsigned i = threadIdx.x / 32; i < experts; i += blockDim.x / 32) {
    const int expert = table.expert[i * table.entries / experts];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int share = round_up(ceil_div(next.expert_bytes[j], gridDim.x), 128), first = blockIdx.x * share;
      if (first >= next.expert_bytes[j]) continue;
      ptx::prefetch_bytes(next.data[j] + expert * next.expert_stride[j] + first,
                          min(share, next.expert_bytes[j] - first));
    }
  }
#endif
}

template <typename Mma, typename F>
__global__ void __launch_bounds__(32 * gemv_max_warps(Mma::kTier), 1)
    experts_in_kernel(const __grid_constant__ GemvParams p, const __grid_constant__ LayerRouting layer,
                      const __grid_constant__ Upcoming next, Handover* handover) {
  if constexpr (builds_tier(Mma::kTier)) {
    __shared__ DecodeRouting routing;
    DecodeRouting::prefetch(layer);
    routing.clear();
    ptx::begin_kernel();
    if (threadIdx.x == 0) handover->escaped[blockIdx.x] = false;
    routing.build(layer, /*weighs=*/blockIdx.x == gridDim.x - 1);
    if (blockIdx.x == gridDim.x - 1) handover->table.copy_from(routing);
    const EntriesIn entries{{}, routing};
    if (Gemv<Mma, F, EntriesIn>(p, entries).run()) handover->escaped[blockIdx.x] = true;
    __syncwarp();
    if (next.most_experts) prefetch(next, routing);
  } else {
    __trap();
  }
}

template <typename Mma, typename F>
__global__ void __launch_bounds__(32 * gemv_max_warps(Mma::kTier), 1)
    experts_out_kernel(const __grid_constant__ GemvParams p, const Handover* handover, const int tokens,
                       const int blocks_ahead) {
  if constexpr (builds_tier(Mma::kTier)) {
    __shared__ EntryTable table;
    constexpr bool kMayEscape = kIsHalf<typename Mma::Element>;
    ptx::begin_kernel();
    bool escaped = false;
    // From the last thread down, so that these loads go beside the table's.
    for (int i = blockDim.x - 1 - threadIdx.x; kMayEscape && i < blocks_ahead; i += blockDim.x) {
      escaped |= handover->escaped[i];
    }
    table.copy_from(handover->table);
    const EntriesOut entries{{}, table, tokens, __syncthreads_or(escaped) && kMayEscape};
    Gemv<Mma, F, EntriesOut>(p, entries).run();
  } else {
    __trap();
  }
}

Upcoming upcoming(const Projection& w, int entries) {
  const FormatInfo format = info_of(w.format);
  const int64_t bytes = int64_t{w.columns} * w.size_k * format.bits / 8;
  const int64_t scale_bytes = int64_t{w.scaling.groups} * w.scaling.pitch * format.scale_bytes;
  const bool dense = 2 * w.columns * w.weights.column_stride == bytes;
  const int experts = kUpcomingBytes / (bytes + scale_bytes);
  if (!dense || experts == 0 || experts >= entries) return {};  // with less to read, bandwidth is not the limit
  return {{static_cast<const uint8_t*>(w.weights.data), static_cast<const uint8_t*>(w.scaling.scales)},
          {2 * w.weights.group_stride, scale_bytes},
          {static_cast<int>(bytes), static_cast<int>(scale_bytes)},
          experts};
}

}  // namespace

int64_t decode_scratch_bytes(const LayerParams& p) { return sizeof(Handover) + int64_t{2} * p.slots() * p.down.size_k; }

void decode_expert_layer(const LayerParams& p, void* scratch, const Stream& stream) {
  Handover* const handover = static_cast<Handover*>(scratch);
  void* const inner = handover + 1;
  const int entries = std::min(p.slots(), p.experts);
  const GemmPlan in = plan_gemv(problem_of(p.gate_up, p.tokens, entries, true, /*gathered=*/true), stream.device);
  const GemmPlan out = plan_gemv(problem_of(p.down, p.tokens, entries), stream.device);
  dispatch_mma(stream.device, p.dtype, [&](auto mma) {
    dispatch_format(p.gate_up.format, [&](auto format) {
      launch(experts_in_kernel<decltype(mma), decltype(format)>, gemv_shape(in), stream,
             GemvParams(p.gate_up, in, p.hidden, p.hidden_stride, inner, p.down.size_k),
             static_cast<const LayerRouting&>(p), upcoming(p.down, entries), handover);
    });
    dispatch_format(p.down.format, [&](auto format) {
      launch(experts_out_kernel<decltype(mma), decltype(format)>, gemv_shape(out), stream,
             GemvParams(p.down, out, inner, p.down.size_k, p.out, p.out_stride), handover, p.tokens, in.blocks);
    });
  });
}

}  // namespace ex
