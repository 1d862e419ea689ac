// Hopper's GEMM for one group: the choice of a form and a tile.
#include "gemm/sm90/launch.cuh"

namespace ex {
namespace {

GemmParams with_roles_flipped(const GemmParams& given) {
  const Projection& b = given.projection;
  GemmParams p = given;
  p.projection = {given.rows, b.size_k, {given.x, 0, given.x_stride}};
  p.rows = b.columns;
  p.x = b.weights.data;
  p.x_stride = b.k_stride == 1 ? b.weights.column_stride : b.k_stride;
  return p;
}

// Of one step along K, through all waves over the SMs.
int64_t cycles(const GemmParams& p, int tile_rows, const Device& device) {
  const int multiply = 4 * tile_rows, load = (kTileWeightRows + tile_rows) * 9 / 4;  // an SM takes 57 bytes a cycle
  return ceil_div(ceil_div(int64_t{p.rows}, tile_rows) * column_tiles(p), device.sm_count) * std::max(multiply, load);
}

// For consumers that take turns.
int best_tile_rows(const GemmParams& p, const Device& device) {
  int best = PlainForm::kMaxRows;
  for (int rows = best - 16; rows > 0; rows -= 16) {
    if (cycles(p, rows, device) < cycles(p, best, device)) best = rows;
  }
  return best;
}

template <typename Form>
Sm90Tiling dense_tiling(const GemmParams& p, int rows) {
  const int cluster = column_tiles(p) % 2 == 0 && rows > 64 ? 2 : 1;
  return {rows, cluster, Form::kRowsTransposed ? 64 : rows / cluster};
}

template <typename Form>
void launch_flipped(const GemmParams& p, int rows, const Stream& stream) {
  launch_sm90<Form>(p, dense_tiling<Form>(p, rows),
                    {weight_map(p, stream.device, p.projection.size_k, kPanelK, kTileWeightRows)}, stream);
}

template <bool kNMajor>
void launch_fastest(const GemmParams& p, const Stream& stream) {
  const Device& device = stream.device;
  const GemmParams flipped = with_roles_flipped(p);
  const int rows = best_tile_rows(flipped, device);
  const int64_t in_turns = cycles(flipped, rows, device), wide = cycles(flipped, kWideRows, device);
  if constexpr (!kNMajor) {
    const int plain_rows = best_tile_rows(p, device);
    if (cycles(p, plain_rows, device) < std::min(in_turns, wide)) {
      return plain_sm90_gemm(p, dense_tiling<PlainForm>(p, plain_rows), stream);
    }
  }
  wide <= in_turns ? launch_flipped<WideForm<kNMajor>>(flipped, kWideRows, stream)
                   : launch_flipped<FlippedForm<kNMajor>>(flipped, rows, stream);
}

}  // namespace

void dense_sm90_gemm(const GemmParams& p, const Stream& stream) {
  p.projection.k_stride == 1 ? launch_fastest<false>(p, stream) : launch_fastest<true>(p, stream);
}

}  // namespace ex
