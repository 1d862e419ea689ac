// The tiles of the mma.sync GEMM, and the choice between them.
#include "gemm/mma/kernel.cuh"

namespace ex {
namespace {

// For groups of a few rows, where reading the weights is all the time. Without cp.async the bytes in flight are the
// staged registers, so one stage and more blocks beat two stages.
struct ShortTile {
  static constexpr int kTileRows = 32, kTileK = 64, kRowWarps = 1, kRegisterStages = 1, kBlocksPerSm = 3;
  static constexpr bool kSplitsK = true;
};

// Each warp has 64x64 accumulators. With two blocks on an SM, one multiplies while the other waits or stores.
struct TallTile {
  static constexpr int kTileRows = 128, kTileK = 32, kRowWarps = 2, kRegisterStages = 2, kBlocksPerSm = 2;
  static constexpr bool kSplitsK = false;
};

constexpr int kMinSplitK = 512;

bool prefers_short_tiles(const GemmParams& p, const Device& device) {
  const int groups = std::min(p.groups, p.rows);
  const int64_t tall_tiles = int64_t{std::max(groups, ceil_div(p.rows, TallTile::kTileRows))} * column_tiles(p);
  // Routed groups differ in size, so their mean must leave some room.
  return p.rows / groups <= (p.counts ? 24 : ShortTile::kTileRows) || 2 * tall_tiles <= device.sm_count;
}

int k_splits(const GemmParams& p, const Device& device) {
  if (p.counts || !prefers_short_tiles(p, device)) return 1;
  constexpr int kAsyncBlockBytes = MmaGemm<Mma<80, __half>, ShortTile, WeightForm::kKMajor>::kSharedBytes + 1024;
  // With cp.async two blocks keep an SM's loads in flight, and a third only adds partial sums.
  const int blocks_per_sm =
      device.tier < Tier::kSm80 ? ShortTile::kBlocksPerSm : std::min(2, device.shared_bytes_per_sm / kAsyncBlockBytes);
  const int64_t tiles = int64_t{ceil_div(p.rows, ShortTile::kTileRows)} * column_tiles(p);
  int splits = blocks_per_sm * device.sm_count / tiles;
  if (device.tier == Tier::kSm90 && splits == 3) splits = 2;  // enough for every SM, and they make a cluster
  return std::max(1, std::min(splits, p.projection.size_k / kMinSplitK));
}

bool needs_partial_sums(int splits, const Device& device) {
  return splits > 1 && !adds_in_cluster(static_cast<int>(device.tier), splits);
}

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

template <typename Mma, typename Shape, WeightForm kForm>
void launch_tiles(const GemmParams& p, int splits, const Stream& stream) {
  using Gemm = MmaGemm<Mma, Shape, kForm>;
  static_assert(
      Mma::kTier >= 80 ? Gemm::kSharedBytes <= 99 << 10 : Gemm::kSharedBytes * Shape::kBlocksPerSm <= 64 << 10,
      "a block must fit sm_86, and all of an SM's blocks a T4");
  const TileGrid grid = Gemm::grid(column_tiles(p));
  const dim3 cluster(1, needs_partial_sums(splits, stream.device) ? 1 : splits);
  launch(gemm_mma_kernel<Mma, Shape, kForm>,
         {dim3(grid.max_tiles(p), splits), dim3(Gemm::kThreads), Gemm::kSharedBytes, cluster}, stream, p,
         grid.column_tiles);
}

template <typename Mma, WeightForm kForm>
void launch_form(const GemmParams& p, const Stream& stream) {
  if (!prefers_short_tiles(p, stream.device)) return launch_tiles<Mma, TallTile, kForm>(p, 1, stream);
  const int splits = k_splits(p, stream.device);
  launch_tiles<Mma, ShortTile, kForm>(p, splits, stream);
  if (!needs_partial_sums(splits, stream.device)) return;
  const int vectors = p.rows * p.out_stride / 4;
  launch(add_splits_kernel<typename Mma::Element>, {dim3(ceil_div(vectors, 128)), dim3(128)}, stream,
         reinterpret_cast<const float4*>(p.partial_sums), splits, vectors, static_cast<uint2*>(p.out));
}

}  // namespace

int64_t mma_partial_sum_count(const GemmParams& p, const Device& device) {
  const int splits = k_splits(p, device);
  return needs_partial_sums(splits, device) ? splits * p.rows * p.out_stride : 0;
}

void mma_gemm(const GemmParams& p, const Stream& stream) {
  dispatch_mma(stream.device, p.dtype, [&](auto mma) {
    using Mma = decltype(mma);
    if (p.projection.int4) return launch_form<Mma, WeightForm::kInt4>(p, stream);
    if (p.projection.k_stride != 1) return launch_form<Mma, WeightForm::kNMajor>(p, stream);
    launch_form<Mma, WeightForm::kKMajor>(p, stream);
  });
}

}  // namespace ex
