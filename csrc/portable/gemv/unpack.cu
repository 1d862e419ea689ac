// Packed weights as fp32, for the vendor's BLAS. A thread unpacks one run.
#include "portable/gemv/runs.cuh"
#include "ptx/arch.cuh"
#include "runtime/launch.cuh"

namespace ex::portable {
namespace unpacking {

constexpr int kThreads = 256;

EX_DEVICE float rounded_to(DType dtype, float x) {
  return dtype == DType::kFloat16 ? to_float(from_float<__half>(x)) : to_float(from_float<__nv_bfloat16>(x));
}

template <typename Run>
__global__ void __launch_bounds__(kThreads)
    kernel(const Weights w, const int expert, const int first_row, const int count, float4* out) {
  ptx::begin_kernel();
  const int index = blockIdx.x * kThreads + threadIdx.x, runs = w.k / Run::kSize, row = first_row + index / runs;
  if (index >= count) return;
  Run run;
  run.load(Run::locate(w, expert, row, index % runs), 0);
  const float global = global_scale(w, expert, row);
  out += int64_t{index} * Run::kSize / 4;
#pragma unroll
  for (int chunk = 0; chunk < Run::kChunks; ++chunk) {
    float values[8];
    run.unpack(chunk, values);
#pragma unroll
    for (float& value : values) value = rounded_to(w.dtype, value * Run::kFactor * run.scale(w, chunk) * global);
    out[2 * chunk] = make_float4(values[0], values[1], values[2], values[3]);
    out[2 * chunk + 1] = make_float4(values[4], values[5], values[6], values[7]);
  }
}

}  // namespace unpacking

void unpack_rows(const Weights& w, int expert, int first_row, int rows, float* out, const Stream& stream) {
  dispatch_packed_run(w, [&](auto run) {
    const int count = rows * (w.k / run.kSize);
    launch(unpacking::kernel<decltype(run)>, {dim3(ceil_div(count, unpacking::kThreads)), dim3(unpacking::kThreads)},
           stream, w, expert, first_row, count, reinterpret_cast<float4*>(out));
  });
}

}  // namespace ex::portable
