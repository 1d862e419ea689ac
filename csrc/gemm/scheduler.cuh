// Numbers the output tiles of a grouped GEMM, whose group sizes only the device knows.
#pragma once

#include <algorithm>

#include "core/numeric.cuh"
#include "gemm/gemm.h"
#include "ptx/arch.cuh"

namespace ex {

EX_HOST_DEVICE int tile_columns(const Projection& projection) {
  return projection.gating ? kTileWeightRows / 2 : kTileWeightRows;
}

struct GemmTile {
  int group;
  int first_row;
  int rows;
  int column_tile;
};

// A tile in one register, for a main loop that has no more to spare: four lanes keep a field each.
class ParkedTile {
 public:
  EX_DEVICE explicit ParkedTile(const GemmTile& tile) {
    const int lane = lane_index();
    field_ = lane == 0 ? tile.group : lane == 1 ? tile.first_row : lane == 2 ? tile.rows : tile.column_tile;
  }

  EX_DEVICE GemmTile tile() const {
    return {shuffle(field_, 0), shuffle(field_, 1), shuffle(field_, 2), shuffle(field_, 3)};
  }

 private:
  int field_;
};

// Calls body with `count`, from 1 to kMost, as a type. A ragged tile then has straight code for just its own rows.
template <int kMost, typename Body>
EX_DEVICE void with_count(int count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

struct TileGrid {
  int max_rows;  // of a tile; a multiple of `row_step`
  int row_step;  // a group is cut into equal tiles, rounded up to this power of two
  int column_tiles;
  int band;  // this many row tiles go through all columns together, so that both operands are reused in L2

  // As if the group of `count` rows were the first.
  EX_DEVICE GemmTile tile_of_group(unsigned count, unsigned index) const {
    if (count <= max_rows) return {0, 0, static_cast<int>(count), static_cast<int>(index)};
    const unsigned row_tiles = ceil_div(count, static_cast<unsigned>(max_rows));
    const unsigned band_start = index / (band * column_tiles) * band;
    const unsigned in_band = index - band_start * column_tiles;
    const unsigned band_height = min(static_cast<unsigned>(band), row_tiles - band_start);
    const unsigned even_rows = (ceil_div(count, row_tiles) + row_step - 1) & -row_step;
    const unsigned skipped = (band_start + in_band % band_height) * even_rows;
    return {0, static_cast<int>(skipped), static_cast<int>(min(even_rows, count - skipped)),
            static_cast<int>(in_band / band_height)};
  }

  // False past the last tile.
  EX_DEVICE bool find_dense(unsigned count, unsigned index, GemmTile& tile) const {
    if (index >= ceil_div(count, static_cast<unsigned>(max_rows)) * column_tiles) return false;
    tile = tile_of_group(count, index);
    return true;
  }
};

// A whole warp walks the counts, 32 groups at a time, so no kernel has to prepare offsets. It only goes forward.
class TileWalk {
 public:
  // False past the last tile. Without counts it reads no memory.
  EX_DEVICE bool find(const GemmParams& p, const TileGrid& grid, int index, GemmTile& tile) {
    if (!p.counts) return grid.find_dense(p.rows, index, tile);
    const int row_tile = static_cast<unsigned>(index) / grid.column_tiles;
    unsigned reached;
    while ((reached = __ballot_sync(kAllLanes, row_tile < tile_end_)) == 0) {
      if (next_group_ >= p.groups) return false;
      read_counts(p, grid);
    }
    const int lane = __ffs(reached) - 1;
    const unsigned count = __shfl_sync(kAllLanes, count_, lane);
    const unsigned row_tiles = ceil_div(count, static_cast<unsigned>(grid.max_rows));
    tile = grid.tile_of_group(count, index - (__shfl_sync(kAllLanes, tile_end_, lane) - row_tiles) * grid.column_tiles);
    tile.group = next_group_ - 32 + lane;
    tile.first_row += __shfl_sync(kAllLanes, row_end_, lane) - count;
    return true;
  }

  // Before the first `find`, if that may be far ahead. Each lane adds up a run of groups, so one scan passes all the
  // runs before the tile's. It also stops where the counts first exceed the rows, and leaves the clamping to `find`.
  EX_DEVICE void skip_towards(const GemmParams& p, const TileGrid& grid, int index) {
    if (p.groups <= kFewGroups) return;
    const int run = ceil_div(p.groups, 32), first = lane_index() * run;
    int64_t rows = 0;
    unsigned row_tiles = 0;
#pragma unroll 4
    for (int i = 0; i < run; ++i) {
      const int asked = p.counts.clamped(min(first + i, p.groups - 1), 0, p.rows);  // no branch, so the loads overlap
      const unsigned count = first + i < p.groups ? asked : 0;
      rows += count;
      row_tiles += ceil_div(count, static_cast<unsigned>(grid.max_rows));
    }
    const int64_t row_end = warp_inclusive_sum(rows);
    const unsigned tile_end = warp_inclusive_sum(row_tiles);
    const bool passed = row_end <= p.rows && tile_end <= static_cast<unsigned>(index) / grid.column_tiles;
    const int passed_runs = __popc(__ballot_sync(kAllLanes, passed));
    if (passed_runs == 0) return;
    next_group_ = passed_runs * run;
    row_end_ = __shfl_sync(kAllLanes, static_cast<int>(row_end), passed_runs - 1);
    tile_end_ = __shfl_sync(kAllLanes, tile_end, passed_runs - 1);
  }

 private:
  EX_DEVICE void read_counts(const GemmParams& p, const TileGrid& grid) {
    const int group = next_group_ + lane_index();
    const int64_t asked = group >= p.groups ? 0 : p.counts.clamped(group, 0, p.rows);
    const int64_t end = __shfl_sync(kAllLanes, row_end_, 31) + warp_inclusive_sum(asked);
    row_end_ = min(end, int64_t{p.rows});
    count_ = row_end_ - min(end - asked, int64_t{p.rows});
    tile_end_ = __shfl_sync(kAllLanes, tile_end_, 31) + warp_inclusive_sum(ceil_div(count_, grid.max_rows));
    next_group_ += 32;
  }

  int next_group_ = 0;
  // Of this lane's group; the ends count from group 0.
  int count_ = 0;
  int row_end_ = 0;
  int tile_end_ = 0;
};

// By whole warps, in a kernel with a block for each tile. False if this block has none. The groups' starts allow a
// numbering that needs no scan, and leaves a group one spare tile at most.
EX_DEVICE bool find_own_tile(const GemmParams& p, const TileGrid& grid, GemmTile& tile) {
  if (!p.group_starts) {
    TileWalk walk;
    walk.skip_towards(p, grid, blockIdx.x);
    return walk.find(p, grid, blockIdx.x, tile);
  }
  const auto first_tile = [&](int group, unsigned start) {
    return (start + group * (grid.max_rows - 1)) / grid.max_rows * grid.column_tiles;
  };
  int group = 0;
#pragma unroll 1
  for (int stride = p.groups <= 1024 ? 32 : 1024; stride > 0; stride /= 32) {
    const int probe = group + lane_index() * stride;
    const bool reached = probe < p.groups && first_tile(probe, p.group_starts[probe]) <= blockIdx.x;
    group += (__popc(lanes_where(reached)) - 1) * stride;
  }
  const int start = p.group_starts[group], count = p.group_starts[group + 1] - start;
  if (!grid.find_dense(count, blockIdx.x - first_tile(group, start), tile)) return false;
  tile.group = group;
  tile.first_row += start;
  return true;
}

}  // namespace ex
