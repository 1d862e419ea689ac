// The steps of the expert layer that move or mix rows. Inputs are matrices with dense rows, and outputs contiguous.
#include "moe/rows.h"

#include "portable/entry.h"

namespace ex::portable {
namespace {

RowMap map_of(TensorView out, TensorView rows) {
  return {rows.dtype(), rows.data(), rows.stride(0), out.data(), out.wide_size(0), out.wide_size(1)};
}

void expand_slots(const Launch& call, TensorView out, TensorView rows, TensorView sorted_slots, int topk) {
  expand_rows(map_of(out, rows), sorted_slots.indices(), topk, UnusedRows::kZeroed, call.stream);
}

void gate_halves(const Launch& call, TensorView out, TensorView rows, int gating) {
  gate_rows(map_of(out, rows), {static_cast<Gating::Kind>(gating)}, call.stream);
}

// `weights` is a vector.
void combine_slots(const Launch& call, TensorView out, TensorView rows, int topk, TensorView weights,
                   TensorView slot_rows) {
  combine_rows(map_of(out, rows), {topk, weights.floats(), slot_rows.indices()}, call.stream);
}

}  // namespace

EX_PORTABLE_ENTRY(expand_slots)
EX_PORTABLE_ENTRY(gate_halves)
EX_PORTABLE_ENTRY(combine_slots)

}  // namespace ex::portable
