// A block adds one head's splits in order, with its sink, and writes the results.
#include "portable/decode/splits.cuh"
#include "portable/store.cuh"
#include "ptx/arch.cuh"
#include "runtime/launch.cuh"

namespace ex::portable::decode {

__global__ void __launch_bounds__(kThreads) merge_kernel(const Decode p, const Splits splits) {
  static_assert(kMaxSplits <= kThreads, "a thread looks after one split");
  __shared__ float peaks[kMaxSplits], totals[kMaxSplits], factors[kMaxSplits];
  ptx::begin_kernel();
  const int sequence = blockIdx.x / p.heads, head = blockIdx.x % p.heads, own = threadIdx.x;
  const int used = Span(p, splits, sequence).used_splits;
  const int64_t first = int64_t{blockIdx.x} * splits.most;
  const float sink = p.sinks ? load_float(p.sinks, head) : -INFINITY;
  if (own < used) {
    const float2 pair = splits.peaks_and_totals[first + own];
    peaks[own] = pair.x, totals[own] = pair.y;
  }
  __syncthreads();
  float peak = sink;
  for (int split = 0; split < used; ++split) peak = fmaxf(peak, peaks[split]);
  if (own < used) factors[own] = expf(peaks[own] - shift_of(peak));
  __syncthreads();
  float total = expf(sink - shift_of(peak));
  for (int split = 0; split < used; ++split) total = fmaf(factors[split], totals[split], total);

  if (p.lse.data && own == 0) *p.lse.head<float>(sequence, head, 0) = peak + logf(total);
  const int64_t out_row = sequence * p.out.outer_stride + head * p.out.head_stride;
  for (int column = own; column < p.value_size; column += kThreads) {
    const float* values = splits.values + first * p.value_size + column;
    float sum = 0;
#pragma unroll 8
    for (int split = 0; split < used; ++split) sum = fmaf(factors[split], values[split * p.value_size], sum);
    store_float(p.out.data, p.dtype, out_row + column * p.out.column_stride,
                total == 0 ? 0.0f : sum / total * p.value_scale);
  }
}

void merge_splits(const Decode& p, const Splits& splits, const Stream& stream) {
  launch(merge_kernel, {dim3(p.sequences * p.heads), dim3(kThreads)}, stream, p, splits);
}

}  // namespace ex::portable::decode
