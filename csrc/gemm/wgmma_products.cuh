// A consumer's sums, and its main loop for 16-bit weights.
#pragma once

#include "gemm/wgmma_stages.cuh"
#include "ptx/wgmma.cuh"

namespace ex {

// Two blocks of 64 weight rows (gate and up, if gated), by the tile's rows.
template <typename Form>
using WgmmaSums = float[2][Form::kMaxRows / 2];

// Starts the products of the ring's stage, for kBlocks blocks of weight rows.
template <typename T, typename Form, int kRows, int kBlocks, typename Sums>
EX_DEVICE void start_stage(const StageRing& ring, int first_block, bool accumulate, Sums* sums) {
  constexpr bool kTransposed = Form::kRowsTransposed;
  constexpr int kBlockBytes = kWeightBytes / 2;
  constexpr int kRowAdvance = (kTransposed ? 16 * kLineBytes : 32) / 16;  // descriptors count in 16 bytes
  const uint64_t weights = ptx::wgmma_descriptor(ring.address() + first_block * kBlockBytes);
  const uint64_t rows =
      ptx::wgmma_descriptor(ring.address() + Form::kHeadBytes, kTransposed ? kPanelDepth * kLineBytes : 16);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kPanelDepth / 16; ++step) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      ptx::Wgmma<kRows>::template from_shared<T, false, kTransposed>(sums[block],
                                                                     weights + block * (kBlockBytes / 16) + 2 * step,
                                                                     rows + step * kRowAdvance, accumulate || step > 0);
    }
  }
  ptx::wgmma_commit();
}

// For a consumer whose turn it is; it passes the turn on.
template <typename T, typename Form, int kRows>
EX_DEVICE void multiply_from_shared(const GemmParams& p, StageRing& ring, int consumer, WgmmaSums<Form>& sums) {
  int previous = -1;
#pragma unroll 1
  for (int k = 0; k < p.projection.depth; k += kPanelDepth) {
    ring.wait_until_filled();
    if (!kIsFlipped<Form> && p.source_rows) ptx::fence_async_proxy();  // gathered rows came by cp.async
    start_stage<T, Form, kRows, 2>(ring, 0, k > 0, sums);
    ptx::wgmma_wait<1>();
    if (previous >= 0) ring.release(previous);
    previous = ring.stage;
    ring.advance();
  }
  if (lane_index() == 0) ptx::mbarrier_arrive(ring.turn(1 - consumer));
  ptx::wgmma_wait<0>();
  ring.release(previous);
}

}  // namespace ex
