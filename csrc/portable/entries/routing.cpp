// Routing, and the sorts of slots by expert. The sorts' ids are a vector.
#include "moe/routing/grouped_topk.h"
#include "portable/entry.h"

namespace ex::portable {
namespace {

Router router_of(TensorView logits, bool renormalize) { return {logits.floats(), logits.stride(0), renormalize}; }

IndexView contiguous_indices(TensorView tensor) { return {tensor.data(), 1, tensor.dtype() == DType::kInt64}; }

// The outputs are contiguous.
void route_by_softmax(const Launch& call, TensorView weights, TensorView ids, TensorView token_expert_indices,
                      TensorView logits, bool renormalize) {
  topk_softmax({router_of(logits, renormalize), logits.size(0), logits.size(1), ids.size(1), weights.data<float>(),
                contiguous_indices(ids), contiguous_indices(token_expert_indices)},
               call.stream);
}

void route_in_groups(const Launch& call, TensorView weights, TensorView ids, TensorView logits, int groups,
                     int kept_groups, bool renormalize, TensorView bias, float scale) {
  grouped_topk({router_of(logits, renormalize), bias.floats(), scale, logits.size(0), logits.size(1), ids.size(1),
                groups, kept_groups, weights.data<float>(), ids.data<int>()},
               call.stream);
}

SortParams sort_of(const Launch& call, TensorView ids, int experts, TensorView sorted_slots) {
  if (experts > kMaxTabledExperts) throw std::logic_error("too many experts for the sort");
  SortParams params{ids.indices(), ids.size(0), experts};
  params.scratch = call.scratch<int>(sort_scratch_ints(params.slots, experts) * sizeof(int));
  params.sorted_slots = sorted_slots.indices();
  params.sorted_length = sorted_slots.size(0);
  return params;
}

void sort_into_blocks(const Launch& call, TensorView ids, int experts, int block_size, TensorView sorted_slots,
                      TensorView block_experts, TensorView padded_total) {
  SortParams params = sort_of(call, ids, experts, sorted_slots);
  params.block_size = block_size;
  params.filler = params.slots;
  params.block_experts = block_experts.indices();
  params.block_experts_length = block_experts.size(0);
  params.padded_total = padded_total.indices();
  sort_slots(params, call.stream);
}

void sort_into_groups(const Launch& call, TensorView ids, TensorView slot_rows, TensorView sorted_slots,
                      TensorView sizes, TensorView ends) {
  SortParams params = sort_of(call, ids, sizes.size(0), sorted_slots);
  params.slot_rows = slot_rows.data<int>();
  params.sizes = sizes.data<int>();
  params.ends = ends.data<int64_t>();
  sort_slots(params, call.stream);
}

}  // namespace

EX_PORTABLE_ENTRY(route_by_softmax)
EX_PORTABLE_ENTRY(route_in_groups)
EX_PORTABLE_ENTRY(sort_into_blocks)
EX_PORTABLE_ENTRY(sort_into_groups)

}  // namespace ex::portable
