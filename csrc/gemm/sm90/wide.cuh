// A consumer of the wide form. Both work on every tile, so neither can hide the other's epilogue. Instead a tile's
// results wait in registers, and leave during the first steps of the next.
#pragma once

#include "gemm/sm90/flipped_store.cuh"
#include "gemm/sm90/products.cuh"

namespace ex {

template <typename T, typename Form>
class WideConsumer {
 public:
  EX_DEVICE WideConsumer(const GemmParams& p, const GemmRing& ring, int consumer)
      : p_(p), ring_(ring), consumer_(consumer) {}

  EX_DEVICE void run() {
    int index = ring_.schedule.first_tile();
    FlippedStore place = place_of(index);
    ptx::begin_kernel();
    while (!place.done()) {
      float acc[kWideRows / 2];
      int k = 0;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece, k += kPanelK) {
        if (piece == 0 || k < p_.projection.size_k) step(acc, k);
        store_piece(piece);
      }
#pragma unroll 1
      for (; k < p_.projection.size_k; k += kPanelK) step(acc, k);
      store_ = place;
      place = place_of(index += ring_.schedule.tile_stride());
      ptx::wgmma_wait<0>();
      ring_.release(busy_stage_);
      ptx::pin_accumulators<kWideRows / 2>(acc);
      store_.add_bias<T, kWideRows>(p_, acc);
#pragma unroll
      for (int i = 0; i < kWideRows / 4; ++i) waiting_[i] = pack_pair<T>(acc[2 * i], acc[2 * i + 1]);
    }
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) store_piece(piece);
  }

 private:
  static constexpr int kPieces = kWideRows / FlippedStore::kPieceColumns;

  // Past the last tile, one that is done.
  EX_DEVICE FlippedStore place_of(int index) const {
    GemmTile tile;
    if (!ring_.schedule.grid.find_dense(p_.rows, index, tile)) return {};
    tile.column_tile = tile.column_tile * ring_.schedule.cluster + ring_.schedule.rank();
    return {tile, consumer_};
  }

  // Leaves this step's products running.
  EX_DEVICE void step(float* acc, int k) {
    ring_.wait_until_full();
    start_stage<T, Form, kWideRows, 1>(ring_, consumer_, k > 0, &acc);
    ptx::wgmma_wait<1>();
    if (k > 0) ring_.release(busy_stage_);
    busy_stage_ = ring_.stage;
    ring_.advance();
  }

  EX_DEVICE void store_piece(int piece) {
    if (!store_.done()) store_.store_piece(p_, ring_.shared, waiting_ + piece * FlippedStore::kPieceWords);
  }

  const GemmParams& p_;
  GemmRing ring_;
  int consumer_;
  int busy_stage_ = 0;
  FlippedStore store_;
  uint32_t waiting_[kWideRows / 4] = {};
};

}  // namespace ex
