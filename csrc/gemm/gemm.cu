#include <utility>

#include "core/numeric.cuh"
#include "gemm/scheduler.cuh"
#include "ptx/arch.cuh"
#include "runtime/launch.cuh"

namespace ex {
namespace {

__global__ void zero_unowned_rows_kernel(const GemmParams p) {
  ptx::begin_kernel();
  int64_t owned = 0;
  for (int group = lane_index(); group < p.groups; group += 32) owned += p.counts.clamped(group, 0, p.rows);
  owned = __shfl_sync(kAllLanes, warp_inclusive_sum(owned), 31);
  const int64_t row_chunks = p.out_stride / 8;
  for (int64_t i = owned * row_chunks + blockIdx.x * blockDim.x + threadIdx.x; i < p.rows * row_chunks;
       i += gridDim.x * blockDim.x) {
    static_cast<uint4*>(p.out)[i] = uint4{};
  }
}

// Of a dense product.
GemmParams without_first_columns(GemmParams p, int count) {
  const auto skip = [&](auto*& pointer, int64_t bytes) {
    if (pointer)
      pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(reinterpret_cast<uintptr_t>(pointer) +
                                                                             count * bytes);
  };
  Projection& w = p.projection;
  skip(w.weights.data, 2 * w.weights.column_stride);
  skip(w.bias.data, 2);
  skip(w.scaling.scales, info_of(w.format).scale_bytes);
  skip(w.scaling.zeros, 1);
  skip(p.out, 2);
  w.scaling.first_row += count;
  w.columns -= count;
  return p;
}

}  // namespace

void run_gemm(GemmParams p, GemmPlan plan, const Stream& stream) {
  if (plan.columns) {
    const GemmParams rest = without_first_columns(p, plan.columns);
    p.projection.columns = std::exchange(plan.columns, 0);
    run_gemm(p, plan, stream);
    return run_gemm(rest, plan_gemm(problem_of(rest), stream.device), stream);
  }
  if (!plan.reads_starts) p.group_starts = nullptr;
  if (!plan.claims_tiles) p.tile_counter = nullptr;
  switch (plan.kernel) {
    case GemmKernel::kGemv:
      return dense_gemv(p, plan, stream);
    case GemmKernel::kDirect:
    case GemmKernel::kMma:
      plan.kernel == GemmKernel::kDirect ? direct_gemm(p, plan, stream) : mma_gemm(p, plan, stream);
      if (plan.splits > 1) add_splits(p, plan.splits, stream);
      return;
    case GemmKernel::kMmaPair:
      return mma_pair_gemm(p, plan, stream);
    case GemmKernel::kSm90Split:
      return split_sm90_gemm(p, plan, stream);
    case GemmKernel::kSm90Plain:
      return plain_sm90_gemm(p, plan, stream);
    case GemmKernel::kSm90Flipped:
    case GemmKernel::kSm90Wide:
      return flipped_sm90_gemm(p, plan, stream);
    case GemmKernel::kSm90Packed:
      return packed_sm90_gemm(p, plan, stream);
    case GemmKernel::kSm90ShortPacked:
      return short_packed_sm90_gemm(p, plan, stream);
  }
}

void zero_unowned_rows(const GemmParams& params, const Stream& stream) {
  launch(zero_unowned_rows_kernel, {dim3(2 * stream.device.sm_count), dim3(256)}, stream, params);
}

}  // namespace ex
