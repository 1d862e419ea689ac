// The store of the flipped forms, whose accumulators already lie as the output does.
#pragma once

#include "gemm/sm90/stages.cuh"

namespace ex {

// A warp's place in the output: 16 lines, which it writes in pieces of 64 columns through its own buffer.
class FlippedStore {
 public:
  static constexpr int kPieceColumns = 64, kPieceWords = 16;

  FlippedStore() = default;

  // `block` is one of the tile's two blocks of 64 lines.
  EX_DEVICE FlippedStore(const GemmTile& tile, int block)
      : line_(tile.column_tile * kTileWeightRows + 64 * block + threadIdx.x / 32 % 4 * 16 + lane_index() / 8),
        column_(tile.first_row),
        columns_left_(tile.rows) {}

  EX_DEVICE bool done() const { return columns_left_ <= 0; }

  // Before the first piece.
  template <typename T, int kColumns>
  EX_DEVICE void add_bias(const GemmParams& p, float* acc) const {
    if (!p.projection.bias.data) return;
    const auto* bias =
        reinterpret_cast<const Pair<T>*>(static_cast<const T*>(p.projection.bias.data) + column_) + lane_index() % 4;
#pragma unroll
    for (int chunk = 0; chunk < kColumns / 8; ++chunk) {
      const Pair<T> pair = 8 * chunk < columns_left_ ? bias[4 * chunk] : Pair<T>{};
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[4 * chunk + i] += to_float(i % 2 ? pair.y : pair.x);
    }
  }

  // `words` are a lane's next accumulators, packed in pairs.
  EX_DEVICE void store_piece(const GemmParams& p, uint32_t shared, const uint32_t* words) {
    static_assert(8 * 16 * kLineBytes <= 4 * kEpilogueBytes, "a buffer for each consumer warp");
    const int lane = lane_index();
    const SharedTile<kPieceColumns> staging{shared + kEpilogueOffset + threadIdx.x / 32 % 8 * 16 * kLineBytes};
#pragma unroll
    for (int i = 0; i < kPieceWords; i += 4) {
      ptx::store_matrices<false>(staging.block_chunk(0, 4 * i, lane % 16, lane / 16),
                                 {words[i], words[i + 1], words[i + 2], words[i + 3]});
    }
    __syncwarp();
    uint16_t* const out = static_cast<uint16_t*>(p.out) + line_ * p.out_stride + column_ + lane % 8 * 8;
    uint4 chunks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) chunks[i] = ptx::load_shared(staging.chunk(4 * i + lane / 8, lane % 8));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::store_global(out + 4 * i * p.out_stride, chunks[i],
                        line_ + 4 * i < p.projection.columns && lane % 8 * 8 < columns_left_);
    }
    __syncwarp();
    column_ += kPieceColumns;
    columns_left_ -= kPieceColumns;
  }

 private:
  int line_ = 0;
  unsigned column_ = 0;
  int columns_left_ = 0;
};

}  // namespace ex
