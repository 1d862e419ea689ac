// The choice of each row's next token.
#pragma once

#include "runtime/device.h"

namespace ex {

constexpr int kTokenIdBits = 22;
constexpr int kMaxVocabulary = 1 << kTokenIdBits;

struct SampleParams {
  FloatView logits;  // its first row
  int64_t logits_row_stride = 0;
  // The rest of the inputs may be missing. These have one float32 or index for each row.
  FloatView uniform, temperature, top_p, min_p, penalty;
  IndexView top_k;
  const uint8_t* seen = nullptr;
  int64_t seen_row_stride = 0;
  int64_t seen_stride = 1;
  int rows = 0;
  int vocabulary = 0;
  int64_t* tokens = nullptr;
};

int64_t sample_scratch_bytes(const SampleParams& params);
void launch_sample(const SampleParams& params, void* scratch, const Stream& stream);

}  // namespace ex
