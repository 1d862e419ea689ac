// The launches of the fused layer, and the scratch between them.
#include "moe/layer.h"
#include "moe/rows.h"

namespace ex {
namespace {

// Hopper's sorted kernel unpacks 4-bit weights faster. That repays the sort if they are many, and fill the SMs.
bool repays_sorting(const LayerParams& p, const Device& device) {
  if (!p.down.int4 || device.tier != Tier::kSm90) return false;
  const int64_t columns = int64_t{std::min(p.slots(), p.experts)} * p.down.columns;
  return columns >= 192 * device.sm_count && columns * p.down.size_k * 3 / 2 >= 96 << 20;
}

bool decodes(const LayerParams& p, const Device& device) {
  return p.tokens <= kMaxDecodeTokens && p.slots() <= kMaxDecodeSlots && !repays_sorting(p, device);
}

struct Scratch {
  uint16_t *inner, *outputs = nullptr;
  int *ids, *sorted_slots, *sorted_tokens, *sizes, *sort;
  float *weights, *sorted_weights;
  int2* tile_counters;
  int64_t bytes = 0;

  Scratch(const LayerParams& p, const Device& device, void* base) {
    const auto take = [&](auto*& pointer, int64_t count) {
      pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(reinterpret_cast<uintptr_t>(base) + bytes);
      bytes += round_up(count * static_cast<int64_t>(sizeof(*pointer)), 256);
    };
    const int64_t slots = p.slots();
    take(inner, slots * p.down.size_k);
    if (decodes(p, device)) return;
    take(outputs, slots * p.out_stride);
    take(ids, p.ids ? 0 : slots);
    take(weights, p.ids ? 0 : slots);
    take(sorted_slots, slots);
    take(sorted_tokens, slots);
    take(sorted_weights, slots);
    take(sizes, p.experts);
    take(tile_counters, 1);
    take(sort, sort_scratch_ints(slots, p.experts));
  }
};

void sort_by_expert(const LayerParams& p, const Scratch& scratch, const Stream& stream) {
  if (!p.ids) topk_softmax({p.router, p.tokens, p.experts, p.topk, scratch.weights, {scratch.ids}}, stream);
  SortParams sort{p.ids ? p.ids : IndexView{scratch.ids}, p.slots(), p.experts};
  sort.scratch = scratch.sort;
  sort.sorted_slots = {scratch.sorted_slots};
  sort.sorted_length = p.slots();
  sort.sizes = scratch.sizes;
  sort.topk = p.topk;
  sort.slot_weights = p.ids ? p.weights : FloatView{scratch.weights};
  sort.sorted_tokens = scratch.sorted_tokens;
  sort.sorted_weights = scratch.sorted_weights;
  sort.tile_counters = scratch.tile_counters;
  sort_slots(sort, stream);
}

void multiply_gate_and_up(const LayerParams& p, const Scratch& scratch, const Stream& stream) {
  GemmParams gemm{p.dtype,         p.gate_up,    p.experts,       p.slots(),
                  {scratch.sizes}, p.hidden,     p.hidden_stride, scratch.sorted_tokens,
                  scratch.inner,   p.down.size_k};
  gemm.tile_counter = &scratch.tile_counters->x;
  if (repays_copying_rows(gemm, stream.device)) {
    // `outputs` has the same shape, and is free until the second GEMM.
    expand_rows({p.dtype, p.hidden, p.hidden_stride, scratch.outputs, p.slots(), p.out_stride}, {scratch.sorted_slots},
                p.topk, UnusedRows::kLeftAlone, stream);
    gemm.x = scratch.outputs;
    gemm.x_stride = p.out_stride;
    gemm.source_rows = nullptr;
  }
  grouped_gemm(gemm, stream);
}

}  // namespace

int64_t layer_scratch_bytes(const LayerParams& p, const Device& device) { return Scratch(p, device, nullptr).bytes; }

void expert_layer(const LayerParams& p, void* memory, const Stream& stream) {
  const Scratch scratch(p, stream.device, memory);
  if (decodes(p, stream.device)) {
    return (p.down.int4 ? decode_int4_expert_layer : decode_expert_layer)(p, scratch.inner, stream);
  }
  sort_by_expert(p, scratch, stream);
  multiply_gate_and_up(p, scratch, stream);
  const IndexView sizes{scratch.sizes}, sorted_slots{scratch.sorted_slots};
  grouped_gemm({p.dtype, p.down, p.experts, p.slots(), sizes, scratch.inner, p.down.size_k, nullptr, scratch.outputs,
                p.out_stride, sorted_slots, scratch.sorted_weights, /*weights_ready=*/true, &scratch.tile_counters->y},
               stream);
  combine_rows({p.dtype, scratch.outputs, p.out_stride, p.out, p.tokens, p.out_stride},
               {p.topk, {}, {}, p.ids, p.experts}, stream);
}

}  // namespace ex
