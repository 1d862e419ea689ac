// A row-major tile of 16-bit values in shared memory, swizzled in chunks of 16 bytes.
#pragma once

#include "ptx/memory.cuh"

namespace ex {

// The same chunk of 8 rows in a run falls on 8 different bank groups, and so do 8 chunks in memory order. With 64
// columns and a base on a 1024-byte boundary, this is the 128-byte swizzle of Hopper's TMA and wgmma.
template <int kColumns>
struct SharedTile {
  static_assert(kColumns == 32 || kColumns % 64 == 0, "the swizzle needs rows of 64 bytes or of whole 128-byte lines");
  static constexpr int kChunks = kColumns / 8;
  static constexpr int kRowBytes = kColumns * 2;

  uint32_t base;

  static EX_DEVICE uint32_t swizzle(uint32_t row) { return kColumns == 32 ? row / 2 % 4 : row % 8; }

  EX_DEVICE uint32_t chunk(uint32_t row, uint32_t index) const {
    return base + row * kRowBytes + (index ^ swizzle(row)) * 16;
  }

  // Chunk `half` (0 or 1) of row `row` in the 16x16 block whose corner is at multiples of 16. The lane's part of the
  // address is kept apart from the corner's, so that a constant corner becomes an immediate offset.
  EX_DEVICE uint32_t block_chunk(uint32_t first_row, uint32_t first_column, uint32_t row, uint32_t half) const {
    const uint32_t in_line = (row * kRowBytes + (half ^ swizzle(row)) * 16) ^ (first_column % 64 * 2);
    return base + in_line + (first_row * kRowBytes + first_column / 64 * 128);
  }
};

}  // namespace ex
