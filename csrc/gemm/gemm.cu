#include "core/numeric.cuh"
#include "gemm/gemm.h"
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

// A short dense GEMM only streams its weights; split along K, the mma.sync kernel has every SM doing that.
bool uses_sm90_kernel(const GemmParams& p, const Device& device) {
  if (device.tier != Tier::kSm90) return false;
  return p.counts ? p.projection.k_stride == 1 : p.rows > 32;
}

}  // namespace

int64_t partial_sum_count(const GemmParams& p, const Device& device) {
  return uses_sm90_kernel(p, device) ? 0 : mma_partial_sum_count(p, device);
}

bool repays_tile_counter(const GemmParams& p, const Device& device) {
  return uses_sm90_kernel(p, device) && p.rows >= 2048;
}

void grouped_gemm(const GemmParams& p, const Stream& stream) {
  if (!uses_sm90_kernel(p, stream.device)) return mma_gemm(p, stream);
  if (p.projection.int4) return int4_sm90_gemm(p, stream);
  p.counts ? routed_sm90_gemm(p, stream) : dense_sm90_gemm(p, stream);
}

void zero_unowned_rows(const GemmParams& params, const Stream& stream) {
  launch(zero_unowned_rows_kernel, {dim3(2 * stream.device.sm_count), dim3(256)}, stream, params);
}

}  // namespace ex
