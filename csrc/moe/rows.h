// The steps of the expert layer that only move or mix rows. Rows are dense; outputs are contiguous.
#pragma once

#include "activation/gating.h"
#include "runtime/device.h"

namespace ex {

struct RowMap {
  DType dtype;
  const void* in;
  int64_t in_stride;
  void* out;
  int64_t out_rows;
  int64_t width;  // of the output
};

// Under expert parallelism most sorted rows are unused, and leaving them alone costs next to nothing.
enum class UnusedRows { kZeroed, kLeftAlone };

// Row p is in[sorted_slots[p] / topk]. It is unused if its slot is out of range.
void expand_rows(RowMap map, IndexView sorted_slots, int topk, UnusedRows unused, const Stream& stream);

// Each input row is `width` gate values, then as many up values.
void gate_rows(const RowMap& map, const Gating& gating, const Stream& stream);

// Of float16 rows in whole chunks, divides the escaped ones by kShrink (activation/overflow.cuh), and multiplies their
// weights by it. The kernel behind it may start while the one ahead of it still runs.
void shrink_rows(void* rows, int count, int width, const uint8_t* escaped, float* weights, const Stream& stream);

// Row t is the sum over token t's slots. Everything but `topk` is optional, and indexed by slot.
struct Combination {
  int topk;
  FloatView weights;
  IndexView slot_rows;  // where a slot's input row is; a slot with a row out of range is skipped
  IndexView ids;        // a slot with an id outside [0, experts) is skipped
  int experts = 0;

  // A slot also adds its expert's row of these, times its own weight. The rows are laid out like the input's.
  struct {
    const void* rows = nullptr;
    int64_t stride = 0;
    FloatView weights;
  } bias;
};

void combine_rows(const RowMap& map, const Combination& combination, const Stream& stream);

}  // namespace ex
