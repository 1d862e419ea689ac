// Finishes the rows whose keys were shared among several blocks.
#include "attention/common/partial.cuh"
#include "runtime/launch.cuh"

namespace ex::attention {
namespace {

constexpr int kWarps = 8, kBatch = 4;

// A warp takes `width` runs of four columns, and deals the pieces of each to 32 / width lanes.
template <typename T>
__global__ void __launch_bounds__(kWarps * 32)
    merge_kernel(const __grid_constant__ Params params, const MergeList list, int width) {
  ptx::begin_kernel();
  const Work work = list.works[blockIdx.x * list.stride];
  const int runs = params.value_size / 4, first_run = (blockIdx.y * kWarps + warp_index()) * width;
  if (work.pieces <= 1 || first_run >= work.rows * runs) return;

  const int run = first_run + lane_index() % width, row = run / runs, column = run % runs * 4;
  const int pieces = row < work.rows ? work.pieces : 0;
  Partial merged = merge_all<kBatch>(lane_index() / width, pieces, 32 / width, [&](int piece) {
    const int partial = work.partial + piece - (piece > 0 ? list.first_piece_offset : 0);
    return Partial::load(params, list.partials, partial, row, column);
  });
  for (int distance = width; distance < 32; distance *= 2) {
    const auto other = [&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); };
    const auto [reference, sum] = merged.weight;
    const auto [x, y, z, w] = merged.values;
    merged.merge({{other(reference), other(sum)}, {other(x), other(y), other(z), other(w)}});
  }
  if (lane_index() < width && row < work.rows) merged.finish<T>(params, work, row, column);
}

}  // namespace

void merge_pieces(const Params& params, const MergeList& list, const Stream& stream) {
  int width = 32;
  while (width > 2 && 32 / width * kBatch < list.usual_pieces) width /= 2;
  const dim3 grid(list.count, ceil_div(list.partials.rows * params.value_size / 4, kWarps * width));
  dispatch_half(params.dtype, [&](auto zero) {
    launch(merge_kernel<decltype(zero)>, {grid, dim3(kWarps * 32)}, stream, params, list, width);
  });
}

}  // namespace ex::attention
