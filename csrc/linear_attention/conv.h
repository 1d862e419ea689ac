// A causal convolution along the tokens, with its own filter for each channel. All strides are in elements.
#pragma once

#include "linear_attention/sequences.h"
#include "runtime/device.h"

namespace ex::linear_attention {

constexpr int kMaxConvWidth = 8;

struct ConvParams {
  // The rows of both are dense, start on a 16-byte boundary and are padded to whole vectors. The two do not overlap.
  const void* x = nullptr;
  void* out = nullptr;
  int64_t x_stride = 0;
  int64_t out_stride = 0;
  FloatView weight;  // along the taps
  int64_t weight_stride = 0;
  FloatView bias;
  void* state = nullptr;
  int64_t slot_stride = 0;
  int64_t channel_stride = 0;
  int64_t history_stride = 0;
  Sequences batch;
  DType dtype = DType::kOther;
  int channels = 0;
  int width = 0;
  int history = 0;  // inputs that a state holds
  bool silu = false;
};

void launch_conv(const ConvParams& params, const Stream& stream);

}  // namespace ex::linear_attention
