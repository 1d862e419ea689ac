// The launches of the mma.sync GEMM.
#include "formats/dispatch.cuh"
#include "gemm/mma/kernel.cuh"

namespace ex {
namespace {

// Adds the splits in a fixed order; a thread makes four outputs.
template <typename T>
__global__ void add_splits_kernel(const float4* partial_sums, int splits, int vectors, uint2* out) {
  ptx::begin_kernel();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= vectors) return;
  float4 sum{};
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const float4 part = partial_sums[split * vectors + index];
    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  }
  out[index] = {pack_pair<T>(sum.x, sum.y), pack_pair<T>(sum.z, sum.w)};
}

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

template <typename Mma, typename F, bool kNMajor>
void launch_form(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  if (plan.tile_rows == TallTile::kTileRows) return launch_tiles<Mma, TallTile, F, kNMajor>(p, plan, stream);
  launch_tiles<Mma, ShortTile, F, kNMajor>(p, plan, stream);
  if (plan.splits == 1) return;
  const int vectors = p.rows * p.out_stride / 4;
  launch(add_splits_kernel<typename Mma::Element>, {dim3(ceil_div(vectors, 128)), dim3(128)}, stream,
         reinterpret_cast<const float4*>(p.partial_sums), plan.splits, vectors, static_cast<uint2*>(p.out));
}

}  // namespace

void mma_gemm(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  dispatch_mma(stream.device, p.dtype, [&](auto mma) {
    using Mma = decltype(mma);
    if (p.projection.k_stride != 1) return launch_form<Mma, Plain, true>(p, plan, stream);
    dispatch_format(p.projection.format,
                    [&](auto format) { launch_form<Mma, decltype(format), false>(p, plan, stream); });
  });
}

}  // namespace ex
