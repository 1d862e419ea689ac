// What every main loop does with its accumulators: bias, gating or row scale, and the store.
#pragma once

#include "activation/gating.cuh"
#include "formats/policy.cuh"
#include "gemm/scheduler.cuh"

namespace ex {

// What becomes of an accumulator after its bias.
enum class Finish { kRowScale, kGating, kReluSquared };

// Calls body with the projection's Finish as a type.
template <typename Body>
EX_DEVICE void with_finish(const Projection& projection, Body body) {
  if (projection.gating) return body(std::integral_constant<Finish, Finish::kGating>{});
  if (projection.gating.kind == Gating::kNone) return body(std::integral_constant<Finish, Finish::kRowScale>{});
  body(std::integral_constant<Finish, Finish::kReluSquared>{});
}

template <typename T>
EX_DEVICE float load_bias(const Projection& projection, int group, int column, bool up) {
  if (!projection.bias.data || column >= projection.columns) return 0.0f;
  return to_float(static_cast<const T*>(projection.bias.data)[projection.bias.offset(group, column, up)]);
}

// The factor of a column's accumulators.
template <typename F>
EX_DEVICE float load_global_scale(const Projection& projection, int group, int column, bool up) {
  if constexpr (!F::kHasGlobalScales) return 1.0f;
  const Scaling& scaling = projection.scaling;
  const int matrix = min(scaling.matrix_rows.quotient(scaling.first_row + column + (up ? projection.columns : 0)),
                         scaling.matrices - 1);
  return F::kGlobalFactor * scaling.global[int64_t{group} * scaling.matrices + matrix];
}

EX_DEVICE void mark_escaped(const GemmParams& p, const GemmTile& tile, int row) {
  if (p.escaped_rows && row < tile.rows) p.escaped_rows[tile.first_row + row] = 1;
}

// Where a row of the tile goes, or -1 if nowhere.
EX_DEVICE int target_row(const GemmParams& p, const GemmTile& tile, int row) {
  if (row >= tile.rows) return -1;
  return p.target_rows ? p.target_rows.in_range(tile.first_row + row, p.rows) : tile.first_row + row;
}

// The same in two halves, for a main loop to hide the load between them.
EX_DEVICE int load_target(const GemmParams& p, const GemmTile& tile, int row) {
  if (row >= tile.rows) return -1;
  return p.target_rows ? p.target_rows.word(tile.first_row + row, 0) : tile.first_row + row;
}

EX_DEVICE int checked_target(const GemmParams& p, const GemmTile& tile, int row, int loaded) {
  if (static_cast<unsigned>(loaded) >= p.rows) return -1;
  return p.target_rows.wide && p.target_rows.word(tile.first_row + row, 1) ? -1 : loaded;
}

EX_DEVICE float row_scale(const GemmParams& p, const GemmTile& tile, int row) {
  return p.row_scales && row < tile.rows ? p.row_scales[tile.first_row + row] : 1.0f;
}

EX_DEVICE void store_chunk(const GemmParams& p, int target, int column, uint4 chunk) {
  if (target < 0 || column >= p.projection.columns) return;
  *reinterpret_cast<uint4*>(static_cast<uint16_t*>(p.out) + target * p.out_stride + column) = chunk;
}

}  // namespace ex
