// Decode for multi-head latent attention. All heads share one cached row for each token: the whole row is the key,
// and its first `rank` numbers are the value.
#pragma once

#include "attention/attention.h"

namespace ex::latent {

constexpr int kMaxRank = 512, kMaxRotary = 64;
constexpr int kMaxSequences = 1 << 22, kMaxHeads = 1 << 16;

// [outer, rows, columns] of 16-bit values, whose rows are dense and 16-byte aligned. Strides are in bytes.
struct RowsView {
  char* data = nullptr;
  int64_t outer_stride = 0;
  int64_t row_stride = 0;

  EX_HOST_DEVICE char* row(int64_t outer, int64_t index) const {
    return data + outer * outer_stride + index * row_stride;
  }
};

struct Params {
  DType dtype;
  RowsView query, out;  // by sequence and head
  RowsView cache;       // by page and token
  attention::PageTable pages;
  IndexView lengths;
  int sequences, heads;
  int width, rank;  // of a key, and of a value
  int max_keys;     // lengths are clamped to this
  float factor;     // the scale, times log2(e)
};

// There is at least one sequence and head.
void run(const Params& params, const Stream& stream, const attention::Allocate& allocate);

}  // namespace ex::latent
