// A consumer's accumulators, and its main loop for 16-bit weights.
#pragma once

#include "gemm/sm90/stages.cuh"
#include "ptx/wgmma.cuh"

namespace ex {

// Two blocks of 64 weight rows (gate and up, if gated), by the tile's rows.
template <typename Form>
using WgmmaAccumulators = float[2][round_up(Form::kMaxRows, kEpilogueRows) / 2];

// Starts the products of the ring's stage, for kBlocks blocks of weight rows.
template <typename T, typename Form, int kTileRows, int kBlocks, typename Accumulators>
EX_DEVICE void start_stage(const GemmRing& ring, int first_block, bool accumulate, Accumulators* acc) {
  constexpr bool kTransposed = Form::kRowsTransposed;
  constexpr int kBlockBytes = kWeightBytes / 2;
  constexpr int kRowAdvance = (kTransposed ? 16 * kLineBytes : 32) / 16;  // descriptors count in 16 bytes
  constexpr int kWeightAdvance = (kIsNMajor<Form> ? 16 * kLineBytes : 32) / 16;
  const uint64_t weights =
      ptx::wgmma_descriptor(ring.address() + first_block * kBlockBytes, kIsNMajor<Form> ? kBlockBytes : 16);
  const uint64_t rows =
      ptx::wgmma_descriptor(ring.address() + Form::kHeadBytes, kTransposed ? kPanelK * kLineBytes : 16);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kPanelK / 16; ++step) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      ptx::Wgmma<kTileRows>::template from_shared<T, kIsNMajor<Form>, kTransposed>(
          acc[block], weights + block * (kBlockBytes / 16) + step * kWeightAdvance, rows + step * kRowAdvance,
          accumulate || step > 0);
    }
  }
  ptx::wgmma_commit();
}

// For a consumer whose turn it is; it passes the turn on.
template <typename T, typename Form, int kTileRows>
EX_DEVICE void multiply_from_shared(const GemmParams& p, GemmRing& ring, int consumer, WgmmaAccumulators<Form>& acc) {
  int previous = -1;
#pragma unroll 1
  for (int k = 0; k < p.projection.size_k; k += kPanelK) {
    ring.wait_until_full();
    if (!kIsFlipped<Form> && p.source_rows) ptx::fence_async_proxy();  // gathered rows came by cp.async
    start_stage<T, Form, kTileRows, 2>(ring, 0, k > 0, acc);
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
