// The warpgroup that fills the stages of Hopper's grouped GEMM.
#pragma once

#include "gemm/sm90/packed_products.cuh"
#include "gemm/sm90/queue.cuh"
#include "ptx/gather.cuh"

namespace ex {

template <typename Form>
struct Sm90Producer {
  static constexpr int kStageK = Form::kPanels * kPanelK;

  const GemmParams& p;
  const Sm90Maps& maps;
  GemmRing ring;
  int claimed = 0;

  EX_DEVICE TileQueue<Form> queue() const { return {p, ring}; }

  // A few steps before the tile's end: late enough to tell which block comes free, early enough to hide the atomic.
  EX_DEVICE void claim_next_tile(int k) {
    const int step = max(0, ceil_div(p.projection.size_k, kStageK) - 3);
    if (k == step * kStageK && queue().leads()) claimed = queue().claim();
  }

  // Also tells the stage's barrier how many bytes of rows TMA will bring.
  EX_DEVICE void copy_weights(const GemmRing& to, const GemmTile& tile, int k, int row_bytes) const {
    const uint32_t barrier = to.full_barrier(), address = to.address();
    const int column = tile.column_tile * tile_columns(p.projection);
    if constexpr (kIsPacked<Form>) {
      if (k == 0) send_tile(to, tile);
      PackedStage<typename Form::Policy, 2>::copy(p.projection.scaling, maps, address, barrier, tile.group, 2 * column,
                                                  k, row_bytes);
    } else {
      ptx::mbarrier_arrive_expecting(barrier, kWeightBytes + row_bytes);
      if constexpr (kIsNMajor<Form>) {
        ptx::copy_box(address, maps.weights, barrier, column, k, 0, 0);
        ptx::copy_box(address + kWeightBytes / 2, maps.weights, barrier, column + 64, k, 0, 0);
      } else if (!kIsFlipped<Form> && to.schedule.streams_weights) {
        ptx::stream_box(address, maps.weights, barrier, k, column, 0, tile.group);
      } else {
        ptx::copy_box(address, maps.weights, barrier, k, column, 0, tile.group);
      }
    }
  }

  // A box may reach into the next group's rows; their products are never stored.
  EX_DEVICE void copy_rows(const GemmTile& tile, int k) const {
    const Sm90Schedule& schedule = ring.schedule;
#pragma unroll 1
    for (int row = schedule.rank() * schedule.box_rows; row < tile.rows; row += schedule.cluster * schedule.box_rows) {
#pragma unroll
      for (int panel = 0; panel < Form::kPanels; ++panel) {
        const uint32_t address = ring.address() + Form::kHeadBytes + panel * schedule.panel_bytes + row * kLineBytes;
        const int panel_k = k + panel * kPanelK, first = tile.first_row + row;
        const int x = Form::kRowsTransposed ? first : panel_k, y = Form::kRowsTransposed ? panel_k : first;
        if (schedule.cluster == 1) {
          ptx::copy_box(address, maps.rows, ring.full_barrier(), x, y);
        } else {
          ptx::multicast_box(address, maps.rows, ring.full_barrier(), 0b11, x, y);
        }
      }
    }
  }

  // By one warp. With `early`, a whole ring of weights is requested before the previous kernel has ended.
  EX_DEVICE void copy_tile(const GemmTile& tile, bool early) {
    const int row_bytes = round_up(tile.rows, ring.schedule.box_rows) * kLineBytes * Form::kPanels;
    const int early_k = early ? min(p.projection.size_k, ring.schedule.stages * kStageK) : 0;
    if (early) {
      GemmRing ahead = ring;
#pragma unroll 1
      for (int k = 0; k < early_k; k += kStageK, ahead.advance()) {
        if (ptx::elect_lane()) copy_weights(ahead, tile, k, row_bytes);
      }
      ptx::wait_for_inputs();
    }
#pragma unroll 1
    for (int k = 0; k < p.projection.size_k; k += kStageK, ring.advance()) {
      ring.wait_until_empty();
      claim_next_tile(k);
      if (ptx::elect_lane()) {
        if (k >= early_k) copy_weights(ring, tile, k, row_bytes);
        copy_rows(tile, k);
      }
      __syncwarp();
    }
  }

  // By the whole warpgroup, because TMA cannot gather. Each copy has its own address registers: sharing them
  // makes every copy wait for the one before.
  EX_DEVICE void gather_tile(const GemmTile& tile) {
    constexpr int kRowsPerPass = kWarpgroup / 8, kPasses = ceil_div(Form::kMaxRows, kRowsPerPass);
    const int first = threadIdx.x / 8, column = threadIdx.x % 8 * 8, rows = tile.rows - first;
    const uint16_t* sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int source = pass * kRowsPerPass < rows ? p.source_rows[tile.first_row + first + pass * kRowsPerPass] : 0;
      sources[pass] = static_cast<const uint16_t*>(p.x) + source * p.x_stride + column;
    }
    const bool leads = warp_index() == 0;
#pragma unroll 1
    for (int k = 0; k < p.projection.size_k; k += kStageK, ring.advance()) {
      ring.wait_until_empty();
      claim_next_tile(k);
      if (leads && ptx::elect_lane()) copy_weights(ring, tile, k, 0);
      const uint32_t address = SharedTile<kPanelK>{ring.address() + Form::kHeadBytes}.chunk(first, column / 8);
#pragma unroll
      for (int panel = 0; panel < Form::kPanels; ++panel) {
        const bool valid = k + panel * kPanelK + column < p.projection.size_k;
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          ptx::copy_async_if(pass * kRowsPerPass < rows,
                             address + panel * ring.schedule.panel_bytes + pass * kRowsPerPass * kLineBytes,
                             sources[pass] + panel * kPanelK, valid);
        }
      }
      ptx::mbarrier_arrive_after_copies(ring.full_barrier());
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) sources[pass] = ptx::advanced(sources[pass], kStageK);
    }
  }

  EX_DEVICE void send_end(bool gathers) const {
    ring.wait_until_empty();
    if (warp_index() == 0 && ptx::elect_lane()) {
      send_tile(ring, {});
      ptx::mbarrier_arrive(ring.full_barrier());
    }
    if (gathers) ptx::mbarrier_arrive(ring.full_barrier());
  }

  // The sort ahead leaves memory idle. If each group has one tile of rows, these will be this block's first weights.
  EX_DEVICE void prefetch_likely_tile() const {
    const Projection& w = p.projection;
    const int tiles = ring.schedule.grid.column_tiles, group = blockIdx.x / tiles;
    const int column = (blockIdx.x - group * tiles) * tile_columns(w) * (Form::kWeightRows / kTileWeightRows);
    if (group >= p.groups || threadIdx.x != 0) return;
#pragma unroll 1
    for (int k = 0; k < ring.schedule.prefetch_k; k += kStageK) {
      ptx::prefetch_box(maps.weights, k / Form::Policy::kPairs, column, 0, group);
    }
  }

  EX_DEVICE void run() {
    const bool gathers = !kIsFlipped<Form> && !kIsNMajor<Form> && p.source_rows;
    if (gathers) prefetch_likely_tile();
    __syncwarp();
    if (!gathers && warp_index() != 0) return;
    bool early = p.weights_ready && !gathers;
    if (!early && p.counts) ptx::wait_for_inputs();
    TileWalk walk;
    GemmTile tile;
    int position = 0;
    while (queue().find(walk, position++, tile)) {
      if (!early) ptx::wait_for_inputs();  // a dense GEMM's first tile is found ahead of this
      gathers ? gather_tile(tile) : copy_tile(tile, early);
      early = false;
      queue().post(position, claimed);
    }
    // The other consumer needs an end too. Without any claim, this posts an index above the first tile's.
    if (Form::kSharing == Sharing::kTurns) queue().post(position, claimed);
    if (kIsPacked<Form>) send_end(gathers);
    if (gathers) ptx::wait_for_all_copies();
    if (ring.schedule.cluster == 1) return;
    // The other block arrives at this one's barriers, which must outlive that.
    for (int i = 0; i < ring.schedule.stages; ++i, ring.advance()) ring.wait_until_empty();
  }
};

}  // namespace ex
