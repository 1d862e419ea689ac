// The portable tier's decode attention, in fp32 and without tensor cores. Latent attention is its case of one KV head
// whose values begin its keys.
#pragma once

#include "core/divisor.h"
#include "core/heads_view.h"
#include "runtime/device.h"

namespace ex::portable {

constexpr int kMaxKeySize = 576, kMaxValueSize = 512;

struct DecodeShape {
  int sequences, heads, kv_heads;
  int key_size, value_size;  // multiples of 8
  int bound;                 // of the lengths; every key below it has an entry in its table
  int window_left;           // -1 for none
};

struct Decode : DecodeShape {
  DType dtype, cache_dtype;
  HeadsView query, out;
  HeadsView keys, values;  // their rows are dense, and aligned to 8 elements
  int blocks;
  Divisor block_size;
  IndexView tables;  // along the pages
  int64_t table_stride;
  IndexView lengths;
  float scale, value_scale = 1;

  // All of these are optional.
  IndexView starts;
  float softcap = 0;
  FloatView slopes, sinks;
  HeadsView lse;
};

int64_t decode_scratch_floats(const DecodeShape& shape, const Device& device);
void decode_attention(const Decode& params, float* scratch, const Stream& stream);

}  // namespace ex::portable
