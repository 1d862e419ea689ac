#include <algorithm>

#include "linear_attention/chunked/prepare.cuh"
#include "linear_attention/chunked/scan.cuh"

namespace ex::linear_attention {
namespace {

constexpr int kTunedKeySize = 128;
constexpr int kPrefetchBlocksPerSm = 1;  // how far ahead `prepare` brings queries and keys into L2

// Calls body(ChunkShape{}).
template <typename Body>
void dispatch_shape(const DeltaRuleParams& p, const Device& device, Body&& body) {
  dispatch_mma(device, p.dtype, [&](auto mma) {
    using T = typename decltype(mma)::Element;
    constexpr int kTier = decltype(mma)::kTier;
    if (p.key_size > kTunedKeySize) return body(ChunkShape<kTier, T, kMaxHeadSize>{});
    if constexpr (kTier == 80) {
      if (device.tier == Tier::kSm90) return body(ChunkShape<90, T, kTunedKeySize>{});
    }
    body(ChunkShape<kTier, T, kTunedKeySize>{});
  });
}

// Byte offsets in the scratch, which begins with the counter.
template <typename Shape>
struct ScratchPlan {
  explicit ScratchPlan(const DeltaRuleParams& p)
      : max_sequences(std::min(p.batch.count, p.batch.tokens / (kMaxRecurrentTokens + 1))),
        keys(round_up(kSequences + max_sequences * sizeof(Span), 256)),
        records(keys + int64_t{p.key_heads} * p.batch.tokens * Shape::kKeySize * sizeof(typename Shape::Element)),
        bytes(records + int64_t{p.value_heads} * p.batch.tokens * Shape::kRecordBytes) {}

  ChunkScratch in(char* base) const {
    return {reinterpret_cast<int*>(base), reinterpret_cast<Span*>(base + kSequences), base + keys, base + records,
            max_sequences};
  }

  static constexpr int kSequences = sizeof(Span);
  const int max_sequences;
  const int64_t keys, records, bytes;
};

}  // namespace

int64_t chunked_scratch_bytes(const DeltaRuleParams& p, const Device& device) {
  int64_t bytes = 0;
  dispatch_shape(p, device, [&](auto shape) { bytes = ScratchPlan<decltype(shape)>(p).bytes; });
  return bytes;
}

void launch_chunked(const DeltaRuleParams& p, void* memory, const Stream& stream) {
  const Device& device = stream.device;
  dispatch_shape(p, device, [&](auto shape) {
    using Shape = decltype(shape);
    using Scan = ScanShape<Shape>;
    constexpr int kPrepareBytes = sizeof(typename Preparer<Shape>::Shared);
    static_assert(std::max(kPrepareBytes, Scan::kSharedBytes) <= kMaxSharedBytes<Shape::kTier>,
                  "too large for this tier's shared memory");
    const ChunkScratch scratch = ScratchPlan<Shape>(p).in(static_cast<char*>(memory));
    const dim3 chunks(tile_count(p.batch, Shape::kTokens) * p.key_heads);
    const int lead = ceil_div(kPrefetchBlocksPerSm * device.sm_count, p.key_heads) * Shape::kTokens;
    launch(delta_rule_prepare<Shape>, {chunks, dim3(Preparer<Shape>::kThreads), kPrepareBytes}, stream, p, scratch,
           lead);

    const int works = scratch.max_sequences * p.value_heads * ceil_div(p.value_size, kScanColumns);
    const int per_sm = std::clamp(device.shared_bytes_per_sm / Scan::kSharedBytes, 1, 2);  // registers allow two
    const dim3 blocks(std::min(works, per_sm * device.sm_count));
    launch(delta_rule_scan<Shape>, {blocks, dim3(Scan::kThreads), Scan::kSharedBytes}, stream, p, scratch);
  });
}

}  // namespace ex::linear_attention
