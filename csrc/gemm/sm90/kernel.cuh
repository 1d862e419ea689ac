// Hopper's grouped GEMM: a persistent block of one producer warpgroup and two consumers.
//
// The product is transposed. Weights are wgmma's fixed side, and the rows are its N, which can be any multiple of 8.
// So a ragged group wastes few rows of a tile, and packed weights can come from registers.
//
// Schedule, for each stage of the ring (tile/stage_ring.cuh):
//   producer  waits on `empty`. One lane starts the TMA copies of the weights and of ordered rows, which arrive on
//             `full`. Gathered rows come by cp.async from all 128 threads, which each arrive on `full` too.
//   consumer  waits on `full`, starts the stage's wgmmas, and releases the stage once they have ended.
// And for each tile:
//   producer  posts the next tile's index, for which the consumers wait on `posted` (queue.cuh). With packed
//             weights it sends them the tile itself, in its first stage.
//   consumer  waits on its `turn` before its main loop and arrives on the other's after it, if they take turns.
//             Its epilogue goes through its own buffers, behind named barrier 1 or 2.
#pragma once

#include "gemm/sm90/epilogue.cuh"
#include "gemm/sm90/producer.cuh"
#include "gemm/sm90/wide.cuh"

namespace ex {

template <typename T, typename Form>
struct Sm90Consumer {
  const GemmParams& p;
  uint8_t* shared;
  GemmRing ring;
  int consumer;

  static constexpr bool kTakesTurns = Form::kSharing == Sharing::kTurns;

  // A consumer's blocks are a gate and an up block, or two neighbours.
  EX_DEVICE auto packed_products() {
    const Projection& w = p.projection;
    const int block_rows = w.gating ? 128 : 64;
    return PackedProducts<T, typename Form::Policy, 2, GemmRing>{
        w.scaling, {consumer * (192 - block_rows), block_rows}, ring, shared, w.size_k};
  }

  // Bisects to the narrowest instruction that covers `rows`.
  template <int kLow = Form::kRowStep, int kHigh = Form::kMaxRows>
  EX_DEVICE void multiply(WgmmaAccumulators<Form>& acc, int rows) {
    if constexpr (kLow < kHigh) {
      constexpr int kMiddle = (kLow + kHigh) / (2 * Form::kRowStep) * Form::kRowStep;
      rows <= kMiddle ? multiply<kLow, kMiddle>(acc, rows) : multiply<kMiddle + Form::kRowStep, kHigh>(acc, rows);
    } else if constexpr (kIsShort<Form>) {
      packed_products().template by_mma<kLow>(acc);
    } else {
      if constexpr (kIsPacked<Form>) {
        packed_products().template by_wgmma<kLow>(acc, p.source_rows);
      } else {
        multiply_from_shared<T, Form, kLow>(p, ring, consumer, acc);
      }
      ptx::pin_accumulators<kLow / 2>(acc[0]);
      ptx::pin_accumulators<kLow / 2>(acc[1]);
    }
  }

  EX_DEVICE void compute_tile(GemmTile tile, uint32_t turn_parity) {
    if constexpr (kIsPacked<Form>) tile.column_tile = 2 * tile.column_tile + consumer;
    const Sm90Epilogue<T, Form> epilogue(p, tile, shared, consumer);
    WgmmaAccumulators<Form> acc = {};
    if (kTakesTurns) ptx::mbarrier_wait(ring.turn(consumer), turn_parity);
    multiply(acc, tile.rows);
    epilogue.store(acc);
  }

  EX_DEVICE void run() {
    GemmTile tile;
    if constexpr (kIsPacked<Form>) {
      ptx::begin_kernel();
      while (receive_tile<Form>(ring, tile)) compute_tile(tile, 0);
    } else {
      take_turns(tile);
    }
  }

  EX_DEVICE void take_turns(GemmTile& tile) {
    const TileQueue<Form> queue{p, ring};
    const int steps = ceil_div(p.projection.size_k, kPanelK);
    int position = 0;
    const auto pass_turn = [&] {
      ++position;
      ring.skip(steps);
    };
    if (consumer == 1) pass_turn();
    ptx::begin_kernel();
    TileWalk walk;
    for (uint32_t parity = 1 - consumer; queue.find(walk, position, tile); parity ^= 1) {
      compute_tile(tile, parity);
      ++position;
      pass_turn();
    }
  }
};

template <typename T, typename Form>
__global__ void __launch_bounds__(3 * kWarpgroup, kIsShort<Form> ? 2 : 1)
    gemm_sm90_kernel(const __grid_constant__ GemmParams p, const __grid_constant__ Sm90Schedule schedule,
                     const __grid_constant__ Sm90Maps maps) {
#if EX_TIER == 90
  extern __shared__ __align__(1024) uint8_t swizzled[];
  const GemmRing ring{{schedule, ptx::shared_address(swizzled)}};
  if (threadIdx.x == 0) {
    ptx::prefetch_tensor_map(maps.weights);
    if (!p.source_rows) ptx::prefetch_tensor_map(maps.rows);
    init_barriers<Form>(ring, p.source_rows, TileQueue<Form>{p, ring}.is_dynamic());
  }
  schedule.cluster > 1 ? ptx::cluster_sync_relaxed() : __syncthreads();
  const int warpgroup = warp_index() / 4;
  if (warpgroup == 0) {
    ptx::shrink_registers<kIsShort<Form> ? 32 : kIsWide<Form> ? 40 : 56>();
    Sm90Producer<Form>{p, maps, ring}.run();
  } else {
    ptx::grow_registers<kIsShort<Form> ? 104 : kIsWide<Form> ? 232 : 224>();
    if constexpr (kIsWide<Form>) {
      WideConsumer<T, Form>(p, ring, warpgroup - 1).run();
    } else {
      Sm90Consumer<T, Form>{p, swizzled, ring, warpgroup - 1}.run();
    }
  }
#else
  __trap();
#endif
}

}  // namespace ex
