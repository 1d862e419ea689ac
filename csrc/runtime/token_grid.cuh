// A grid for kernels whose threads each take one small piece of one token, and need nothing from each other.
#pragma once

#include "runtime/launch.cuh"

namespace ex {

// A token with many pieces is spread over several blocks, and tokens with few share one.
inline LaunchShape token_grid(int tokens, int pieces) {
  constexpr int kThreads = 128;
  const int blocks = ceil_div(pieces, kThreads);
  const int across = ceil_div(pieces, blocks), down = kThreads / across;
  const int threads = down == 1 ? round_up(across, 32) : across;
  return {dim3(ceil_div(tokens, down), blocks), dim3(threads, down)};
}

EX_DEVICE unsigned own_token() { return blockIdx.x * blockDim.y + threadIdx.y; }
EX_DEVICE unsigned own_piece() { return blockIdx.y * blockDim.x + threadIdx.x; }

}  // namespace ex
