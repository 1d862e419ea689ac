// The inputs of inputs.h for many rows, with a block for each.
#include "fused/inputs.cuh"
#include "runtime/launch.cuh"

namespace ex {
namespace {

constexpr int kMaxRowThreads = 512;

// Two blocks an SM, except where a thread would then spill.
template <typename T>
__global__ void __launch_bounds__(kMaxRowThreads, EX_TIER == 60 || sizeof(T) == 4 ? 1 : 2)
    residual_norm_kernel(const EX_GRID_CONSTANT ResidualNorm p) {
  ptx::begin_kernel();
  normalize_rows<T>(p, blockIdx.x, 1, blockDim.x / kWarpSize, /*publishes=*/true, [] {}, [](int, int, auto) {});
}

template <typename T>
__global__ void __launch_bounds__(kMaxRowThreads, 1) gate_rows_kernel(const EX_GRID_CONSTANT GatedRows p, T* out) {
  ptx::begin_kernel();
  T* const row = out + int64_t{8} * blockIdx.x * p.chunks;
  gate_rows<T>(
      p, blockIdx.x, 1, blockDim.x / kWarpSize, [] {},
      [&](int, int chunk, auto values) { values.store(row + 8 * chunk); });
}

LaunchShape block_for_each_row(int rows, int chunks, int most_threads) {
  return {dim3(rows), dim3(std::min(round_up(chunks, kWarpSize), most_threads))};
}

}  // namespace

void residual_norm(const ResidualNorm& p, DType dtype, const Stream& stream) {
  dispatch_float(dtype, [&](auto zero) {
    launch(residual_norm_kernel<decltype(zero)>, block_for_each_row(p.rows, p.chunks, kMaxRowThreads), stream, p);
  });
}

void gate_rows(const GatedRows& p, void* out, DType dtype, const Stream& stream) {
  const int threads = p.rows < stream.device.sm_count ? kMaxRowThreads : 128;  // small blocks hide each other's waits
  dispatch_half(dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(gate_rows_kernel<T>, block_for_each_row(p.rows, p.chunks, threads), stream, p, static_cast<T*>(out));
  });
}

}  // namespace ex
