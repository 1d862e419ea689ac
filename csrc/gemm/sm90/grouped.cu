// Hopper's grouped GEMM for [N][K] weights.
#include "gemm/sm90/launch.cuh"

namespace ex {
namespace {

int mean_row_tiles(const GemmParams& p) { return ceil_div(mean_rows(p), PlainForm::kMaxRows); }

}  // namespace

void plain_sm90_gemm(const GemmParams& p, const Sm90Tiling& tiling, const Stream& stream) {
  const CUtensorMap weights = weight_map(p, stream.device, p.projection.size_k, kPanelK, tile_columns(p.projection));
  launch_sm90<PlainForm>(p, tiling, {weights}, stream);
}

// A cluster can share rows that lie in order, but not gathered ones. Sharing spares L2, which repays the copy where
// groups are tall and each row meets many weights.
bool repays_copying_rows(const GemmParams& p, const Device& device) {
  return device.tier == Tier::kSm90 && !p.projection.int4 && mean_row_tiles(p) > 2 && p.projection.columns >= 2048;
}

void routed_sm90_gemm(GemmParams p, const Stream& stream) {
  // A group's two tiles are about equal, so at a fixed stride their blocks stay in step, which is faster still.
  if (p.source_rows && mean_row_tiles(p) == 2) p.tile_counter = nullptr;
  plain_sm90_gemm(p, routed_tiling<PlainForm>(p, column_tiles(p)), stream);
}

}  // namespace ex
