// Finishes the rows whose keys were shared among several blocks.
#include "attention/common/partial.cuh"
#include "runtime/launch.cuh"

namespace ex::attention {
namespace {

constexpr int kWarps = 8, kBatch = 4;

constexpr int kSparseBlocks = 4;  // for each work, if few have pieces

// A warp takes this many runs of four columns, and deals the pieces of each to 32 / width lanes.
EX_HOST_DEVICE int width_for(int pieces) {
  int width = 32;
  while (width > 2 && 32 * kBatch < pieces * width) width /= 2;
  return width;
}

template <typename T>
EX_DEVICE void merge_runs(const Params& params, const MergeList& list, const Work& work, int first_run, int width) {
  const int runs = params.value_size / 4;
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

template <typename T>
__global__ void __launch_bounds__(kWarps * 32)
    merge_kernel(const __grid_constant__ Params params, const MergeList list, int usual_width) {
  ptx::begin_kernel();
  const Work work = list.works[blockIdx.x * list.stride];
  if (work.pieces <= 1 || work.piece > 0) return;
  const int width = usual_width ? usual_width : width_for(work.pieces), runs = work.rows * (params.value_size / 4);
#pragma unroll 1
  for (int run = (blockIdx.y * kWarps + warp_index()) * width; run < runs; run += gridDim.y * kWarps * width) {
    merge_runs<T>(params, list, work, run, width);
  }
}

}  // namespace

void merge_pieces(const Params& params, const MergeList& list, const Stream& stream) {
  const int width = list.usual_pieces ? width_for(list.usual_pieces) : 0;
  const int runs = list.partials.rows * params.value_size / 4;
  const dim3 grid(list.count, width ? ceil_div(runs, kWarps * width) : kSparseBlocks);
  dispatch_half(params.dtype, [&](auto zero) {
    launch(merge_kernel<decltype(zero)>, {grid, dim3(kWarps * 32)}, stream, params, list, width);
  });
}

}  // namespace ex::attention
