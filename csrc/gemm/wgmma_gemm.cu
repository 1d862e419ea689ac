// Hopper's grouped GEMM for [N][K] weights.
#include "gemm/wgmma_launch.cuh"

namespace ex {

void plain_wgmma_gemm(const GemmParams& p, const WgmmaTiling& tiling, const Stream& stream) {
  const CUtensorMap weights = weight_map(p, stream.device, p.projection.depth, kPanelDepth, tile_columns(p.projection));
  launch_wgmma<PlainForm>(p, tiling, {weights}, stream);
}

void routed_wgmma_gemm(const GemmParams& p, const Stream& stream) {
  plain_wgmma_gemm(p, routed_tiling<PlainForm>(p, column_tiles(p)), stream);
}

}  // namespace ex
