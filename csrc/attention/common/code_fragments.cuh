// Matrix fragments straight from a tile of 8-bit codes, for a warp that is the tile's only reader.
//
// ldmatrix moves pairs of bytes, so each 16 columns arrive in another order: the lane that would hold columns 2c,
// 2c + 1, 2c + 8 and 2c + 9 holds 4c, 4c + 2, 4c + 1 and 4c + 3. The queries are put in that order, and the output has
// it.
#pragma once

#include "tile/mma.cuh"

namespace ex::attention {

// `codes` is what Mma loads as 16 columns, and so holds 32; `half` says which 16 of them.
template <typename Mma, typename Cache>
struct CodeFragments {
  using B = typename Mma::B;

  static EX_DEVICE B keys(const B& codes, int half) {
    return {{even(codes.r[half]), odd(codes.r[half]), even(codes.r[half + 2]), odd(codes.r[half + 2])}};
  }

  static EX_DEVICE B values(const B& codes, int half) {
    const uint32_t first = codes.r[2 * half], second = codes.r[2 * half + 1];
    return {{even(first), even(second), odd(first), odd(second)}};
  }

  // By one warp, for 16 rows.
  template <typename Tile>
  static EX_DEVICE void reorder_queries(Tile tile) {
    __syncwarp();
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; chunk += 4) {
      const int row = lane_index() % 16, first = chunk + lane_index() / 16 * 2;
      const uint4 a = ptx::load_shared(tile.chunk(row, first)), b = ptx::load_shared(tile.chunk(row, first + 1));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto pick = [&](uint32_t x, uint32_t y) { return __byte_perm(x, y, half ? 0x7632 : 0x5410); };
        ptx::store_shared(tile.chunk(row, first + half),
                          uint4{pick(a.x, a.y), pick(a.z, a.w), pick(b.x, b.y), pick(b.z, b.w)});
      }
    }
  }

 private:
  static EX_DEVICE uint32_t even(uint32_t word) {
    return Cache::template widen_pair<typename Mma::Element, 0, 2>(word);
  }
  static EX_DEVICE uint32_t odd(uint32_t word) { return Cache::template widen_pair<typename Mma::Element, 1, 3>(word); }
};

}  // namespace ex::attention
