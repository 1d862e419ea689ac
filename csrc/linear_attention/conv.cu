// The causal convolution, in one launch with two kinds of blocks.
//
// Only a sequence's first width - 1 outputs need its state. For them a thread takes one channel, since the state is
// stored by channel, and then updates that state, which no other thread reads. For the other outputs a thread takes a
// few channels through a tile of tokens. Both kinds add in the same order, so pieces give the bits of the whole.
#include "activation/gating.cuh"
#include "core/vector.cuh"
#include "linear_attention/conv.h"
#include "linear_attention/sequences.cuh"
#include "runtime/launch.cuh"

namespace ex::linear_attention {
namespace {

constexpr int kThreads = 128;
constexpr int kTileChannels = 4;  // of one thread; more would take the registers that decode needs for many blocks
constexpr int kTileRows = 32;
constexpr int kRowsInFlight = 8;

// A narrower filter takes the last of the kTaps places.
template <int kTaps, int kChannels>
class Filter {
 public:
  EX_DEVICE Filter(const ConvParams& p, int first_channel) : first_tap_(kTaps - p.width), silu_(p.silu) {
    const auto channel = [&](int c) { return min(first_channel + c, p.channels - 1); };
    with_float_type(p.weight.dtype, [&](auto zero) {
      const auto* weight = static_cast<const decltype(zero)*>(p.weight.data);
#pragma unroll
      for (int i = 0; i < kChannels * kTaps; ++i) {
        const int c = i / kTaps, tap = max(i % kTaps - first_tap_, 0);
        weights_[c][i % kTaps] = to_float(weight[channel(c) * p.weight_stride + tap * p.weight.stride]);
      }
    });
    if (!p.bias) return;
    with_float_type(p.bias.dtype, [&](auto zero) {
      const auto* bias = static_cast<const decltype(zero)*>(p.bias.data);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) biases_[c] = to_float(bias[channel(c) * p.bias.stride]);
    });
  }

  // input(kTaps - 1) is the token itself.
  template <typename Input>
  EX_DEVICE float apply(int c, Input&& input) const {
    float sum = biases_[c];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (tap >= first_tap_) sum = fmaf(weights_[c][tap], input(tap), sum);
    }
    return silu_ ? sum * sigmoid(sum) : sum;
  }

 private:
  const int first_tap_;
  const bool silu_;
  float weights_[kChannels][kTaps], biases_[kChannels] = {};
};

template <typename T, int kTaps>
EX_DEVICE void begin_sequence(const ConvParams& p, int sequence, int channel) {
  if (channel >= p.channels) return;
  const Span span = whole_sequence(p.batch, sequence);
  const Filter<kTaps, 1> filter(p, channel);
  const int outputs = min(span.length(), p.width - 1);
  const T* const x = static_cast<const T*>(p.x) + span.begin * p.x_stride + channel;
  T* const out = static_cast<T*>(p.out) + span.begin * p.out_stride + channel;
  if (span.slot < 0 || span.length() == 0) {
    for (int i = 0; i < outputs; ++i) out[i * p.out_stride] = from_float<T>(0.0f);
    return;
  }
  T* const state = static_cast<T*>(p.state) + span.slot * p.slot_stride + channel * p.channel_stride;
  const auto input = [&](int position) {
    return *(position < 0 ? state + (p.history + position) * p.history_stride : x + position * p.x_stride);
  };

  T window[2 * kTaps - 2];
#pragma unroll
  for (int i = 0; i < 2 * kTaps - 2; ++i) {
    const int position = i - (kTaps - 1);
    window[i] = position > -p.width && position < outputs ? input(position) : from_float<T>(0.0f);
  }
  // Entries move towards the front, so none is overwritten before it is read.
  for (int first = 0; first < p.history; first += kTaps) {
    T kept[kTaps];
#pragma unroll
    for (int i = 0; i < kTaps; ++i) kept[i] = input(span.length() - max(p.history - first - i, 1));
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (first + i < p.history) state[(first + i) * p.history_stride] = kept[i];
    }
  }
#pragma unroll
  for (int i = 0; i < kTaps - 1; ++i) {
    if (i >= outputs) break;
    out[i * p.out_stride] = from_float<T>(filter.apply(0, [&](int tap) { return to_float(window[i + tap]); }));
  }
}

template <typename T, int kTaps>
EX_DEVICE void convolve_tile(const ConvParams& p, int tile, int channel) {
  using Row = Vector<T, kTileChannels>;
  const Span span = rest_from_tile<kTileRows>(p.batch, tile);
  const int begin = max(span.begin, span.first + p.width - 1), end = min(span.end, span.begin + kTileRows);
  if (begin >= end || channel >= p.channels) return;
  const T* const x = static_cast<const T*>(p.x) + channel;
  T* const out = static_cast<T*>(p.out) + channel;
  if (span.slot < 0) {
    for (int token = begin; token < end; ++token) Row().store(out + token * p.out_stride);
    return;
  }
  const Filter<kTaps, kTileChannels> filter(p, channel);
#pragma unroll 1
  for (int first = begin; first < end; first += kRowsInFlight) {
    Row window[kTaps - 1 + kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kTaps - 1 + kRowsInFlight; ++i) {
      const int token = first + i - (kTaps - 1);
      if (token >= span.first && token < end) window[i].load(x + token * p.x_stride);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      Row result;
      result.fill([&](int c) { return filter.apply(c, [&](int tap) { return window[i + tap][c]; }); });
      if (first + i < end) result.store(out + (first + i) * p.out_stride);
    }
  }
}

// A row of the grid has kThreads vectors of channels. Its first blocks begin the sequences, and the rest take tiles.
template <typename T, int kTaps>
__global__ void __launch_bounds__(kThreads, kTaps == 4 && sizeof(T) == 2 && EX_TIER >= 80 ? 7 : 4)
    causal_conv(const ConvParams p) {
  const int first_channel = blockIdx.y * kThreads * kTileChannels, tile = blockIdx.x - p.batch.count * kTileChannels;
  ptx::begin_kernel();
  if (tile < 0) {
    begin_sequence<T, kTaps>(p, blockIdx.x / kTileChannels,
                             first_channel + blockIdx.x % kTileChannels * kThreads + threadIdx.x);
  } else {
    convolve_tile<T, kTaps>(p, tile, first_channel + threadIdx.x * kTileChannels);
  }
}

}  // namespace

void launch_conv(const ConvParams& p, const Stream& stream) {
  dispatch_float(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    const dim3 grid(p.batch.count * kTileChannels + tile_count(p.batch, kTileRows),
                    ceil_div(p.channels, kThreads * kTileChannels));
    launch(p.width <= 4 ? causal_conv<T, 4> : causal_conv<T, kMaxConvWidth>, {grid, dim3(kThreads)}, stream, p);
  });
}

}  // namespace ex::linear_attention
