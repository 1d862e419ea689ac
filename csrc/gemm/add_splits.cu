// The sum over a product's splits of K.
#include "core/numeric.cuh"
#include "gemm/gemm.h"
#include "ptx/arch.cuh"
#include "runtime/launch.cuh"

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

}  // namespace

void add_splits(const GemmParams& p, int splits, const Stream& stream) {
  const int vectors = p.rows * p.out_stride / 4;
  dispatch_half(p.dtype, [&](auto zero) {
    launch(add_splits_kernel<decltype(zero)>, {dim3(ceil_div(vectors, 128)), dim3(128)}, stream,
           reinterpret_cast<const float4*>(p.partial_sums), splits, vectors, static_cast<uint2*>(p.out));
  });
}

}  // namespace ex
