// The portable tier's products: a few rows of activations by weights of any format, in fp32 and without tensor cores.
#pragma once

#include "activation/gating.h"
#include "formats/format.h"
#include "moe/routing/routing.h"

namespace ex::portable {

// [experts][groups][rows]. Strides are in bytes, and the rows' entries are neighbours.
struct GroupTable {
  const void* data;
  int64_t expert_stride, group_stride;
};

// [experts][rows][k]. A row is a whole number of runs, and begins on a 16-byte boundary.
struct Weights {
  Format format;
  DType dtype;  // of the values
  int rows, k;
  const void* data;
  int64_t expert_stride, row_stride;  // in bytes
  GroupTable scales, zeros;           // zeros are optional
  int group_shift;                    // a group has 1 << group_shift values
  const float* global_scales;         // contiguous [experts][matrices], if the format has them
  int matrices;
};

constexpr int kTileRows = 4;

// Rows that share one pass over an expert's weights. An unused tile has none.
struct Tile {
  int expert, count;
  int rows[kTileRows];
};

// The most tiles that rows can fill, however they are shared among the experts.
inline int64_t most_tiles(int64_t rows, int64_t experts) {
  return (rows + std::min(rows, experts) * (kTileRows - 1)) / kTileRows;
}

// The most experts that a block here ranks by itself. More need a launch of topk_softmax.
constexpr int kExpertsPerLane = 8, kMaxRankedExperts = 32 * kExpertsPerLane;

// The tokens' choices of experts. With a router, the ids and weights are written first.
struct Slots {
  int tokens, topk, experts;
  Router router;
  IndexView ids;   // contiguous; one outside [0, experts) is skipped
  float* weights;  // contiguous
};

// For each row r of a tile, out[targets[r]] = row_weights[r] * gating(weights[expert] @ x[r / topk] + bias[expert]).
struct Product {
  Weights weights;
  int experts = 1, rows = 0, topk = 1;
  const Tile* tiles = nullptr;  // most_tiles of them
  Slots lone_token = {};        // else each of its slots is a tile; without either, expert 0 takes every row

  FloatView x;  // its rows have weights.k neighbouring values, and begin on 16-byte boundaries
  int64_t x_stride = 0;
  FloatView out;
  int64_t out_stride = 0;

  // All of these are optional.
  FloatView bias;
  int64_t bias_stride = 0;
  Gating gating;
  bool interleaved = false;  // only of 16-bit weights; else the gate rows come first
  FloatView row_weights;
  IndexView targets;  // a row whose target is out of range is dropped

  EX_HOST_DEVICE int columns() const { return gating ? weights.rows / 2 : weights.rows; }
};

void multiply(const Product& product, const Stream& stream);

// Routes by a launch of its own what is too much for one block, and then returns the slots without their router.
Slots route_if_large(Slots slots, const Stream& stream);

// Each fills most_tiles tiles. In the second, expert e has the next counts[e] rows.
void tile_slots(const Slots& slots, Tile* tiles, const Stream& stream);
void tile_groups(IndexView counts, int experts, int rows, Tile* tiles, const Stream& stream);

// The values of some rows of one expert, rounded to their dtype, as contiguous fp32.
void unpack_rows(const Weights& weights, int expert, int first_row, int rows, float* out, const Stream& stream);

}  // namespace ex::portable
