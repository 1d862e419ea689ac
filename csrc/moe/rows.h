// The steps of the expert layer that only move or mix rows. Rows are dense; outputs are contiguous.
#pragma once

#include "gemm/gemm.h"

namespace ex {

struct RowMap {
  DType dtype;
  const void* in;
  int64_t in_stride;
  void* out;
  int64_t out_rows;
  int64_t width;  // of the output
};

// Row p is in[sorted_slots[p] / topk], or zero for a slot out of range.
void expand_rows(const RowMap& map, IndexView sorted_slots, int topk, const Stream& stream);

// The same for aligned 16-bit rows, but a row with a negative slot is left alone and costs next to nothing.
void copy_sorted_rows(const RowMap& map, const int* sorted_slots, int topk, const Stream& stream);

// Each input row is `width` gate values, then as many up values.
void gate_rows(const RowMap& map, const Gating& gating, const Stream& stream);

// Row t is the sum over token t's slots. Everything but `topk` is optional, and indexed by slot.
struct Combination {
  int topk;
  FloatView weights;
  IndexView slot_rows;  // where a slot's input row is; a slot with a row out of range is skipped
  IndexView ids;        // a slot with an id outside [0, experts) is skipped
  int experts = 0;
};

void combine_rows(const RowMap& map, const Combination& combination, const Stream& stream);

}  // namespace ex
