// The launches of the mma.sync GEMM.
#include "formats/dispatch.cuh"
#include "gemm/mma/pair.cuh"

namespace ex {
namespace {

template <typename Mma, typename Shape, typename F, bool kNMajor>
void launch_tiles(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  using Gemm = MmaGemm<Mma, Shape, F, kNMajor>;
  static_assert(Mma::kTier >= 80 ? Gemm::kSharedBytes <= kMaxSharedBytes<80>
                                 : Gemm::kSharedBytes * Shape::kBlocksPerSm <= kMaxSharedBytes<75>,
                "a block must fit sm_86, and all of an SM's blocks a T4");
  launch(gemm_mma_kernel<Mma, Shape, F, kNMajor>,
         {dim3(plan.blocks / plan.splits, plan.splits), dim3(Gemm::kThreads), plan.shared_bytes}, stream, p,
         column_tiles(problem_of(p)));
}

template <typename Mma, bool kNMajor>
void launch_plain(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  if (plan.tile_rows == TallTile::kTileRows) return launch_tiles<Mma, TallTile, Plain, kNMajor>(p, plan, stream);
  launch_tiles<Mma, ShortTile, Plain, kNMajor>(p, plan, stream);
}

}  // namespace

void mma_gemm(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  dispatch_mma(stream.device, p.dtype, [&](auto mma) {
    using Mma = decltype(mma);
    if (p.projection.k_stride != 1) return launch_plain<Mma, true>(p, plan, stream);
    if (p.projection.format == Format::kPlain) return launch_plain<Mma, false>(p, plan, stream);
    if constexpr (Mma::kTier == 70) {
      dispatch_packed(p.projection.format,
                      [&](auto format) { launch_tiles<Mma, TallTile, decltype(format), false>(p, plan, stream); });
    } else {
      throw std::logic_error("after Volta, packed weights are the direct kernel's");
    }
  });
}

void mma_pair_gemm(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  launch(gemm_pair_kernel, {dim3(plan.blocks), dim3(PairedGemm::kThreads, 2), plan.shared_bytes}, stream, p,
         ceil_div(column_tiles(problem_of(p)), 2), PassOffsets(p.projection));
}

}  // namespace ex
