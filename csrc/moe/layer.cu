// The launches of the fused layer, and the scratch between them.
#include "moe/layer.h"
#include "moe/rows.h"

namespace ex {
namespace {

bool decodes(const LayerParams& p) { return p.tokens <= kMaxDecodeTokens && p.slots() <= kMaxDecodeSlots; }

struct Scratch {
  uint16_t *inner, *outputs;
  int *ids, *sorted_slots, *sorted_tokens, *sizes, *starts, *sort;
  float *weights, *sorted_weights;
  int2* tile_counters;
  uint8_t* escaped_rows = nullptr;
  int64_t bytes = 0;

  Scratch(const LayerParams& p, void* base) {
    const auto take = [&](auto*& pointer, int64_t count) {
      pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(reinterpret_cast<uintptr_t>(base) + bytes);
      bytes += round_up(count * static_cast<int64_t>(sizeof(*pointer)), 256);
    };
    const int64_t slots = p.slots();
    take(inner, slots * p.down.size_k);
    take(outputs, slots * p.out_stride);
    take(ids, p.ids ? 0 : slots);
    take(weights, p.ids ? 0 : slots);
    take(sorted_slots, slots);
    take(sorted_tokens, slots);
    take(sorted_weights, slots);
    if (may_overflow(p)) take(escaped_rows, slots);
    take(sizes, p.experts);
    take(starts, p.experts + 1);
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
  sort.starts = scratch.starts;
  sort.topk = p.topk;
  sort.slot_weights = p.ids ? p.weights : FloatView{scratch.weights};
  sort.sorted_tokens = scratch.sorted_tokens;
  sort.sorted_weights = scratch.sorted_weights;
  sort.tile_counters = scratch.tile_counters;
  sort.escaped_rows = scratch.escaped_rows;
  sort_layer_slots(sort, stream);
}

void multiply_gate_and_up(const LayerParams& p, const Scratch& scratch, const Stream& stream) {
  GemmParams gemm{p.dtype,         p.gate_up,    p.experts,       p.slots(),
                  {scratch.sizes}, p.hidden,     p.hidden_stride, scratch.sorted_tokens,
                  scratch.inner,   p.down.size_k};
  gemm.group_starts = scratch.starts;
  gemm.tile_counter = &scratch.tile_counters->x;
  gemm.escaped_rows = scratch.escaped_rows;
  if (repays_copying_rows(problem_of(gemm), stream.device)) {
    // `outputs` has the same shape, and is free until the second GEMM.
    expand_rows({p.dtype, p.hidden, p.hidden_stride, scratch.outputs, p.slots(), p.out_stride}, {scratch.sorted_slots},
                p.topk, UnusedRows::kLeftAlone, stream);
    gemm.x = scratch.outputs;
    gemm.x_stride = p.out_stride;
    gemm.source_rows = nullptr;
  }
  run_gemm(gemm, plan_gemm(problem_of(gemm), stream.device), stream);
  if (!scratch.escaped_rows) return;
  shrink_rows(scratch.inner, p.slots(), p.down.size_k, scratch.escaped_rows, scratch.sorted_weights, stream);
}

// The bias is added with the sum over the slots, because a shrunk row's weight no longer suits it.
void multiply_down(const LayerParams& p, const Scratch& scratch, const Stream& stream) {
  GemmParams gemm{
      p.dtype,       p.down,  p.experts,       p.slots(),    {scratch.sizes},        scratch.inner,
      p.down.size_k, nullptr, scratch.outputs, p.out_stride, {scratch.sorted_slots}, scratch.sorted_weights};
  gemm.projection.bias = {};
  gemm.weights_ready = true;
  gemm.group_starts = scratch.starts;
  gemm.tile_counter = &scratch.tile_counters->y;
  run_gemm(gemm, plan_gemm(problem_of(gemm), stream.device), stream);
}

}  // namespace

int64_t layer_scratch_bytes(const LayerParams& p) {
  return decodes(p) ? decode_scratch_bytes(p) : Scratch(p, nullptr).bytes;
}

void expert_layer(const LayerParams& p, void* memory, const Stream& stream) {
  if (decodes(p)) return decode_expert_layer(p, memory, stream);
  const Scratch scratch(p, memory);
  sort_by_expert(p, scratch, stream);
  multiply_gate_and_up(p, scratch, stream);
  multiply_down(p, scratch, stream);
  const IndexView ids = p.ids || !p.down.bias.data ? p.ids : IndexView{scratch.ids};  // the router's are all in range
  const FloatView weights = p.ids ? p.weights : FloatView{scratch.weights};
  combine_rows({p.dtype, scratch.outputs, p.out_stride, p.out, p.tokens, p.out_stride},
               {p.topk, {}, {}, ids, p.experts, {p.down.bias.data, p.down.bias.group_stride, weights}}, stream);
}

}  // namespace ex
